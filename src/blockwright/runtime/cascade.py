"""A cascade: a small model answers some rows, and defers those that are doubtful or short."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from blockwright.core.errors import LayerError
from blockwright.program.definition import Definition
from blockwright.program.notes import FIRST_STAGE, MASK, Notes
from blockwright.runtime.engine import Results

_STRETCH = 32  # tokens

Run = Callable[[Definition, Sequence[np.ndarray]], Results]
"""It computes one graph."""


def measure_confidence(logits: np.ndarray, is_real: np.ndarray | None = None) -> np.ndarray:
    """Each row's probability of its likeliest label.

    With a label for each token, it is the mean of that over the row's least sure stretch. A mean
    over a whole document would hide its hard sentences.
    """
    with np.errstate(all="ignore"):
        gaps = logits.astype(float) - logits.max(-1, keepdims=True)
        highest: np.ndarray = 1 / np.exp(gaps).sum(-1)
        if highest.ndim == 1:
            return highest
        is_real = np.ones(highest.shape, bool) if is_real is None else is_real
        doubts = np.where(is_real, 1 - highest, 0).cumsum(1)
        doubts[:, _STRETCH:] -= doubts[:, :-_STRETCH].copy()
        return np.asarray(1 - doubts.max(1) / np.minimum(is_real.sum(1), _STRETCH))


def join_stages(
    first: Definition, second: Definition, defers_below: float = 0.0, defers_shorter_than: int = 0
) -> Definition:
    notes = Notes(batches=first.notes.batches, padding=first.notes.padding)
    return replace(
        second,
        notes=replace(
            second.notes, defers_below=defers_below, defers_shorter_than=defers_shorter_than
        ),
        entries={FIRST_STAGE: replace(first, notes=notes, tokenizer=None)},
    )


def _merge_rows(kept: Results, deferred: Results, is_deferred: np.ndarray) -> Results:
    """`kept` has only the rows that are not deferred."""
    merged = Results()
    for first, second in zip(kept, deferred, strict=True):
        if isinstance(first, LayerError) or isinstance(second, LayerError):
            merged.append(first if isinstance(first, LayerError) else second)
        else:
            merged.append(rows := np.empty((len(is_deferred), *first.shape[1:]), first.dtype))
            rows[~is_deferred], rows[is_deferred] = first, second
    return merged


def _run_by_confidence(definition: Definition, arrays: Sequence[np.ndarray], run: Run) -> Results:
    answers = run(definition.entries[FIRST_STAGE], arrays)
    outputs = [answer for answer in answers if not isinstance(answer, LayerError)]
    if len(outputs) < len(answers):
        return answers
    mask = dict(zip(definition.input_names, arrays, strict=True)).get(MASK)
    is_real = mask != 0 if mask is not None and mask.shape == outputs[0].shape[:-1] else None
    # A confidence of NaN defers too.
    is_sure = measure_confidence(outputs[0], is_real) >= definition.notes.defers_below
    if is_sure.all():
        return answers
    deferred = run(definition, [array[~is_sure] for array in arrays])
    return _merge_rows([output[is_sure] for output in outputs], deferred, ~is_sure)


def _run_by_length(definition: Definition, arrays: Sequence[np.ndarray], run: Run) -> Results:
    first, mask = definition.entries[FIRST_STAGE], arrays[definition.input_names.index(MASK)]
    try:
        definition.sizes_for(tuple(array.shape for array in arrays))
    except ValueError:
        return run(definition, arrays)  # which says what is wrong with the caller's own shapes
    is_short = (
        np.count_nonzero(mask.reshape(len(mask), -1), axis=1) < definition.notes.defers_shorter_than
    )
    if is_short.all() or not is_short.any():
        return run(definition if is_short.all() else first, arrays)
    kept = run(first, [array[~is_short] for array in arrays])
    return _merge_rows(kept, run(definition, [array[is_short] for array in arrays]), is_short)


def run_stages(definition: Definition, arrays: Sequence[np.ndarray], run: Run) -> Results:
    """A program that is no cascade has only its main graph."""
    if definition.notes.defers_shorter_than:
        return _run_by_length(definition, arrays, run)
    if definition.notes.defers_below:
        return _run_by_confidence(definition, arrays, run)
    return run(definition, arrays)


def warn_of_skipped_stage(definition: Definition, runner: str) -> None:
    """For whatever runs only a program's main graph, which is a cascade's second stage."""
    if definition.notes.is_cascade:
        warnings.warn(
            f"this program is a cascade, and {runner} runs only its larger model, for every item; "
            "blockwright optimize --no-cascade makes a file of one model",
            stacklevel=3,
        )
