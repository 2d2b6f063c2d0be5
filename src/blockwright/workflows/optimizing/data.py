"""The user's data, as a training set, a validation set and a test set."""

import random
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockwright.finishing.calibration import MAX_ITEMS
from blockwright.formats.beir import read_documents
from blockwright.tasks import Task, search_proxy
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.workflows.export import ExportSource
from blockwright.workflows.optimizing.settings import OptimizeSettings
from blockwright.workflows.text_model import TextModel

_MOST_ITEMS, _MOST_HELD_OUT = 500_000, 6000
_LEAST_LABELS = 200  # fewer say less than the original model's own probabilities do
# To choose by labels, the budget must be worth so many of them. With fewer, their standard error is
# most of it, and of many candidates the luckiest passes.
_LEAST_LABELS_IN_BUDGET = 20
_BUILT_IN = "calibration.txt", "comparison.txt"


class Parts(NamedTuple):
    training: list[Any]
    extra: list[Any]
    """From the files after the first."""
    validation: Dataset
    test: Dataset


def _is_cross_encoder(model: TextModel) -> bool:
    saved = "sentence_transformers", "sbert_ce_default_activation_function"
    is_saved = model.sentence_setup.files or any(hasattr(model.module.config, key) for key in saved)
    return bool(is_saved)


def _read_file(
    source: ExportSource, path: Path, options: DataOptions, reported: Container[Any] = ()
) -> Dataset:
    """Of a search set, only the documents. A reranker's documents are given made-up queries.

    Running text loses the `reported` texts here, since afterwards it is in windows.
    """
    task, model = source.task, source.model
    scores_texts = isinstance(model, TextModel) and task.has_score and not task.has_label_names
    if path.is_dir() and (task.pools_tokens or scores_texts):
        texts = options.choose(list(read_documents(path, options.columns.encoding).values()))
        dataset = task.make_dataset([(text,) for text in texts if text])
        dataset = replace(dataset, summary=f"Read {path}: {len(texts):,} documents")
    else:
        wants_labels = options.wants_labels and not task.pools_tokens
        dataset = source.read_dataset(path, replace(options, wants_labels=wants_labels))
    if task.reads_running_text and (table := dataset.table):
        kept = [number for number, text in enumerate(table.texts) if text not in reported]
        rows = {name: [getattr(table, name)[n] for n in kept] for name in ("texts", "lines")}
        dataset = replace(dataset, table=replace(table, **rows))  # type: ignore[arg-type]
    items = source.items_of(dataset)
    if not len(items):
        beside = ", apart from what is in --eval" * bool(reported)
        raise ValueError(f"{path} is empty: its text makes too few tokens{beside}")
    if scores_texts and len(items[0]) == 1 and (path.is_dir() or _is_cross_encoder(model)):  # type: ignore[arg-type]
        return replace(dataset, items=search_proxy.pair_with_queries(items), labels=None)
    return replace(dataset, items=items)


@dataclass(frozen=True)
class UserData:
    """The first file's items come in a seeded random order, with one for each group."""

    task: Task
    items: list[Any]
    labels: Any
    siblings: list[Any]
    """The groups' other items, such as a query's further documents."""
    extra: list[Any]
    evaluation: Dataset | None
    is_built_in: bool = False

    def select(self, first: int, end: int, max_drop: float = 1.0) -> Dataset:
        """With their labels if enough can show that drop, and otherwise as the task's proxy."""
        count = end - first
        is_proxy_surer = (
            self.task.has_expected_quality and count * max_drop < _LEAST_LABELS_IN_BUDGET
        )
        if self.labels is not None and count >= _LEAST_LABELS and not is_proxy_surer:
            return self.task.make_dataset(self.items[first:end], self.labels[first:end])
        others = self.items[end:] + self.items[:first] + self.siblings
        return self.task.make_proxy(self.items[first:end], others)

    @property
    def most_held_out(self) -> int:
        """In each part that does not train. Further files free most of the first."""
        count, parts = len(self.items), 1 if self.evaluation else 2
        if self.extra or self.is_built_in:
            return min(max(9 * count // (10 * parts), 1), _MOST_HELD_OUT)
        return min(max(15 * count // 100, min(count // 3, 300)), _MOST_HELD_OUT)

    def split(self, held_out: int, max_drop: float) -> Parts:
        end = held_out if self.evaluation else 2 * held_out
        test = self.evaluation or self.select(held_out, end)
        seen = set(map(self.task.group_of, self.items[:end]))
        siblings, extra = (
            [item for item in side if self.task.group_of(item) not in seen]
            for side in (self.siblings, self.extra)
        )
        return Parts(self.items[end:] + siblings, extra, self.select(0, held_out, max_drop), test)


def read_evaluation(
    source: ExportSource, settings: OptimizeSettings, limit: int | None = None
) -> Dataset | None:
    options = DataOptions(
        settings.columns, True, True, limit, settings.split, candidates=settings.candidates
    )
    return source.read_dataset(settings.eval, options) if settings.eval else None


def _read_built_in(source: ExportSource) -> Dataset | None:
    if not isinstance(source.model, TextModel) or not source.task.demo_agreement:
        return None
    files = (resources.files("blockwright.workflows") / name for name in _BUILT_IN)
    read = [_read_file(source, Path(str(file)), DataOptions(wants_labels=False)) for file in files]
    return replace(read[0], items=[item for dataset in read for item in dataset.items], summary="")


def read_data(
    source: ExportSource, settings: OptimizeSettings, announce: Callable[[str], object]
) -> UserData | None:
    """Without files, it is our own few sentences. It is None for a model that cannot take those."""
    options = DataOptions(settings.columns, limit=_MOST_ITEMS, may_differ=len(settings.data) > 1)
    evaluation, group_of = read_evaluation(source, settings), source.task.group_of
    # The documents that a search is evaluated on are the user's corpus, which it may learn from.
    is_corpus = settings.eval is not None and settings.eval.is_dir() and source.task.pools_tokens
    reported = {*map(group_of, evaluation.items)} if evaluation and not is_corpus else set()
    files = [
        _read_file(source, path, replace(options, wants_labels=not number), reported)
        for number, path in enumerate(settings.data)
    ]
    for dataset in filter(None, [*files, evaluation]):
        announce(dataset.summary)
    if (first := files[0] if files else _read_built_in(source)) is None:
        return None
    places = {group_of(item): place for place, item in enumerate(first.items)}
    order = [place for group, place in places.items() if group not in reported]
    random.Random(0).shuffle(order)
    if len(order) < 3:
        beside = " that are not in --eval" * bool(reported)
        raise ValueError(
            f"--data needs 3 or more different examples or queries{beside}, and has {len(order)}"
        )
    labels = first.labels
    if labels is not None:
        labels = labels[order] if isinstance(labels, np.ndarray) else [labels[i] for i in order]
    extra = [item for file in files[1:] for item in file.items if group_of(item) not in reported]
    if isinstance(first.items[0], tuple) and {len(item) for item in extra} - {len(first.items[0])}:
        raise ValueError("the --data files must all hold single texts, or all hold pairs")
    items = [first.items[place] for place in order]
    siblings = [
        item
        for item in first.items
        if group_of(item) not in reported and item != first.items[places[group_of(item)]]
    ]
    return UserData(source.task, items, labels, siblings, extra, evaluation, not files)


def fit_evaluation(
    source: ExportSource, settings: OptimizeSettings, whole: Dataset, most_items: float
) -> Dataset:
    """A sample of its examples, if it has too many items. An embedder keeps all the documents."""
    items = len(source.items_of(whole))
    is_all = items < MAX_ITEMS or not source.task.reads_running_text
    if items <= most_items and is_all:
        return whole
    examples = items if whole.labels is None else len(whole.labels)
    limit = max(round(examples * min(most_items / items, 1)), 2)
    sample = read_evaluation(source, settings, limit)
    assert sample is not None
    is_smaller = source.task.reads_running_text or len(sample.items) < 0.9 * items
    return sample if is_smaller else whole
