"""The operators. Each has its shape rule, reference and lowering in one place: see `Operator`."""

from collections.abc import Callable
from functools import partial

from blockwright.program.graph import Operator
from blockwright.program.operators.attention import Attention
from blockwright.program.operators.control import Cond, While
from blockwright.program.operators.elementwise import FUNCTIONS, Elementwise
from blockwright.program.operators.fused import Fused
from blockwright.program.operators.gather import Gather
from blockwright.program.operators.integer import IntegerLinear
from blockwright.program.operators.joins import Concat, Pad
from blockwright.program.operators.matmul import MatMul
from blockwright.program.operators.products import Conv, Linear
from blockwright.program.operators.reductions import REDUCTIONS, CumSum, Reduce
from blockwright.program.operators.sources import Iota, SizeOf
from blockwright.program.operators.views import Expand, Reshape, Slice, Transpose

__all__ = [
    "Attention",
    "Concat",
    "Cond",
    "Conv",
    "CumSum",
    "Elementwise",
    "Expand",
    "Fused",
    "Gather",
    "IntegerLinear",
    "Iota",
    "Linear",
    "MatMul",
    "Pad",
    "Reduce",
    "Reshape",
    "SizeOf",
    "Slice",
    "Transpose",
    "While",
]

BY_NAME: dict[str, tuple[type[Operator], Callable[..., Operator]]] = {
    **{own.name: (own, own) for own in Operator.__subclasses__() if isinstance(own.name, str)},
    IntegerLinear.name: (IntegerLinear, IntegerLinear),
    **{name: (Elementwise, partial(Elementwise, name)) for name in FUNCTIONS},
    **{name: (Reduce, partial(Reduce, name)) for name in REDUCTIONS},
}
"""Each one's class, and what makes it from its attributes."""
