"""Choosing how each linear layer takes int8 inputs: as they are, smoothed, or not at all.

Smoothing multiplies each input by a factor and divides its weights by the same, which leaves the
product as it was. SmoothQuant's factor is `weight_peak ** (1 - alpha) / input_peak ** alpha`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from blockwright.cpu.integer import quantising, rotation
from blockwright.finishing.calibration import InputSample, stored_linears
from blockwright.program.graph import Graph, Value
from blockwright.program.operators import IntegerLinear, Linear, RoutedLinear
from blockwright.program.passes.convolution import shared_taps
from blockwright.program.passes.storage import LayerChoice
from blockwright.weights.base import WeightFormat
from blockwright.weights.blocks import join_blocks

MAX_ERROR = 0.05
"""Of a layer's products. Above it, the layer takes float32 inputs if that halves its error."""
_ALPHAS = 0.35, 0.5, 0.65, 0.8  # each is the best for some layers of e5-small-v2
_LEAST_GAIN = 0.97  # smoothing costs a multiplication, so it must lower the error at least so far
_MEASURED_OUTPUTS = 1024
_MAX_FACTOR = 2.0**10  # so that a module in float16 can hold the factors
_QUIETEST = 0.5  # of the typical input


def _typical(sizes: np.ndarray) -> float:
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0


def smoothing_factors(
    input_peaks: np.ndarray, weight_peaks: np.ndarray, alpha: float
) -> np.ndarray:
    # An input that was quiet in the sample may not be so later, and must not be amplified much.
    inputs = np.maximum(input_peaks / _typical(input_peaks), _QUIETEST)
    factors = (weight_peaks / _typical(weight_peaks)) ** (1 - alpha) / inputs**alpha
    return np.asarray(factors.clip(1 / _MAX_FACTOR, _MAX_FACTOR), np.float32)


def _round_weight(matrix: np.ndarray, weight_format: WeightFormat) -> np.ndarray:
    """The numbers that a stored [out, in] matrix stands for."""
    levels, scales = weight_format.quantize(matrix.T[None], np.zeros(1, int), 1)
    return np.asarray(weight_format.unpack(levels, scales, None, np.float32)[0].T)


def _choose(
    matrix: np.ndarray, sample: InputSample, weight_format: WeightFormat, taps: int, size: int
) -> LayerChoice:
    """With several `taps`, the rows are windows of images that are rounded as a whole.

    `size` is the rotation's.
    """

    def by_channel(peaks: np.ndarray) -> np.ndarray:
        return np.tile(peaks.reshape(taps, -1).max(0), taps)

    def round_rows(factors: np.ndarray | None = None) -> np.ndarray:
        if taps == 1:
            return quantising.reference(sample.rows, factors, size)
        # An image's range is set by its largest pixel, which the sample has most likely missed.
        rows = np.vstack([sample.rows, sample.peaks]) * (1 if factors is None else factors)
        return quantising.reference(rows.reshape(1, -1)).reshape(rows.shape)[:-1]

    input_peaks, weight_peaks = by_channel(sample.peaks), by_channel(np.abs(matrix).max(0))
    if len(matrix) > _MEASURED_OUTPUTS:
        matrix = matrix[np.random.default_rng(0).permutation(len(matrix))[:_MEASURED_OUTPUTS]]
    exact = sample.rows @ matrix.T
    sizes = np.linalg.norm(exact, axis=1)
    # Each row counts alike, since a few tokens have products far larger than all the others'.
    sizes = np.maximum(sizes, _typical(sizes))

    def error_of(rows: np.ndarray, weight: np.ndarray, size: int = size) -> float:
        weight = rotation.multiply(weight, size) / (size or 1)
        found = rows.astype(np.float32) @ _round_weight(weight, weight_format).T
        return float(np.sqrt(np.mean((np.linalg.norm(found - exact, axis=1) / sizes) ** 2)))

    candidates = [smoothing_factors(input_peaks, weight_peaks, alpha) for alpha in _ALPHAS]
    errors = [error_of(round_rows(f), matrix / f) for f in candidates]
    plain_error = error_of(round_rows(), matrix)
    error = min(plain_error, *errors)
    if error > MAX_ERROR and error_of(sample.rows, matrix, 0) < error / 2:
        return LayerChoice(is_float=True)
    if error < _LEAST_GAIN * plain_error:
        return LayerChoice(candidates[errors.index(error)], rotation=size)
    return LayerChoice(rotation=size)


def _find_routers(graph: Graph) -> set[Value | None]:
    """The weights of the last layers before each choice of experts."""
    found, choosing = set[Value | None](), set[Value | None]()
    for node in reversed(graph.nodes):
        if isinstance(node.op, RoutedLinear):
            choosing.add(node.inputs[4])
        elif not choosing.isdisjoint(node.outputs):
            found.add(node.inputs[1]) if isinstance(node.op, Linear) else choosing.update(
                node.inputs
            )
    return found


def choose_inputs(
    graph: Graph,
    samples: Mapping[Value, InputSample],
    weight_format: WeightFormat,
    *,
    rotates: bool,
) -> dict[Value, LayerChoice]:
    """By each weight. `weight_format` is how it is rounded. A rotation would fill a sparse one."""
    nodes: list[Any] = stored_linears(graph)
    layers = {node.inputs[1]: node for node in nodes}
    windowed = {node.inputs[1] for node in nodes if shared_taps(node.inputs[0]) > 1}
    choices, routers = {}, _find_routers(graph)
    for values, layer in layers.items():
        if values in routers:  # it is small, and a slight error there changes a token's experts
            choices[values] = LayerChoice(is_float=True)
            continue
        can_rotate = rotates and layer.op.layout is None and values not in windowed
        size = rotation.size_for(values.shape[1]) if can_rotate else 0
        choices[values] = LayerChoice(rotation=size)
        # A weight that is not finite is refused when it is stored, with its layer's name.
        if values in samples and np.isfinite(values.array).all():
            matrix = join_blocks(values.array, layer.op.outs, layer.op.layout)
            taps = shared_taps(layer.inputs[0])
            choices[values] = _choose(matrix, samples[values], weight_format, taps, size)
    return choices


def smoothed_layers(graph: Graph) -> tuple[str, ...]:
    """Of a graph whose weights have been stored."""
    integers = (node for node in graph.all_nodes() if isinstance(node.op, IntegerLinear))
    return tuple(node.layer for node in integers if any(node.inputs[5:]))
