"""Fused attention over a block-sparse mask. Start with `forward.py`.

`backward.py` has the gradients' kernels, `shared.py` the arguments and steps of both passes,
`launch.py` their launcher, and `tiles.py` their tile rule.
"""
