"""What the families of GPU kernels share. Start with `launch.py`, which starts every kernel.

`tables.py` keeps index tables on a device, `tiles.py` has the parts of the tile rules, and
`activations.py` the activation functions.
"""
