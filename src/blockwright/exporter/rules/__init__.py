"""A rule for each of PyTorch's operators. Importing this package fills `translation.RULES`.

A rule takes the `Translation` `t` and then the operator's arguments. It only maps those, with
PyTorch's defaults and type promotion, onto the builder or a decomposition in `program/build/`.
Start with `indexing.py`, which is short and typical.
"""

from blockwright.exporter.rules import (  # noqa: F401
    arithmetic,
    attention,
    control,
    images,
    indexing,
    products,
    reductions,
    shapes,
)
