"""A cascade: a small model answers where it is confident, and defers the other rows."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from blockwright.core.errors import LayerError
from blockwright.program.definition import Definition
from blockwright.program.notes import FIRST_STAGE, Notes
from blockwright.program.unpadding import MASK
from blockwright.runtime.engine import Results

_STRETCH = 32  # tokens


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


def join_stages(first: Definition, second: Definition, defers_below: float) -> Definition:
    notes = Notes(batches=first.notes.batches, padding=first.notes.padding)
    return replace(
        second,
        notes=replace(second.notes, defers_below=defers_below),
        entries={FIRST_STAGE: replace(first, notes=notes, tokenizer=None)},
    )


def run_stages(
    definition: Definition,
    arrays: Sequence[np.ndarray],
    run: Callable[[Definition, Sequence[np.ndarray]], Results],
) -> Results:
    """`run` computes one graph. A program that is no cascade has only its main one."""
    if not definition.notes.is_cascade:
        return run(definition, arrays)
    answers = run(definition.entries[FIRST_STAGE], arrays)
    outputs = [answer for answer in answers if not isinstance(answer, LayerError)]
    if len(outputs) < len(answers):
        return answers
    mask = dict(zip(definition.input_names, arrays, strict=True)).get(MASK)
    is_real = mask != 0 if mask is not None and mask.shape == outputs[0].shape[:-1] else None
    # A confidence of NaN defers too.
    is_sure = measure_confidence(outputs[0], is_real) >= definition.notes.defers_below
    if not len(rows := np.flatnonzero(~is_sure)):
        return answers
    for number, result in enumerate(run(definition, [array[rows] for array in arrays])):
        if isinstance(result, LayerError):
            answers[number] = result
        else:
            answers[number] = merged = outputs[number].copy()
            merged[rows] = result
    return answers


def warn_of_skipped_stage(definition: Definition, runner: str) -> None:
    """For whatever runs only a program's main graph, which is a cascade's second stage."""
    if definition.notes.is_cascade:
        warnings.warn(
            f"this program is a cascade, and {runner} runs only its larger model, for every item; "
            "blockwright optimize --no-cascade makes a file of one model",
            stacklevel=3,
        )
