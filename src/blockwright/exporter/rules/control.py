"""`torch.cond` and `while_loop`."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from blockwright.exporter.translation import Translation, is_computed, translates
from blockwright.program.graph import Graph, Node, Value
from blockwright.program.operators import Cond, Reshape, While


@translates("control.cond")
def cond(
    t: Translation,
    flag: Any,
    then: fx.GraphModule,
    otherwise: fx.GraphModule,
    operands: Sequence[Any],
) -> list[Value]:
    op = Cond(t.body(then, operands), t.body(otherwise, operands))
    for example in t.node.meta["val"]:
        t.type_of(example)  # refuses branches whose shapes differ
    flag = t.reshape(t.value(flag, "bool"), ())
    return list(t.add_all(op, flag, *filter(is_computed, operands)))


@translates("control.while_loop")
def while_loop(
    t: Translation,
    test: fx.GraphModule,
    step: fx.GraphModule,
    carried: Sequence[Any],
    others: Sequence[Any],
) -> list[Value]:
    starts = [t.value(own) for own in carried]
    # What is carried is computed in the bodies, even if it starts as a constant.
    arguments = [*(Value(own.type) for own in starts), *others]
    tested = t.body(test, arguments)
    tested = Graph(tested.inputs, Node(Reshape(()), tested.outputs).outputs)
    return list(
        t.add_all(While(tested, t.body(step, arguments)), *starts, *filter(is_computed, others))
    )
