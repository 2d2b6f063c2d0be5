"""Running a program beside its model, at the example's sizes and at others."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch

from blockwright.core.errors import CheckFailedError
from blockwright.exporter.capture import FlatModel
from blockwright.finishing.trials import Arrays, relative_error, resize_inputs
from blockwright.finishing.writing import Example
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


def _run_model(flat: FlatModel, arrays: Arrays) -> Example:
    # Copies, since a model may write to its inputs.
    return Example(arrays, [y.numpy(force=True) for y in flat(*map(torch.tensor, arrays))])


class ProgramChecker:
    """It keeps the model's outputs at every size that it will try, so the model can then go."""

    def __init__(
        self, flat: FlatModel, definition: Definition, arrays: Arrays, tolerance: float
    ) -> None:
        self._tolerance, self._error, self._example = tolerance, 0.0, _run_model(flat, arrays)
        sizes, ranges = definition.sizes_for([array.shape for array in arrays]), definition.ranges

        def run_at(changed: Mapping[str, int]) -> Example | None:
            try:
                resized = resize_inputs(definition, arrays, sizes | dict(changed))
                moved = {sizes[name]: size for name, size in changed.items()}
                inputs = [
                    _make_plausible(*pair, moved) for pair in zip(resized, arrays, strict=True)
                ]
                definition.sizes_for([array.shape for array in inputs])
                return _run_model(flat, inputs)
            except Exception:  # the model does not take these sizes, or these values at them
                return None

        self._larger_sizes = {name: min(size + 3, ranges[name][1]) for name, size in sizes.items()}
        self._larger = run_at(self._larger_sizes) if sizes else None
        ones = [name for name, (low, high) in ranges.items() if low == 1 < high]
        counts = range(1, len(ones) + 1) if len(ones) <= _MOST_COMBINED else (1, 2, len(ones))
        groups = (group for count in counts for group in combinations(ones, count))
        self._with_ones = {names: run_at(dict.fromkeys(names, 1)) for names in groups}

    def _find_mismatch(self, program: Program, trial: Example | None) -> str | None:
        if trial is None:
            return None
        try:
            actual = program(*trial.inputs)
        except ValueError as error:
            return str(error)
        errors = {
            name: relative_error(output, expected)
            for (name, output), expected in zip(actual.items(), trial.outputs, strict=True)
        }
        name = max(errors, key=errors.__getitem__)
        if errors[name] > self._tolerance:
            return f"{name} is off by {errors[name]:.2g}, and the tolerance is {self._tolerance:g}"
        self._error = max(self._error, errors[name])
        return None

    def check(self, definition: Definition) -> tuple[Definition, Example]:
        """Raises if the program is wrong. If it is so only where a size is 1, it refuses that."""
        program, ranges = Program(definition), dict(definition.ranges)
        larger = f"the sizes {self._larger_sizes}"
        for where, trial in (("the example", self._example), (larger, self._larger)):
            if mismatch := self._find_mismatch(program, trial):
                raise CheckFailedError(f"the program differs from PyTorch at {where}: {mismatch}")
        for names, trial in self._with_ones.items():
            if all(ranges[name][0] == 1 for name in names) and self._find_mismatch(program, trial):
                ranges[names[-1]] = 2, ranges[names[-1]][1]
        return replace(definition, ranges=ranges), self._example._replace(error=self._error)
