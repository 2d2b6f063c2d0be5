"""A data file as a task reads it: what the model is given, and how its predictions are scored."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from blockwright.formats.texts import Columns, TextFile, Texts
from blockwright.tasks.measures import Measure
from blockwright.tasks.model import Model

Example = TypeVar("Example")


@dataclass(frozen=True)
class DataOptions:
    columns: Columns = Columns()  # noqa: RUF009 (it is frozen)
    wants_labels: bool = True
    may_differ: bool = False
    """Whether the text's columns may have been named for another file."""
    limit: int | None = None
    """The most examples to score."""
    split: str | None = None
    """Which of a search set's judgements."""
    candidates: int = 100
    """How many documents a reranker gets for each query."""
    window: int = 512
    """The most tokens that a language model reads at once."""

    def choose(self, examples: Sequence[Example]) -> list[Example]:
        """A seeded sample in the file's order, which may well be by label or by topic."""
        if self.limit is None or self.limit >= len(examples):
            return list(examples)
        return [
            examples[i] for i in sorted(random.Random(0).sample(range(len(examples)), self.limit))
        ]

    def open_table(self, path: Path) -> TextFile:
        return TextFile(path, self.columns, may_differ=self.may_differ)

    def choose_texts(self, texts: Texts) -> Texts:
        labels = texts.labels and self.choose(texts.labels)
        chosen = self.choose(texts.texts), self.choose(texts.lines)
        return replace(texts, texts=chosen[0], lines=chosen[1], labels=labels)


@dataclass(frozen=True)
class Dataset:
    items: Sequence[Any]
    """Its texts, pairs or pictures, as `Model.map` takes them. They also calibrate and train."""
    predict: Callable[[Model], Any]
    """What the measures take."""
    quality: tuple[Measure, ...]
    """Of the predictions against `labels`. Without those, there are none. The first counts most."""
    agreement: tuple[Measure, ...]
    """Of one model's predictions against another's."""
    labels: Any = None
    summary: str = ""
    """One line for the user, on how the file was read."""
    noun: str = "records"
    """What its examples are."""
    table: Texts | None = None
    """What it was read from, if that was a file of texts."""

    def with_table(self, texts: Texts) -> "Dataset":
        return replace(self, summary=texts.summary, table=texts)
