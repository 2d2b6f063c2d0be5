"""What the linear layers of a float32 program are given, when it runs on sample items."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from blockwright.program.definition import Definition
from blockwright.program.graph import Graph, Node, Value
from blockwright.program.notes import MASK
from blockwright.program.operators import Linear, RoutedLinear
from blockwright.runtime.program import Program

MAX_ITEMS = 512
_ENOUGH_ROWS = 1 << 14  # of any one layer, after which no more items are run
_LEAST_ITEMS = 16  # two images give an early layer that many rows, and the last layer two
_KEPT_ROWS = 512


class InputSample:
    """The largest size of each input, and a uniform sample of the rows that were added.

    If asked, it also sums the products of each pair of inputs, in `moments`.
    """

    def __init__(self, inputs: int, *, sums_moments: bool = False) -> None:
        self.moments = np.zeros((inputs, inputs), np.float32) if sums_moments else None
        self.peaks = np.zeros(inputs, np.float32)
        self.rows_seen = 0
        self._rows = np.empty((_KEPT_ROWS, inputs), np.float32)
        self._random = np.random.default_rng(0)

    @property
    def rows(self) -> np.ndarray:
        return self._rows[: self.rows_seen]

    def add(self, rows: np.ndarray) -> None:
        np.maximum(self.peaks, np.abs(rows).max(0, initial=0), out=self.peaks)
        if self.moments is not None:
            # Given one array twice, NumPy works out half, and is very slow to mirror that.
            self.moments += rows.T @ rows.copy()
        # Reservoir sampling: row n takes one of n + 1 places, of which only the first are kept.
        numbers = self.rows_seen + np.arange(len(rows))
        places = np.where(numbers < _KEPT_ROWS, numbers, self._random.integers(numbers + 1))
        is_kept = places < _KEPT_ROWS
        self._rows[places[is_kept]] = rows[is_kept]
        self.rows_seen += len(rows)


class Calibration(NamedTuple):
    items: int
    samples: dict[Value, InputSample]
    """By the layers' weight, so layers that share one are sampled together."""
    first_items: Sequence[Any] = ()
    """A few of the items, with about `_KEPT_ROWS` rows together."""


def stored_linears(graph: Graph) -> list[Node]:
    """Those in a branch or a loop are left out, since their inputs cannot be made outputs."""
    linears = (node for node in graph.nodes if isinstance(node.op, Linear))
    return [node for node in linears if (values := node.inputs[1]) and values.array is not None]


def check_items(data: object) -> None:
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise TypeError(
            f"data must be a list or other iterable of items, got one {type(data).__name__}"
        )


def shuffle_items(items: Sequence[Any]) -> Iterator[Any]:
    """Only the first are run, and a file may be sorted by its labels or its topics."""
    return (items[index] for index in np.random.default_rng(0).permutation(len(items)))


def expose(definition: Definition, values: Mapping[str, Any]) -> Program:
    """A program with these outputs. It runs each item alone, so that none is padded."""
    return Program(
        replace(
            definition,
            graph=Graph(definition.graph.inputs, tuple(values.values())),
            output_names=tuple(values),
            notes=replace(definition.notes, batches=False, padding={}),
        )
    )


def _real_rows(x: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Without the padding that an item came with."""
    is_masked = mask is not None and x.shape[:-1] == mask.shape
    return x[mask != 0] if is_masked else x.reshape(-1, x.shape[-1])


def _rows_for_a_token(layer: Any) -> int:
    """Several, for experts' hidden units. Each expert has its own, so their moments say nothing."""
    count = layer.inputs[0].shape[1] if isinstance(layer.op, RoutedLinear) else 1
    return count if isinstance(count, int) else 1


def calibrate(
    definition: Definition, items: Iterable[Any], *, sums_moments: bool = False
) -> Calibration:
    """Run the first items, which are as `Program.map` takes them."""
    layers: dict[str, Any] = {
        f"input_{number}": node for number, node in enumerate(stored_linears(definition.graph))
    }
    if not layers:
        return Calibration(0, {})
    exposed = {name: node.inputs[0] for name, node in layers.items()}
    if MASK in definition.notes.padding:
        exposed[MASK] = definition.graph.inputs[definition.input_names.index(MASK)]
    samples = {
        node.inputs[1]: InputSample(
            node.op.weight(*node.inputs).matrix_shape[1],
            sums_moments=sums_moments and _rows_for_a_token(node) == 1,
        )
        for node in layers.values()
    }
    count, enough, rest = 0, 0, islice(items, MAX_ITEMS)
    first_items = list(islice(rest, _LEAST_ITEMS))
    results: Any = expose(definition, exposed).map(chain(first_items, rest), batch_size=1)
    with closing(results):
        for count, outputs in enumerate(results, 1):
            for name, node in layers.items():
                rows = _real_rows(outputs[name], outputs.get(MASK))
                if not np.isfinite(rows).all():
                    raise ValueError(
                        f"item {count} of the data gives NaN or infinity to layer {node.layer!r}"
                    )
                samples[node.inputs[1]].add(rows)
            most_rows = max(
                samples[node.inputs[1]].rows_seen // _rows_for_a_token(node)
                for node in layers.values()
            )
            enough += most_rows <= _KEPT_ROWS
            if count >= _LEAST_ITEMS and most_rows >= _ENOUGH_ROWS:
                break
    if not count:
        raise ValueError("data is empty, but calibration needs at least one item")
    seen = {key: sample for key, sample in samples.items() if sample.rows_seen}
    return Calibration(count, seen, first_items[: enough or 1])
