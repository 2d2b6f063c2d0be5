"""Branches and loops."""

from collections.abc import Sequence
from typing import Any

from blockwright.importer.rules.bags import as_embedding_bags
from blockwright.importer.translation import Translation, translates
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.build.indexing import arange_on
from blockwright.program.build.shapes import flip
from blockwright.program.graph import Graph, Type, Value
from blockwright.program.operators import Cond, Scan, While


def _translate_body(
    body: Translation, graph: Any, inputs: Sequence[Value] = ()
) -> tuple[Value, ...]:
    named = {info.name: value for info, value in zip(graph.input, inputs, strict=True)}
    outputs = body.translate_graph(graph, named)
    if not all(isinstance(value, Value) for value in outputs):
        raise UnsupportedError("its body gives a sequence")
    return tuple(outputs)


def _inputs_like(values: Sequence[Any]) -> list[Value]:
    if not all(isinstance(value, Value) for value in values):
        raise UnsupportedError("it carries a sequence")
    return [Value(value.type) for value in values]


@translates("If")
def branch(t: Translation, flag: Value, *, then_branch: Any, else_branch: Any) -> tuple[Any, ...]:
    if flag.array is not None:
        return tuple(t.translate_graph(then_branch if flag.array.item() else else_branch, {}))
    body = t.make_body()
    outputs = [_translate_body(body, graph) for graph in (then_branch, else_branch)]
    if [value.shape for value in outputs[0]] != [value.shape for value in outputs[1]]:
        raise UnsupportedError("its branches give different shapes")
    then, otherwise = (Graph(tuple(body.captured.values()), results) for results in outputs)
    return t.add_all(Cond(then, otherwise), t.reshape(flag, ()), *body.captured)


@translates("Scan")
def scan(
    t: Translation,
    *inputs: Value,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    def setting(numbers: Sequence[int], index: int) -> int:
        return numbers[index] if numbers else 0

    carried, inner = len(inputs) - num_scan_inputs, t.make_body()
    sequences = [
        flip(
            t,
            t.move_axis(x, setting(scan_input_axes, i), 0),
            [0] * setting(scan_input_directions, i),
        )
        for i, x in enumerate(inputs[carried:])
    ]
    own = [
        *_inputs_like(inputs[:carried]),
        *(Value(x.type.with_shape(x.shape[1:])) for x in sequences),
    ]
    outputs = _translate_body(inner, body, own)
    op = Scan(carried, num_scan_inputs, Graph((*own, *inner.captured.values()), outputs))
    results = t.add_all(op, *inputs[:carried], *sequences, *inner.captured)
    return *results[:carried], *(
        t.move_axis(
            flip(t, y, [0] * setting(scan_output_directions, i)), 0, setting(scan_output_axes, i)
        )
        for i, y in enumerate(results[carried:])
    )


def _is_true(flag: Value | None) -> bool:
    return flag is None or (flag.array is not None and bool(flag.array.all()))


@translates("Loop")
def loop(
    t: Translation, trips: Value | None = None, starts: Value | None = None, *states: Any, body: Any
) -> tuple[Value, ...]:
    if trips and _is_true(starts) and (bags := as_embedding_bags(t, trips, body)):
        return (bags,)
    inner, counter, flag = t.make_body(), Value(Type("int64", ())), Value(Type("bool", ()))
    own = _inputs_like(states)
    goes_on, *outputs = _translate_body(inner, body, [counter, t.as_value(True), *own])
    captured = inner.captured
    if len(outputs) > len(states):
        if trips is None or not (starts is None or (_is_true(starts) and _is_true(goes_on))):
            raise UnsupportedError("the length of its results depends on the data")
        op = Scan(len(own), 1, Graph((*own, counter, *captured.values()), tuple(outputs)))
        return t.add_all(
            op, *states, arange_on(t, t.sizes(trips, "number of turns")[0], 0), *captured
        )
    limit = Value(counter.type)
    inputs = counter, flag, *own, limit, *captured.values()
    goes_on = flag if starts is None else inner.reshape(goes_on, ())
    test = Graph(inputs, (inner.apply("and", flag, inner.apply("less", counter, limit)),))
    step = Graph(inputs, (inner.apply("add", counter, 1), goes_on, *outputs))
    first = t.as_value(0), t.reshape(starts, ()) if starts else t.as_value(True)
    most = t.reshape(trips, ()) if trips else t.as_value(2**63 - 1)
    return t.add_all(While(test, step), *first, *states, most, *captured)[2:]
