"""The block-sparse products. Start with `forward.py`, which also gives the input gradient.

`sampled.py` gives the weight gradient. `schedule.py` turns a layout into tables of tasks,
`segments.py` reads those in a kernel, and `tiles.py` has the tile rules. `vendor.py` hands thin
blocks to a dense product.
"""
