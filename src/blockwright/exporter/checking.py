"""Running a program beside its model, at the example's sizes and at others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch

from blockwright.core.errors import CheckFailedError
from blockwright.exporter.capture import Flat
from blockwright.program.definition import Definition
from blockwright.runtime.program import Program

Arrays = Sequence[np.ndarray]

_MOST_COMBINED = 4
_SENTINEL = 1e30  # a masked score is about the lowest number there is, and sets no scale


def relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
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


def resized(definition: Definition, arrays: Arrays, sizes: Mapping[str, int]) -> list[np.ndarray]:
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
        self._flat, self.example, self._tolerance = flat, arrays, tolerance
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
            name: relative_error(own, right)
            for (name, own), right in zip(found.items(), wanted, strict=True)
        }
        name = max(errors, key=errors.__getitem__)
        if errors[name] > self._tolerance:
            return f"{name} is off by {errors[name]:.2g}, and the tolerance is {self._tolerance:g}"
        self.error = max(self.error, errors[name])
        return None

    def _complaint_at(self, changed: Mapping[str, int]) -> str | None:
        try:
            arrays = resized(self.definition, self.example, self._sizes | dict(changed))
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
                self._complaint(self.example, self.wanted)
                if is_example
                else self._complaint_at(sizes)
            )
            if complaint:
                where = "the example" if is_example else f"the sizes {sizes}"
                raise CheckFailedError(f"the program differs from PyTorch at {where}: {complaint}")
        ones = [name for name, (low, high) in self.definition.ranges.items() if low == 1 < high]
        counts = range(1, len(ones) + 1) if len(ones) <= _MOST_COMBINED else (1, 2, len(ones))
        for names in (own for count in counts for own in combinations(ones, count)):
            if self._complaint_at(dict.fromkeys(names, 1)):
                ranges = {**self.definition.ranges}
                ranges[names[-1]] = 2, ranges[names[-1]][1]
                self.definition = replace(self.definition, ranges=ranges)
