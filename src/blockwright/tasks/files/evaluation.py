"""A program's quality on a file of texts, by its task's measure."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from blockwright.formats.texts import Columns, Texts, read_texts
from blockwright.runtime import Program
from blockwright.tasks import TASKS
from blockwright.tasks.files.inputs import TENSOR_FORMATS, format_of
from blockwright.tasks.measures import Measure


class Evaluation(NamedTuple):
    measure: Measure
    value: float
    records: int


def read_evaluation_texts(program: Program, data: Path, columns: Columns) -> Texts | None:
    """With the labels that the program's task needs. None for a file of tensors."""
    if format_of(data) in (*TENSOR_FORMATS, "tfrecord") or program._definition.tokenizer is None:
        return None
    task = TASKS[program._definition.notes.task]
    return read_texts(data, columns, wants_labels=task.has_label_columns)


def evaluate_program(program: Program, texts: Texts) -> Evaluation | None:
    """Each text is read on its own. None unless the task has a measure, and any labels it needs."""
    definition = program._definition
    task = TASKS[definition.notes.task]
    if task.quality is None or (task.has_label_columns and texts.labels is None):
        return None
    labels = task.read_labels(texts, program.labels) if task.has_label_columns else None
    rows = []
    for parts, outputs in zip(texts.texts, program.map(texts.texts), strict=True):
        output = np.atleast_2d(outputs[definition.output_names[0]])
        rows.append(task.quality_rows(output, program._tokenizer.token_ids(*parts)))
    value = task.quality.compute(np.concatenate(rows), labels)
    if not np.isfinite(value):
        raise ValueError(
            f"the {task.quality.name} on {texts.path} cannot be measured, because the program's "
            "outputs are not finite"
        )
    return Evaluation(task.quality, value, len(rows))
