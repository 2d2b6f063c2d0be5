"""RNN, LSTM and GRU."""

from collections.abc import Sequence

from blockwright.importer.translation import Translation, translates
from blockwright.program.build import recurrent
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.build.shapes import concat
from blockwright.program.graph import Value

_GATE_ORDERS = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 2, 3, 1)}
_ACTIVATIONS = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


def _choose_cell(kind: str, activations: list[str], resets_product: bool) -> recurrent.Cell:
    if kind == "RNN" and activations in ([], ["tanh"], ["relu"], ["sigmoid"]):
        return recurrent.plain_cell(*activations or ["tanh"])
    if activations and activations != _ACTIVATIONS.get(kind):
        raise UnsupportedError(f"its activations are {', '.join(activations)}")
    return (
        recurrent.lstm_cell if kind == "LSTM" else recurrent.gru_cell(resets_product=resets_product)
    )


def _pick(t: Translation, x: Value, number: int) -> Value:
    return t.reshape(t.slice(x, 0, number, 1), x.shape[1:])


def _stack(t: Translation, parts: Sequence[Value], axis: int) -> Value:
    shape = parts[0].shape
    return concat(t, [t.reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in parts], axis)


@translates(*_GATE_ORDERS)
def recur(
    t: Translation,
    x: Value,
    input_weight: Value,
    hidden_weight: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    first_hidden: Value | None = None,
    first_cell: Value | None = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> tuple[Value, ...]:
    if input_forget:
        raise UnsupportedError("it couples its input and forget gates")
    order, size = _GATE_ORDERS[t.name], hidden_weight.shape[2]
    x, directions, results = t.move_axis(x, layout, 0), 1 + (direction == "bidirectional"), []
    starts = [first_hidden, first_cell][: 1 + (t.name == "LSTM")]
    zeros, count = t.expand(t.as_value(0.0), (x.shape[1], size)), len(activations) // directions

    def reorder(gates: Value, number: int, first: int = 0) -> Value:
        own = _pick(t, gates, number)
        return concat(t, [t.slice(own, 0, (first + gate) * size, size) for gate in order], 0)

    for number in range(directions):
        biases = [reorder(bias, number, first) for first in (0, len(order))] if bias else []
        weights = recurrent.CellWeights(
            reorder(input_weight, number), reorder(hidden_weight, number), *biases
        )
        states = [_pick(t, t.move_axis(s, layout, 0), number) if s else zeros for s in starts]
        names = [name.lower() for name in activations[number * count :][:count]]
        cell = _choose_cell(t.name, names, bool(linear_before_reset))
        backwards = direction == "reverse" or number == 1
        results.append(
            recurrent.run_cell(t, cell, x, states, weights, backwards=backwards, lengths=lengths)
        )
    outputs, *last = zip(*results, strict=True)
    y = _stack(t, outputs, 1)
    return t.move_axis(y, 2, 0) if layout else y, *(_stack(t, parts, layout) for parts in last)
