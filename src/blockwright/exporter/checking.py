"""Running a program beside its model, at the example's sizes and at others."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from blockwright.core.errors import CheckFailedError
from blockwright.exporter.capture import Flat
from blockwright.exporter.mixing import mixes_along
from blockwright.program.definition import Definition
from blockwright.program.sizes import named, names_in
from blockwright.runtime.program import Program
from blockwright.runtime.text import padded

Arrays = Sequence[np.ndarray]

_SENTINEL = 1e30  # a masked score is about the lowest number there is, and sets no scale


def error_of(found: np.ndarray, wanted: np.ndarray) -> float:
    """The largest difference, as a share of that element's size plus the typical size."""
    if found.shape != wanted.shape or found.dtype != wanted.dtype:
        return np.inf
    same = (found == wanted) | ((found != found) & (wanted != wanted))
    if same.all() or wanted.dtype.kind != "f":
        return 0.0 if same.all() else np.inf
    size = np.abs(wanted)
    typical = size[size < _SENTINEL].mean(dtype=float) if (size < _SENTINEL).any() else 0
    with np.errstate(all="ignore"):
        errors = np.abs(found[~same].astype(float) - wanted[~same]) / (size[~same] + typical + 1e-3)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def _resized(definition: Definition, arrays: Arrays, sizes: Mapping[str, int]) -> list[np.ndarray]:
    """Cut or repeated to these sizes, so that ids and masks stay valid."""
    shapes = (own.type.bound(sizes).dims for own in definition.graph.inputs)
    return [
        np.array(
            array[np.ix_(*(np.arange(n) % own for n, own in zip(shape, array.shape, strict=True)))]
        )
        if array.shape != shape
        else array
        for array, shape in zip(arrays, shapes, strict=True)
    ]


class Checker:
    def __init__(
        self, flat: Flat, definition: Definition, arrays: Arrays, tolerance: float
    ) -> None:
        self._flat, self._arrays, self._tolerance = flat, arrays, tolerance
        self.definition, self._program = definition, Program(definition)
        self._sizes = definition.sizes_for([own.shape for own in arrays])
        self.error = 0.0
        self.wanted = self._model(arrays)

    def _model(self, arrays: Arrays) -> list[np.ndarray]:
        # Copies, since a model may write to its inputs.
        return [own.numpy(force=True) for own in self._flat(*map(torch.tensor, arrays))]

    def _complaint(self, arrays: Arrays, wanted: Arrays) -> str | None:
        try:
            found = self._program(*arrays)
        except ValueError as error:
            return str(error)
        errors = {
            name: error_of(own, right)
            for (name, own), right in zip(found.items(), wanted, strict=True)
        }
        name = max(errors, key=errors.__getitem__)
        if errors[name] > self._tolerance:
            return f"{name} is off by {errors[name]:.2g}, and the tolerance is {self._tolerance:g}"
        self.error = max(self.error, errors[name])
        return None

    def _complaint_at(self, changed: Mapping[str, int]) -> str | None:
        try:
            arrays = _resized(self.definition, self._arrays, self._sizes | dict(changed))
            self.definition.sizes_for([own.shape for own in arrays])
            wanted = self._model(arrays)
        except Exception:  # these sizes are not the model's, or these values not at them
            return None
        return self._complaint(arrays, wanted)

    def check(self) -> None:
        """Raises if the program is wrong. A size that is wrong only at 1 must be 2 or more."""
        larger = {
            name: min(size + 3, self.definition.ranges[name][1])
            for name, size in self._sizes.items()
        }
        for sizes in (self._sizes, larger)[: 1 + bool(larger)]:
            is_example = sizes is self._sizes
            complaint = (
                self._complaint(self._arrays, self.wanted)
                if is_example
                else self._complaint_at(sizes)
            )
            if complaint:
                where = "the example" if is_example else f"the sizes {sizes}"
                raise CheckFailedError(f"the program differs from PyTorch at {where}: {complaint}")
        ranges = dict(self.definition.ranges)
        for name, (low, high) in ranges.items():
            if low == 1 < high and self._complaint_at({name: 1}):
                ranges[name] = 2, high
        self.definition = replace(self.definition, ranges=ranges)

    def _agrees(self, arrays: Arrays, wanted: Arrays, first_row: int = 0) -> bool:
        """Whether the results of `arrays` hold `wanted`, from this row on."""
        with suppress(ValueError):
            found = self._program(*arrays).values()
            parts = (
                own[first_row:][tuple(map(slice, right.shape))]
                for own, right in zip(found, wanted, strict=True)
            )
            return all(
                error_of(*own) <= self._tolerance / 10 for own in zip(parts, wanted, strict=True)
            )
        return False

    def can_batch(self) -> bool:
        """Whether an item's results stay the same beside a different item, first or second."""
        definition = self.definition
        values = definition.graph.inputs + definition.graph.outputs
        firsts = {own.shape[:1] for own in values}
        name = next((own for own in definition.ranges if firsts == {(named(own),)}), None)
        if (
            name is None
            or definition.ranges[name][0] > 1
            or any(name in names_in(size) for own in values for size in own.shape[1:])
        ):
            return False
        if mixes_along(definition.graph, name):
            return False
        item = [own[:1] for own in self._arrays]
        other = [_another(own[-1:]) for own in self._arrays]
        alone = list(self._program(*item).values())
        return all(
            self._agrees([np.concatenate(pair) for pair in zip(*order, strict=True)], alone, row)
            for row, order in enumerate([(item, other), (other, item)])
        )

    def padding(self, fills: Mapping[str, int]) -> dict[str, int]:
        """The fill for each input, if an attention mask really hides padding."""
        inputs = self.definition.inputs
        length = inputs["attention_mask"].shape[1:2] if "attention_mask" in inputs else ()
        if not length or str(length[0]) not in self._sizes:
            return {}
        name = str(length[0])
        fills = {key: fills.get(key, 0) for key, own in inputs.items() if own.shape[1:2] == length}
        if any(name in names_in(size) for own in inputs.values() for size in own.shape[2:]):
            return {}
        longer = min(self._sizes[name] + 2, self.definition.ranges[name][1])
        try:
            short = _resized(
                self.definition, self._arrays, self._sizes | {name: max(longer - 2, 1)}
            )
            short[list(inputs).index("attention_mask")] = np.ones_like(
                short[list(inputs).index("attention_mask")]
            )
            wanted = list(self._program(*short).values())
        except ValueError:
            return {}
        arrays = [
            padded(own, longer, fills[key], 1) if key in fills else own
            for key, own in zip(inputs, short, strict=True)
        ]
        return fills if self._agrees(arrays, wanted) else {}


def _another(row: np.ndarray) -> np.ndarray:
    """A different item that is as valid."""
    if row.dtype.kind == "f":
        return np.asarray(row * 0.5 + 0.25)
    return np.roll(row, 1, -1) // 2 if row.dtype.kind in "iu" and row.max(initial=0) > 1 else row
