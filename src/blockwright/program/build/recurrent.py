"""Recurrent layers on [time, batch, feature], at any length.

The inputs' product is taken for all times at once, and only the states' is in the loop.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from blockwright.program.build.builder import GraphBuilder
from blockwright.program.build.indexing import arange_on
from blockwright.program.build.products import matmul
from blockwright.program.build.shapes import flip
from blockwright.program.graph import Graph, Value
from blockwright.program.operators import Scan


class CellWeights(NamedTuple):
    """As in PyTorch: [gates x hidden, inputs], with LSTM's gates as ifgo, and GRU's as rzn."""

    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None


Cell = Callable[[GraphBuilder, Value, Sequence[Value], CellWeights], Sequence[Value]]
"""From the input's product and the states to the new states, of which the first is the output."""


def _linear(g: GraphBuilder, x: Value, weight: Value, bias: Value | None) -> Value:
    return matmul(g, x, g.move_axis(weight, 0, 1), bias)


def _split(g: GraphBuilder, x: Value, parts: int, axis: int = -1) -> list[Value]:
    size = x.shape[axis] // parts
    return [g.slice(x, axis, number * size, size) for number in range(parts)]


def _sum_products(g: GraphBuilder, x: Value, h: Value, weights: CellWeights) -> Value:
    return g.apply("add", _linear(g, h, weights.hidden, weights.hidden_bias), x)


def plain_cell(activation: str) -> Cell:
    return lambda g, x, states, w: [g.apply(activation, _sum_products(g, x, states[0], w))]


def lstm_cell(g: GraphBuilder, x: Value, states: Sequence[Value], w: CellWeights) -> list[Value]:
    entering, kept, new, leaving = _split(g, _sum_products(g, x, states[0], w), 4)
    entering, kept, leaving = (g.apply("sigmoid", gate) for gate in (entering, kept, leaving))
    added = g.apply("mul", entering, g.apply("tanh", new))
    cell = g.apply("add", g.apply("mul", kept, states[1]), added)
    h = g.apply("mul", leaving, g.apply("tanh", cell))
    return [h if w.projection is None else _linear(g, h, w.projection, None), cell]


def gru_cell(*, resets_product: bool) -> Cell:
    """PyTorch's reset gate scales the state's product, and ONNX's by default the state."""

    def step(g: GraphBuilder, x: Value, states: Sequence[Value], w: CellWeights) -> list[Value]:
        (h,), from_x = states, _split(g, x, 3)
        from_h = _split(g, _linear(g, h, w.hidden, w.hidden_bias), 3)
        reset, kept = (g.apply("sigmoid", g.apply("add", from_x[i], from_h[i])) for i in (0, 1))
        if resets_product:
            recalled = g.apply("mul", reset, from_h[2])
        else:
            bias = w.hidden_bias and _split(g, w.hidden_bias, 3)[2]
            recalled = _linear(g, g.apply("mul", reset, h), _split(g, w.hidden, 3, 0)[2], bias)
        new = g.apply("tanh", g.apply("add", from_x[2], recalled))
        return [g.apply("add", new, g.apply("mul", kept, g.apply("sub", h, new)))]

    return step


def run_cell(
    g: GraphBuilder,
    cell: Cell,
    x: Value,
    states: Sequence[Value],
    weights: CellWeights,
    *,
    backwards: bool = False,
    lengths: Value | None = None,
) -> tuple[Value, ...]:
    """The output at every time, and then the last states. Past its length a row gives zeros."""
    sequences = [_linear(g, x, weights.input, weights.input_bias)]
    if lengths is not None:
        ends = g.reshape(g.cast(lengths, "int64"), (x.shape[1], 1))
        sequences.append(g.apply("less", arange_on(g, x.shape[0], 2), ends))
    body, in_body = GraphBuilder(), weights._replace(input=weights.hidden, input_bias=None)
    body.layer = g.layer
    old = [Value(state.type) for state in states]
    rows = [Value(sequence.type.with_shape(sequence.shape[1:])) for sequence in sequences]
    computed = {w: Value(w.type) for w in in_body if w is not None and w.array is None}
    new = cell(body, rows[0], old, CellWeights(*(computed.get(w, w) for w in in_body)))  # type: ignore[arg-type]
    output = new[0]
    if lengths is not None:
        output = body.apply("where", rows[1], output, 0)
        new = [body.apply("where", rows[1], *pair) for pair in zip(new, old, strict=True)]
    step = Graph((*old, *rows, *computed.values()), (*new, output))
    ordered = (flip(g, sequence, [0] * backwards) for sequence in sequences)
    *last, outputs = g.add_all(Scan(len(old), len(rows), step), *states, *ordered, *computed)
    return flip(g, outputs, [0] * backwards), *last
