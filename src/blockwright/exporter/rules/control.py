"""`torch.cond`, `while_loop` and recurrent layers."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from blockwright.exporter.translation import Translation, is_computed, translates
from blockwright.program.build import recurrent
from blockwright.program.graph import Graph, Node, Value
from blockwright.program.operators import Cond, Reshape, While


@translates("control.cond")
def cond(
    t: Translation, flag: Any, then: GraphModule, otherwise: GraphModule, operands: Sequence[Any]
) -> tuple[Value, ...]:
    op = Cond(t.translate_body(then, operands), t.translate_body(otherwise, operands))
    for example in t.node.meta["val"]:
        t.type_of(example)  # refuses branches whose shapes differ
    return t.add_all(op, t.reshape(t.as_value(flag, "bool"), ()), *filter(is_computed, operands))


@translates("control.while_loop")
def while_loop(
    t: Translation, test: GraphModule, step: GraphModule, carried: Any, others: Sequence[Any]
) -> tuple[Value, ...]:
    starts = list(map(t.as_value, carried))
    # What is carried is computed in the bodies, even if it starts as a constant.
    arguments = [*(Value(start.type) for start in starts), *others]
    condition = t.translate_body(test, arguments)
    condition = Graph(condition.inputs, Node(Reshape(()), condition.outputs).outputs)
    op = While(condition, t.translate_body(step, arguments))
    return t.add_all(op, *starts, *filter(is_computed, others))


@translates("blockwright.recurrent")
def recur(t: Translation, x: Value, states: Any, weights: Any, *options: Any) -> tuple[Value, ...]:
    kind, has_bias, backwards = options
    cells = {"lstm": recurrent.lstm_cell, "gru": recurrent.gru_cell(resets_product=True)}
    ordered = recurrent.CellWeights(*weights[:2], *[None] * 2 * (not has_bias), *weights[2:])
    cell = cells.get(kind) or recurrent.plain_cell(kind)
    return recurrent.run_cell(t, cell, x, states, ordered, backwards=backwards)
