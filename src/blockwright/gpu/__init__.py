"""Triton kernels for NVIDIA and AMD GPUs, in the families and the vocabulary of `cpu/`.

`sparse/`, `dense/` and `attention/` each hold their kernels, their launchers and their tile rule
(`tiles.py`, which needs neither PyTorch nor Triton). `common/` has what they share. `tuned.py`
chooses among tiles by timing them on first use, and `compiling.py` compiles a launch with no GPU
present. Start with `sparse/forward.py`.

Launchers check nothing, wait only while they tune, and run on their device's current stream.
"""
