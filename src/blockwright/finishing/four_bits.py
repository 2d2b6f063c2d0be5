"""Rounding a program's layers to int4, and choosing those that keep eight bits instead."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from blockwright.finishing.calibration import Calibration, expose, stored_linears
from blockwright.finishing.precision import Precision
from blockwright.program.definition import Definition
from blockwright.program.graph import Graph, Value
from blockwright.program.operators import Gather, Linear
from blockwright.program.passes.storage import LayerChoice, naming_layer
from blockwright.weights.base import StoredWeight, WeightFormat
from blockwright.weights.blocks import cut_into_strips, join_blocks
from blockwright.weights.table import INT8_DOT


def _outer_weights(graph: Graph) -> set[Value | None]:
    """Those of tied tables and of the last layers, whose errors nothing averages out."""
    found = {node.inputs[0] for node in graph.nodes if isinstance(node.op, Gather)}
    feeding: set[Value | None] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Linear) and feeding.isdisjoint(node.outputs):
            found.add(node.inputs[1])
        if isinstance(node.op, Linear) or not feeding.isdisjoint(node.outputs):
            feeding.update(node.inputs)
    return found


def _store(layer: Any, choice: LayerChoice, row: WeightFormat, moments: Any = None) -> StoredWeight:
    with naming_layer(layer):
        return choice.store(row, layer.inputs[1].array, layer.op.outs, layer.op.layout, moments)


@contextmanager
def _rounded_in_place(layer: Any, choice: LayerChoice) -> Iterator[None]:
    """Give the float32 layer the numbers of its stored weight, so that no new plan is needed."""
    assert choice.stored is not None
    row, stored_layout, values, scales = choice.stored
    array, layout, outs = layer.inputs[1].array, layer.op.layout, layer.op.outs
    matrix = join_blocks(row.unpack(values, scales, stored_layout, np.float32), outs, stored_layout)
    original = array.copy()
    try:
        array[:] = choice.restore(
            layout.pack(matrix).mT if layout else cut_into_strips(matrix), layout
        )
        yield
    finally:
        array[:] = original


def _divergence_from(wanted: np.ndarray, *, are_logits: bool) -> Callable[[np.ndarray], float]:
    """For logits it is the KL divergence, to the second order, and otherwise a squared error."""
    if not are_logits:
        return lambda found: float(np.square(found - wanted).sum())
    odds = np.exp(wanted - wanted.max(-1, keepdims=True))
    odds /= odds.sum(-1, keepdims=True)

    def measure(found: np.ndarray) -> float:
        change = np.subtract(found, wanted, out=found)
        change -= np.einsum("...i,...i", odds, change)[..., None]
        return float(np.einsum("...i,...i,...i", odds, change, change).sum())

    return measure


def _find_sensitive(
    definition: Definition,
    layers: Mapping[Value, Any],
    choices: Mapping[Value, LayerChoice],
    calibration: Calibration,
    share: float,
    on_layer: Callable[[float], object],
) -> Iterator[Value]:
    """Each layer is tried in int4 alone. Those that do most harm for their size come first."""
    room = share * sum(values.type.nbytes for values in layers)
    fitting = [values for values in layers if 0 < values.type.nbytes <= room]
    output = definition.graph.outputs[0]
    if not (fitting and calibration.first_items and output.dtype == "float32"):
        return
    program = expose(definition, {"first": output})

    def run() -> list[np.ndarray]:
        return [found["first"] for found in program.map(calibration.first_items, batch_size=1)]

    are_logits, harm = definition.notes.generation is not None, {}
    measures = [_divergence_from(wanted, are_logits=are_logits) for wanted in run()]
    for number, values in enumerate(fitting):
        on_layer(number / len(fitting))
        with _rounded_in_place(layers[values], choices[values]):
            harm[values] = sum(f(x) for f, x in zip(measures, run(), strict=True))
    for values in sorted(fitting, key=lambda values: -harm[values] / values.type.nbytes):
        if values.type.nbytes <= room:
            room -= values.type.nbytes
            yield values


def round_layers(
    definition: Definition,
    given: Mapping[Value, LayerChoice],
    calibration: Calibration,
    precision: Precision,
    on_stage: Callable[[str, float], object],
) -> dict[Value, LayerChoice]:
    """The choices with their stored weights. `on_stage` is told the share of this work."""
    choices, outer = dict(given), _outer_weights(definition.graph)
    layers: dict[Any, Any] = {node.inputs[1]: node for node in stored_linears(definition.graph)}
    layers = {values: node for values, node in layers.items() if not choices[values].is_float}
    inner = {values: node for values, node in layers.items() if values not in outer} or layers
    for number, (values, layer) in enumerate(inner.items()):
        on_stage("Rounding to int4", number / len(inner) / 3)
        sample = calibration.samples.get(values)
        stored = _store(layer, choices[values], precision.linear_format, sample and sample.moments)
        choices[values] = choices[values]._replace(stored=stored)

    def on_layer(share: float) -> None:
        on_stage("Finding the sensitive layers", (1 + 2 * share) / 3)

    sensitive = _find_sensitive(
        definition, inner, choices, calibration, precision.wider_share, on_layer
    )
    for values in [*sensitive, *(values for values in layers if values not in inner)]:
        stored = _store(layers[values], choices[values], INT8_DOT)
        choices[values] = choices[values]._replace(stored=stored)
    return choices
