"""How each of PyTorch's operators is written in a program's. Importing this fills `RULES`."""

from blockwright.exporter.rules import (
    arithmetic,
    attention,
    control,
    images,
    indexing,
    products,
    reductions,
    shapes,
    sparse_conv,
)

__all__ = [
    "arithmetic",
    "attention",
    "control",
    "images",
    "indexing",
    "products",
    "reductions",
    "shapes",
    "sparse_conv",
]
