"""`blockwright evaluate`: a program's quality on a data file, alone or beside another's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.formats.texts import count_of
from blockwright.runtime import Program
from blockwright.tasks import OTHER
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.tasks.files.inputs import TENSOR_FORMATS, ItemReader, format_of
from blockwright.tasks.model import Outputs
from blockwright.tasks.programs import ProgramModel
from blockwright.tasks.scores import CONFIDENCE, Score, score_predictions

OnResult = Callable[[int], object]
"""Is told how many items have run."""


class Evaluation(NamedTuple):
    dataset: Dataset
    quality: list[Score]
    other_quality: Sequence[Score] = ()
    agreement: Sequence[Score] = ()

    def as_json(self) -> dict[str, Any]:
        def describe(score: Score) -> dict[str, Any]:
            return {"value": score.value, "interval": score.interval()}

        def name(score: Score) -> dict[str, Any]:
            measure = score.measure
            facts = {"is_share": measure.is_share, "lower_is_better": measure.lower_is_better}
            return {"measure": measure.name, **facts, **describe(score)}

        quality = list(map(name, self.quality))
        for row, ours, theirs in zip(quality, self.quality, self.other_quality, strict=False):
            interval = ours.difference_interval(theirs)
            row["against"] = describe(theirs)
            row["difference"] = {"value": ours.value - theirs.value, "interval": interval}
        return {
            "examples": len([*self.quality, *self.agreement][0].examples),
            "unit": self.dataset.noun,
            "confidence": CONFIDENCE,
            "quality": quality,
            "agreement": list(map(name, self.agreement)),
        }


def read_dataset(program: Program, path: Path, options: DataOptions) -> Dataset:
    """A file of tensors has no labels, so all that it can show is agreement."""
    model, file_format = ProgramModel(program), format_of(path)
    has_tensors = file_format in TENSOR_FORMATS or (
        file_format == "tfrecord" and not model.notes.preprocessing
    )
    if model.takes_raw_input and not has_tensors:
        return model.task.read_dataset(path, model.notes, options)
    items = list(islice(ItemReader(program, path, options.columns).items, options.limit))
    if not items:
        raise FormatError(f"{path} is empty: it holds no records")
    summary = f"Read {path}: {count_of(len(items), 'record')}"
    return replace(OTHER.make_dataset(items), summary=summary)


class NotFiniteError(ValueError):
    """Of NaN logits, the first would count as the answer."""


def predict_finite(
    program: Program, dataset: Dataset, on_result: OnResult = lambda count: None
) -> Any:
    count = 0

    def run_and_check(items: Iterable[Any], batch_size: int) -> Iterator[Outputs]:
        nonlocal count
        for outputs in program.map(items, batch_size=batch_size):
            if any(np.isnan(array).any() or np.isposinf(array).any() for array in outputs.values()):
                raise NotFiniteError(
                    "the quality cannot be measured, because the program's outputs are not finite"
                )
            on_result(count := count + 1)
            yield outputs

    return dataset.predict(ProgramModel(program, mapper=run_and_check))


def _check_comparable(program: Program, other: Program) -> None:
    ours, theirs = (side._definition.notes for side in (program, other))
    if ours.task != theirs.task:
        raise ValueError(f"the two files have different tasks: {ours.task} and {theirs.task}")
    if ours.labels != theirs.labels:
        raise ValueError("the two files have different labels; evaluate each on its own")
    if ProgramModel(program).takes_raw_input != ProgramModel(other).takes_raw_input:
        raise ValueError("only one of the two files prepares its own input; export the other again")


def evaluate(
    program: Program,
    dataset: Dataset,
    other: Program | None = None,
    on_result: OnResult = lambda count: None,
) -> Evaluation:
    if other is not None:
        _check_comparable(program, other)
    ours = predict_finite(program, dataset, on_result)
    evaluation = Evaluation(dataset, score_predictions(dataset.quality, ours, dataset.labels))
    if other is not None:
        theirs = predict_finite(other, dataset, on_result)
        try:
            agreement = score_predictions(dataset.agreement, ours, theirs)
        except ValueError as error:
            raise ValueError(f"the two files cannot be compared: {error}") from None
        other_quality = score_predictions(dataset.quality, theirs, dataset.labels)
        evaluation = evaluation._replace(other_quality=other_quality, agreement=agreement)
    if not (scores := [*evaluation.quality, *evaluation.other_quality, *evaluation.agreement]):
        raise ValueError("no measure applies to these files on so little data")
    if names := [score.measure.name for score in scores if not np.isfinite(score.value)]:
        raise ValueError(f"the {names[0]} cannot be measured, because it is not finite")
    return evaluation
