"""Giving linear layers with int8 weights integer arithmetic, where their blocks suit it."""

import functools
from typing import Any

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.cpu.conv.dense import STRIP
from blockwright.cpu.integer.product import WORD
from blockwright.layout import Layout, patterns
from blockwright.layout.geometry import MAX_BLOCK
from blockwright.program.graph import Graph, Node, Operator, Value, constant
from blockwright.program.operators import IntegerLinear, Linear
from blockwright.program.operators.integer import MOST_INPUTS, STRIPS, as_words
from blockwright.program.passes.rewriting import map_nodes

# Integers are two to four times as fast, so filling blocks out pays up to twice the weights.
_MOST_GROWTH = 2


def _dense(values: np.ndarray, outs: int) -> tuple[Layout, np.ndarray]:
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % WORD), (0, 0)))
    width = next(n for n in range(MAX_BLOCK, 0, -WORD) if padded.shape[1] % n == 0)
    return patterns.dense((outs, values.shape[1]), (STRIP, width)), padded.reshape(-1, width, STRIP)


def _regrouped(values: np.ndarray, layout: Layout) -> tuple[Layout, np.ndarray] | None:
    """In the nearest block shape that the kernel takes, unless that would add too many zeros."""
    rows, cols = layout.block
    block = STRIPS[rows % STRIPS[1] == 0], WORD if cols % WORD else cols
    if block == layout.block:
        return layout, values
    blocks, ins, outs = np.nonzero(values)
    numbers = values[blocks, ins, outs]
    outs, ins = (
        outs + layout.block_rows[blocks] * np.int64(rows),
        ins + layout.block_cols[blocks] * np.int64(cols),
    )
    width = ceil_div(layout.shape[1], block[1])
    present, places = np.unique(outs // block[0] * width + ins // block[1], return_inverse=True)
    if len(present) * block[0] * block[1] > _MOST_GROWTH * values.size:
        return None
    made = np.zeros((len(present), block[1], block[0]), np.int8)
    made[places, ins % block[1], outs % block[0]] = numbers
    return Layout.from_indices(*np.divmod(present, width), layout.shape, block), made


def use_integer_arithmetic(graph: Graph) -> Graph:
    @functools.cache
    def stored(values: Any, layout: Layout | None, outs: int) -> tuple[Layout, Value] | None:
        found = _dense(values.array, outs) if layout is None else _regrouped(values.array, layout)
        return found and (found[0], constant(as_words(found[1])))

    def change(node: Node, operands: list[Any]) -> Operator:
        op = node.op
        if (
            type(op) is Linear
            and operands[1].dtype == "int8"
            and (op.layout.shape if op.layout else operands[1].shape)[1] <= MOST_INPUTS
            and (found := stored(operands[1], op.layout, op.outs))
        ):
            operands[1] = found[1]
            return IntegerLinear(op.outs, found[0], op.activation)
        return op

    return map_nodes(graph, change)
