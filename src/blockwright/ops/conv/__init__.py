"""The block-sparse convolution.

Start with `operators.py`. `on_cpu.py` launches the CPU's kernels. On a GPU, `chunks.py` takes a
batch through padded planes a few images at a time, `on_gpu.py` gives it the kernels, and
`on_vendor.py` takes the blocks that are too thin to gain.
"""
