"""Convolutions.

`sparse.py` has the sparse layers' three passes, which `launch.py` runs on the padded planes that
`pixels.py` fills. `dense.py` is the convolution of exported programs, and `windows.py` finds its
windows, as it does for the integer product. Start with `sparse.py`.
"""
