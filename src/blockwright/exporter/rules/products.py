"""Dense and sparse products."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockwright.exporter.symbols import UnsupportedError
from blockwright.exporter.translation import Translation, stored, translates
from blockwright.layout import Layout
from blockwright.program.graph import Value, constant
from blockwright.program.operators import Linear, MatMul, Reshape


def _real(*values: Value) -> None:
    if any(own.dtype != "float32" for own in values):
        raise UnsupportedError("it multiplies integers")


def _affine(t: Translation, x: Value, matrix: Value, bias: Value | None) -> Value:
    """x @ matrix + bias, on the rows as they were before a model flattened them."""
    _real(x, matrix)
    if isinstance(x.op, Reshape) and x.operands[0].shape[-1:] == x.shape[-1:]:
        x = x.operands[0]
    y = t.add(MatMul(), x if x.type.rank > 1 else t.reshape(x, (1, *x.shape)), matrix)
    if bias is not None and bias.type.rank > 1:
        return t.apply("add", t.reshape(y, t.shape), bias)
    return t.reshape(y if bias is None else t.apply("add", y, bias), t.shape)


@translates("linear")
def linear(t: Translation, x: Value, weight: Value, bias: Value | None = None) -> Value:
    matrix = (
        t.move(weight, 0, 1) if weight.type.rank == 2 else t.reshape(weight, (*weight.shape, 1))
    )
    return _affine(t, x, matrix, bias)


@translates("addmm")
def addmm(
    t: Translation, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1
) -> Value:
    if alpha == beta == 1:
        return _affine(t, a, b, bias)
    scaled = t.apply("mul", _affine(t, a, b, None), alpha)
    return t.apply("add", scaled, t.apply("mul", bias, beta)) if beta else scaled


@translates("matmul", "mm", "bmm", "mv", "dot", "blockwright.matmul")
def matmul(t: Translation, a: Value, b: Value, alpha: float = 1) -> Value:
    if b.type.rank <= 2:
        y = _affine(t, a, b if b.type.rank == 2 else t.reshape(b, (*b.shape, 1)), None)
    else:
        _real(a, b)
        y = t.reshape(
            t.add(MatMul(), a if a.type.rank > 1 else t.reshape(a, (1, *a.shape)), b), t.shape
        )
    return t.apply("mul", y, alpha)


def stored_blocks(layout: Layout, values: np.ndarray) -> np.ndarray:
    """Input-major, and with zeros for the padding, which may hold anything."""
    blocks, (outs, ins), (height, width) = (
        np.array(values.mT, order="C"),
        layout.shape,
        layout.block,
    )
    blocks[layout.block_cols[:, None] * width + np.arange(width) >= ins] = 0
    blocks.mT[layout.block_rows[:, None] * height + np.arange(height) >= outs] = 0
    return blocks


@translates("blockwright.linear")
def sparse_linear(
    t: Translation,
    x: Value,
    values: Value,
    row_starts: Value,
    block_cols: Value,
    shape: Sequence[Any],
    bias: Value | None,
    activation: str | None,
    gate: Value | None,
) -> Value:
    _real(x)
    indices = stored(row_starts, "layout"), stored(block_cols, "layout")
    layout, blocks = (
        Layout.from_compressed(*indices, shape, values.type.dims[1:]),
        stored(values, "weight"),
    )
    if gate is not None:
        gates = stored(gate, "gate")
        kept = gates != 0
        layout = Layout.from_indices(
            layout.block_rows[kept], layout.block_cols[kept], shape, layout.block
        )
        blocks = blocks[kept] * gates[kept, None, None]
    key = values, row_starts, block_cols, gate
    weight = t.shared.setdefault(key, constant(stored_blocks(layout, blocks)))
    y = t.add(Linear(layout.shape[0], layout), x, weight, None, None, None)
    y = y if bias is None else t.apply("add", y, bias)
    return y if activation is None else t.apply(activation, y)
