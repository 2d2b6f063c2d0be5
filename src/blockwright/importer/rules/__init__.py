"""A rule for each of ONNX's operators. Importing this package fills `translation.RULES`.

A rule takes the `Translation` `t`, the node's inputs, and its attributes with the standard's
defaults. An attribute that a rule does not name is refused, and never ignored. An operator with no
rule is replaced by its definition in the standard, if it has one. Start with `indexing.py`.
"""

from blockwright.importer.rules import (  # noqa: F401
    arithmetic,
    attention,
    control,
    images,
    indexing,
    products,
    quantised,
    recurrent,
    reductions,
    shapes,
)
