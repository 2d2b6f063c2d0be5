"""What the families of GPU kernels share. Start with `launch.py`, which starts every kernel.

`specialising.py` picks and compiles a kernel's variant, and `device.py` describes the GPU.
`tables.py` keeps index tables there, `aligning.py` lays operands out for wide loads, and
`splitting.py` adds up a sum that several programs share. `tiles.py` has the parts of the tile
rules, `activations.py` the activation functions, and `timing.py` the device's timer.
"""
