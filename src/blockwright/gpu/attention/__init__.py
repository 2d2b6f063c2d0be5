"""Attention over a block-sparse mask. Start with `forward.py`.

`backward.py` has the gradients' kernels, and `launch.py` the launcher of both passes. `steps.py`
has the separate steps. `masks.py` puts a mask on the device and reads it there, `tokens.py` finds
and loads queries and keys, `scoring.py` makes scores and weights, and `tiles.py` is the tile rule.
"""
