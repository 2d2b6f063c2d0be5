"""Giving a model that generates its entries, once they are seen to agree with its whole graph."""

from dataclasses import replace

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.cpu.attention.pages import PAGE_TOKENS
from blockwright.finishing.trials import Arrays, relative_error
from blockwright.program.definition import Definition
from blockwright.program.notes import MASK
from blockwright.program.stepping import DECODER_IDS, derive_entries
from blockwright.runtime.generating.stepper import Part, Source, Stepper, TokenSequence
from blockwright.runtime.program import Program

_TOLERANCE = 1e-3
_TRIED_TOKENS = 4


def _check_steps(definition: Definition, example: Arrays) -> None:
    """In two steps of the same size, which take one plan."""
    program = Program(replace(definition, entries=derive_entries(definition, "float32")))
    inputs = {name: x[:1] for name, x in zip(definition.input_names, example, strict=True)}
    if MASK in inputs:
        inputs[MASK] = np.ones_like(inputs[MASK])
    stepper, ids = Stepper(program), inputs.get(DECODER_IDS, inputs.get("input_ids"))
    assert ids is not None
    half = min(ids.shape[1] // 2, _TRIED_TOKENS)
    sequence = TokenSequence([], np.zeros(stepper.width, np.int64))
    if stepper.source_limit:
        given = {name: x[0] for name, x in inputs.items() if name not in (DECODER_IDS, MASK)}
        length = stepper.source_length(given)
        sequence.source = Source(
            np.arange(stepper.source_width).clip(max=ceil_div(length, PAGE_TOKENS)), length
        )
        stepper.encode(given, sequence.source)
    found = []
    for sequence.cached in (0, half):
        found += stepper.step([Part(sequence, ids[0, sequence.cached :][:half].tolist(), half)])
    wanted = next(iter(program(**inputs).values()))[0, : 2 * half]
    if (error := relative_error(np.concatenate(found), wanted)) > _TOLERANCE:
        raise ValueError(f"token by token, its logits are off by {error:.2g}")


def note_obstacle(definition: Definition, example: Arrays) -> Definition:
    """Try the float32 program in steps. A language model that fails still gives its logits."""
    if (settings := definition.notes.generation) is None:
        return definition
    try:
        _check_steps(definition, example)
    except ValueError as error:
        if DECODER_IDS in definition.input_names:
            raise ValueError(f"the model cannot generate with a cache: {error}") from None
        notes = replace(definition.notes, generation=replace(settings, obstacle=str(error)))
        return replace(definition, notes=notes)
    return definition


def add_entries(definition: Definition, cache: str) -> Definition:
    if (settings := definition.notes.generation) is None or settings.obstacle:
        return definition
    return replace(definition, entries=derive_entries(definition, cache))
