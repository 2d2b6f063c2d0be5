"""Fused attention over a block-sparse mask. Start with `forward.py`.

`backward.py` has the two gradient kernels, `shared.py` the arguments and steps of all three,
`launch.py` their launcher, and `tiles.py` their tile rule.
"""
