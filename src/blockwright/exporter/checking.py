"""Running a program beside its model, at the example's sizes and at others."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch

from blockwright.core.errors import CheckFailedError
from blockwright.exporter.capture import FlatModel
from blockwright.finishing.trials import Arrays, relative_error, resize_inputs
from blockwright.program.definition import Definition
from blockwright.runtime.program import Program

_MOST_COMBINED = 4


def _make_plausible(
    resized: np.ndarray, example: np.ndarray, moved: Mapping[int, int]
) -> np.ndarray:
    """Repeats make ties, which a sort may order either way, and they disorder a list of offsets.

    Such a list may end at one of the sizes, whose new values are in `moved`.
    """
    if (
        resized.size > example.size
        and resized.dtype.kind == "f"
        and (example != example.round()).any()
    ):
        factors = np.random.default_rng(0).uniform(0.9, 1, resized.shape).astype("f")
        return np.asarray(resized * factors)
    is_rising = example.ndim == 1 and example.dtype.kind == "i" and (np.diff(example) >= 0).all()
    if not (is_rising and resized.size):
        return resized
    return np.append(np.sort(resized)[:-1], moved.get(example[-1], resized.max())).astype(
        example.dtype
    )


class ProgramChecker:
    def __init__(
        self, flat: FlatModel, definition: Definition, arrays: Arrays, tolerance: float
    ) -> None:
        self._flat, self.example, self._tolerance = flat, arrays, tolerance
        self.definition, self._program = definition, Program(definition)
        self._sizes = definition.sizes_for([array.shape for array in arrays])
        self.error = 0.0
        self.wanted = self._run_model(arrays)

    def _run_model(self, arrays: Arrays) -> list[np.ndarray]:
        # Copies, since a model may write to its inputs.
        return [output.numpy(force=True) for output in self._flat(*map(torch.tensor, arrays))]

    def _find_mismatch(self, arrays: Arrays, wanted: Arrays) -> str | None:
        try:
            actual = self._program(*arrays)
        except ValueError as error:
            return str(error)
        errors = {
            name: relative_error(output, expected)
            for (name, output), expected in zip(actual.items(), wanted, strict=True)
        }
        name = max(errors, key=errors.__getitem__)
        if errors[name] > self._tolerance:
            return f"{name} is off by {errors[name]:.2g}, and the tolerance is {self._tolerance:g}"
        self.error = max(self.error, errors[name])
        return None

    def _find_mismatch_at(self, changed: Mapping[str, int]) -> str | None:
        try:
            arrays = resize_inputs(self.definition, self.example, self._sizes | dict(changed))
            moved = {self._sizes[name]: size for name, size in changed.items()}
            arrays = [
                _make_plausible(*pair, moved) for pair in zip(arrays, self.example, strict=True)
            ]
            self.definition.sizes_for([array.shape for array in arrays])
            wanted = self._run_model(arrays)
        except Exception:  # the model does not take these sizes, or these values at them
            return None
        return self._find_mismatch(arrays, wanted)

    def check(self) -> None:
        """Raises if the program is wrong. If it is so only where a size is 1, it refuses that."""
        larger = {
            name: min(size + 3, self.definition.ranges[name][1])
            for name, size in self._sizes.items()
        }
        where, mismatch = "the example", self._find_mismatch(self.example, self.wanted)
        if larger and not mismatch:
            where, mismatch = f"the sizes {larger}", self._find_mismatch_at(larger)
        if mismatch:
            raise CheckFailedError(f"the program differs from PyTorch at {where}: {mismatch}")
        ones = [name for name, (low, high) in self.definition.ranges.items() if low == 1 < high]
        counts = range(1, len(ones) + 1) if len(ones) <= _MOST_COMBINED else (1, 2, len(ones))
        for names in (group for count in counts for group in combinations(ones, count)):
            if self._find_mismatch_at(dict.fromkeys(names, 1)):
                ranges = {**self.definition.ranges}
                ranges[names[-1]] = 2, ranges[names[-1]][1]
                self.definition = replace(self.definition, ranges=ranges)
