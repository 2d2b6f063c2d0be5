"""Kernels that are bound by memory, each of which does several steps in one pass.

Programs use `rows.py` (any chain of elementwise functions and reductions; start here), `gather.py`,
`pooling.py` and `cumsum.py`. Training uses `lstm.py` and `adamw.py`.
"""
