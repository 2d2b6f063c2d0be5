"""The grouped products on GPU tensors. They are called as those of `on_cpu` are."""

from blockwright.gpu.sparse.grouped import multiply, sample

__all__ = ["multiply", "sample"]
