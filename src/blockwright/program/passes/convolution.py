"""Passes that let a dense convolution multiply in a narrow type, on the linear layers' kernels."""

import math
from typing import Any

from blockwright.cpu.common.bfloat16 import PAIR
from blockwright.cpu.conv.dense_launch import winograd_sides
from blockwright.cpu.conv.winograd import PATCH_SIDES
from blockwright.program.build.builder import GraphBuilder
from blockwright.program.graph import Graph, Node, Operator, Value, constant
from blockwright.program.operators import Conv, IntegerConv, IntegerLinear, Linear, Unfold
from blockwright.program.passes.rewriting import map_nodes, rewrite_graph


def _gains_from_bfloat16(op: Conv, ins: int) -> bool:
    """Its dot products take inputs in pairs, and gain less than Winograd's larger patches."""
    taps = math.prod(op.window)
    sides = winograd_sides(ins // taps, op.outs) if op.has_plain_3x3_window else []
    return taps == 1 or (ins % PAIR == 0 and max(PATCH_SIDES) not in sides)


def unfold_convolutions(graph: Graph, *, for_bfloat16: bool = False) -> Graph:
    """A convolution becomes a linear layer on its windows."""

    def rule(b: GraphBuilder, node: Node, operands: list[Any]) -> Value | None:
        if type(op := node.op) is not Conv:
            return None
        x, *others = operands
        if for_bfloat16 and not _gains_from_bfloat16(op, others[0].shape[1]):
            return None
        rows = x if op.window == op.stride == (1, 1) else b.add(op.unfold, x)
        return b.add(Linear(op.outs, None, op.activation), rows, *others)

    return rewrite_graph(graph, rule)


def shared_taps(x: Value) -> int:
    """If the rows of `x` are windows that overlap and leave no gaps, their taps. Otherwise 1."""
    if not isinstance(op := x.op, Unfold) or op.dilation != (1, 1) or op.window == op.stride:
        return 1
    has_gaps = any(size < step for size, step in zip(op.window, op.stride, strict=True))
    return 1 if has_gaps else math.prod(op.window)


def round_images(graph: Graph) -> Graph:
    """Where windows overlap, an image is rounded once, and not again for each window.

    That needs any factors to be the same for every tap.
    """

    def change(node: Node, operands: list[Any]) -> Operator:
        if not isinstance(op := node.op, IntegerLinear) or (taps := shared_taps(operands[0])) == 1:
            return op
        assert not op.rotation
        if any(operands[5:]):
            by_tap = operands[5].array.reshape(taps, -1)
            if (by_tap != by_tap[0]).any():
                return op
            operands[5] = constant(by_tap[0].copy())
        unfold, operands[0] = operands[0].op, operands[0].operands[0]
        return IntegerConv(op.outs, op.layout, op.activation, unfold.window, unfold.stride)

    return map_nodes(graph, change)
