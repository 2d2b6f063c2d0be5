"""The dense matrix product.

`matmul.py` checks arrays and copies those that it must. `launch.py` orients the product and picks
`gemm.py`, or `gemv.py` for a single column, by the rules in `tiles.py`. Start with `gemm.py`.
"""
