"""The block-sparse convolution.

Start with `operators.py`. `chunks.py` takes a batch through padded planes a few images at a time,
and `on_cpu.py` and `on_gpu.py` give it each device's kernels. On a GPU, `on_vendor.py` takes the
blocks that are too thin to gain.
"""
