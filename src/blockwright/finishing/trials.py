"""Making a program's inputs at other sizes, and comparing its results."""

from collections.abc import Mapping, Sequence

import numpy as np

from blockwright.program.definition import Definition

Arrays = Sequence[np.ndarray]

MASKED_SCORE = 1e30  # a masked score is about the lowest number there is, and sets no scale


def relative_error(actual: np.ndarray, wanted: np.ndarray) -> float:
    """The largest difference, as a share of that element's size plus the typical size."""
    if actual.shape != wanted.shape or actual.dtype != wanted.dtype:
        return np.inf
    same = (actual == wanted) | ((actual != actual) & (wanted != wanted))
    if same.all() or wanted.dtype.kind != "f":
        return 0.0 if same.all() else np.inf
    size = np.abs(wanted)
    typical = size[size < MASKED_SCORE].mean(dtype=float) if (size < MASKED_SCORE).any() else 0
    with np.errstate(all="ignore"):
        errors = np.abs(actual[~same].astype(float) - wanted[~same]) / (
            size[~same] + typical + 1e-3
        )
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def resize_inputs(
    definition: Definition, arrays: Arrays, sizes: Mapping[str, int]
) -> list[np.ndarray]:
    """Cut or repeated to these sizes, so that ids and masks stay valid."""
    resized = []
    for array, value in zip(arrays, definition.graph.inputs, strict=True):
        if (shape := value.type.bind_sizes(sizes).dims) != array.shape:
            indices = (np.arange(new) % old for new, old in zip(shape, array.shape, strict=True))
            array = np.array(array[np.ix_(*indices)])
        resized.append(array)
    return resized
