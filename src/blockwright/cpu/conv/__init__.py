"""Convolutions.

`sparse.py` has the sparse layers' three passes, which `launch.py` runs on the bands of pixels that
`pixels.py` copies. A program's dense convolution is `dense.py` or `winograd.py`, as
`dense_launch.py` chooses, and `windows.py` finds its windows, as it does for the integer product.
Start with `sparse.py`.
"""
