"""What the families of kernels share. Nothing here imports a family.

For generators: `matrix.py`, the register tile in `microkernel.py`, the copies in `panels.py`, and
the vector maths in `activations.py`, `exponential.py` and `functions.py`. For launchers:
`launch.py`, the cache blocking in `blocking.py`, and the checks on operands in `checks.py`.
"""
