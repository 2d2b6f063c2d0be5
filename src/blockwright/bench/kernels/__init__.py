"""Benchmarks of our kernels beside their peers, and the commands that tune and inspect them.

`linear.py`, `gemm.py` and `attention.py` are the CPU benchmarks, `gpu_benchmarks.py` has the same
three for a GPU, and `jobs.py` runs them for the suite. Start with `gemm.py`.
"""
