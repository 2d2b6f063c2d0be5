"""Dense and sparse matrix products. A pass later packs a dense operand that is constant."""

import math

import numpy as np

from blockwright.core.integers import round_up
from blockwright.layout import Layout
from blockwright.program.build.builder import GraphBuilder, UnsupportedError, require_constant
from blockwright.program.graph import Value, constant
from blockwright.program.operators import Linear, MatMul, Reshape, RoutedLinear
from blockwright.program.sizes import Shape, broadcast
from blockwright.weights.blocks import STRIP, cut_into_strips, order_blocks


def _require_real(*values: Value) -> None:
    if any(value.dtype != "float32" for value in values):
        raise UnsupportedError("it multiplies integers")


def matmul(
    g: GraphBuilder, a: Value, b: Value, bias: Value | None = None, shape: Shape | None = None
) -> Value:
    """`a @ b + bias`, with NumPy's rules for vectors and batches."""
    _require_real(a, b)
    if shape is None:
        columns = b.shape[-1:] if b.type.rank > 1 else ()
        shape = (*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
    # With one matrix for all rows, use the rows as they were before the model flattened them.
    if b.type.rank <= 2 and isinstance(a.op, Reshape) and a.operands[0].shape[-1:] == a.shape[-1:]:
        a = a.operands[0]
    a = a if a.type.rank > 1 else g.reshape(a, (1, *a.shape))
    y = g.add(MatMul(), a, b if b.type.rank > 1 else g.reshape(b, (*b.shape, 1)))
    if bias is not None and bias.type.rank > 1:
        return g.apply("add", g.reshape(y, shape), bias)
    return g.reshape(y if bias is None else g.apply("add", y, bias), shape)


def gemm(
    g: GraphBuilder,
    a: Value,
    b: Value,
    c: Value,
    alpha: float,
    beta: float,
    shape: Shape | None = None,
) -> Value:
    """`alpha * a @ b + beta * c`. If `beta` is 0, `c` is not read."""
    if alpha == beta == 1:
        return matmul(g, a, b, c, shape)
    y = g.apply("mul", matmul(g, a, b, None, shape), alpha)
    return g.apply("add", y, g.apply("mul", c, beta)) if beta else y


def sparse_linear(
    g: GraphBuilder, x: Value, layout: Layout, values: Value, gate: Value | None = None
) -> Value:
    """`x @ W.T`, where W has the blocks `values`, each multiplied by its number in `gate`."""
    _require_real(x)
    key, blocks = (values, layout, gate), require_constant(values, "weight")
    if gate is not None:
        factors = require_constant(gate, "gate")
        kept = factors != 0
        rows, cols = layout.block_rows[kept], layout.block_cols[kept]
        layout = Layout.from_indices(rows, cols, layout.shape, layout.block)
        blocks = blocks[kept] * factors[kept, None, None]
    weight = g.packed_weights.setdefault(key, constant(order_blocks(layout, blocks)))
    return g.add(Linear(layout.shape[0], layout), x, weight, None, None, None)


def _pad_experts(layout: Layout, experts: int, outs: int) -> Layout:
    """The same blocks, in a stack whose experts each have `outs` outputs."""
    expert, strip = np.divmod(layout.block_rows, layout.grid[0] // experts)
    rows, shape = expert * (outs // layout.block[0]) + strip, (experts * outs, layout.shape[1])
    return Layout.from_indices(rows, layout.block_cols, shape, layout.block)


def routed_linear(
    g: GraphBuilder, x: Value, values: Value, choices: Value, experts: int, layout: Layout | None
) -> Value:
    """As `RoutedLinear`, for choices of [tokens, top_k], and the PyTorch operator's weight."""
    _require_real(x)
    array = require_constant(values, "weight")
    outs = array.shape[1] if layout is None else layout.shape[0] // experts
    if layout is not None and layout.density == 1:
        array, layout = layout.unpack(array).reshape(experts, outs, -1), None
    # In whole strips, for any block that the weight may later be stored in.
    padded = round_up(outs, STRIP if layout is None else math.lcm(layout.block[0], STRIP // 2))
    if (key := (values, layout, RoutedLinear)) not in g.packed_weights:
        g.packed_weights[key] = constant(
            np.concatenate([cut_into_strips(matrix) for matrix in array])
            if layout is None
            else order_blocks(layout, array)
        )
    layout = layout and _pad_experts(layout, experts, padded)
    chosen = g.reshape(g.cast(choices, "int64"), (*choices.shape, 1))
    op = RoutedLinear(experts * padded, layout, experts=experts)
    return g.slice(g.add(op, x, g.packed_weights[key], None, None, chosen), -1, 0, outs)
