"""Triton kernels for NVIDIA and AMD, with their launchers. The words are those of `cpu/`.

Launchers check nothing, wait for nothing, and run on the current stream of their operands' device.
"""
