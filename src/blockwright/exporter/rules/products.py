"""Dense and sparse products."""

from typing import Any

from blockwright.exporter.translation import Translation, translates
from blockwright.layout import Layout
from blockwright.program.build import products
from blockwright.program.build.builder import require_constant
from blockwright.program.graph import Value


@translates("linear")
def linear(t: Translation, x: Value, weight: Value, bias: Value | None = None) -> Value:
    matrix = t.move_axis(weight, 0, 1) if weight.type.rank == 2 else weight
    return products.matmul(t, x, matrix, bias, t.shape)


@translates("addmm")
def addmm(t: Translation, c: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    return products.gemm(t, a, b, c, alpha, beta, t.shape)


@translates("matmul", "mm", "bmm", "mv", "dot", "blockwright.matmul")
def matmul(t: Translation, a: Value, b: Value, alpha: float = 1) -> Value:
    return t.apply("mul", products.matmul(t, a, b, None, t.shape), alpha)


def read_layout(row_starts: Value, block_cols: Value, shape: Any, block: Any) -> Layout:
    """The layout that one of our operators was given as tensors."""
    indices = require_constant(row_starts, "layout"), require_constant(block_cols, "layout")
    return Layout.from_compressed(*indices, shape, block)


@translates("blockwright.linear")
def sparse_linear(t: Translation, x: Value, values: Value, *options: Any) -> Value:
    row_starts, block_cols, shape, bias, activation, gate = options
    layout = read_layout(row_starts, block_cols, shape, values.shape[1:])
    y = products.sparse_linear(t, x, layout, values, gate)
    y = y if bias is None else t.apply("add", y, bias)
    return y if activation is None else t.apply(activation, y)


@translates("blockwright.routed_linear")
def routed_linear(t: Translation, x: Value, values: Value, choices: Value, *matrix: Any) -> Value:
    row_starts, block_cols, (experts, outs, ins) = matrix
    layout = None
    if row_starts is not None:
        layout = read_layout(row_starts, block_cols, (experts * outs, ins), values.shape[1:])
    return products.routed_linear(t, x, values, choices, experts, layout)
