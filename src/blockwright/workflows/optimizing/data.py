"""The user's data, in the parts that train, that choose among the candidates, and that report."""

import random
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockwright.formats.beir import read_documents
from blockwright.tasks import Task, search_proxy
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.workflows.export import ExportSource
from blockwright.workflows.optimizing.settings import OptimizeSettings
from blockwright.workflows.text_model import TextModel

_MOST_ITEMS, _MOST_HELD_OUT = 500_000, 6000
_LEAST_LABELS = 200  # fewer say less than the original model's own probabilities do
_BUILT_IN = "calibration.txt", "comparison.txt"


class Parts(NamedTuple):
    training: list[Any]
    extra: list[Any]
    """From the files after the first."""
    choosing: Dataset
    reporting: Dataset


def _as_key(item: Any) -> Hashable:
    return tuple(item) if isinstance(item, list | tuple) else getattr(item, "source", item)


def _is_cross_encoder(model: TextModel) -> bool:
    saved = "sentence_transformers", "sbert_ce_default_activation_function"
    is_saved = model.sentence_setup.files or any(hasattr(model.module.config, key) for key in saved)
    return bool(is_saved)


def _read_file(source: ExportSource, path: Path, options: DataOptions) -> Dataset:
    """Of a search set, only the documents. A reranker's documents are given made-up queries."""
    task, model = source.task, source.model
    scores_texts = isinstance(model, TextModel) and task.has_score and not task.has_label_names
    if path.is_dir() and (task.pools_tokens or scores_texts):
        texts = options.choose(list(read_documents(path, options.columns.encoding).values()))
        dataset = task.make_dataset([(text,) for text in texts if text])
        dataset = replace(dataset, summary=f"Read {path}: {len(texts):,} documents")
    else:
        wants_labels = options.wants_labels and not task.pools_tokens
        dataset = source.read_dataset(path, replace(options, wants_labels=wants_labels))
    items = source.items_of(dataset)
    if not len(items):
        raise ValueError(f"{path} is empty: its text makes too few tokens")
    if scores_texts and len(items[0]) == 1 and (path.is_dir() or _is_cross_encoder(model)):  # type: ignore[arg-type]
        return replace(dataset, items=search_proxy.pair_with_queries(items), labels=None)
    return replace(dataset, items=items)


@dataclass(frozen=True)
class UserData:
    """The first file's items come in a seeded random order, and each only once."""

    task: Task
    items: list[Any]
    labels: Any
    extra: list[Any]
    evaluation: Dataset | None
    is_built_in: bool = False

    def select(self, first: int, end: int) -> Dataset:
        """With their labels if there are enough, and otherwise as the task's proxy."""
        if self.labels is not None and end - first >= _LEAST_LABELS:
            return self.task.make_dataset(self.items[first:end], self.labels[first:end])
        return self.task.make_proxy(self.items[first:end], self.items[end:] + self.items[:first])

    @property
    def most_held_out(self) -> int:
        """In each part that does not train. Further files free most of the first."""
        count, parts = len(self.items), 1 if self.evaluation else 2
        if self.extra or self.is_built_in:
            return min(max(9 * count // (10 * parts), 1), _MOST_HELD_OUT)
        return min(max(15 * count // 100, min(count // 3, 300)), _MOST_HELD_OUT)

    def split(self, held_out: int) -> Parts:
        end = held_out if self.evaluation else 2 * held_out
        reporting = self.evaluation or self.select(held_out, end)
        seen = set(map(_as_key, self.items[:end]))
        extra = [item for item in self.extra if _as_key(item) not in seen]
        return Parts(self.items[end:], extra, self.select(0, held_out), reporting)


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
    files = [
        _read_file(source, path, replace(options, wants_labels=not number))
        for number, path in enumerate(settings.data)
    ]
    evaluation = read_evaluation(source, settings)
    for dataset in filter(None, [*files, evaluation]):
        announce(dataset.summary)
    if (first := files[0] if files else _read_built_in(source)) is None:
        return None
    # The documents that a search is evaluated on are the user's corpus, which it may learn from.
    is_corpus = settings.eval is not None and settings.eval.is_dir() and source.task.pools_tokens
    reported = {*map(_as_key, evaluation.items)} if evaluation and not is_corpus else set()
    places = {_as_key(item): place for place, item in enumerate(first.items)}
    order = [place for key, place in places.items() if key not in reported]
    random.Random(0).shuffle(order)
    if len(order) < 3:
        beside = " that are not in --eval" * bool(reported)
        raise ValueError(f"--data needs 3 or more different examples{beside}, and has {len(order)}")
    labels = first.labels
    if labels is not None:
        labels = labels[order] if isinstance(labels, np.ndarray) else [labels[i] for i in order]
    extra = [item for file in files[1:] for item in file.items if _as_key(item) not in reported]
    if isinstance(first.items[0], tuple) and {len(item) for item in extra} - {len(first.items[0])}:
        raise ValueError("the --data files must all hold single texts, or all hold pairs")
    items = [first.items[place] for place in order]
    return UserData(source.task, items, labels, extra, evaluation, not files)


def fit_evaluation(
    source: ExportSource, settings: OptimizeSettings, whole: Dataset, most_items: float
) -> Dataset:
    """A sample of its examples, if it has too many items. An embedder keeps all the documents."""
    items = len(source.items_of(whole))
    if items <= most_items and not source.task.reads_running_text:
        return whole
    examples = items if whole.labels is None else len(whole.labels)
    limit = max(round(examples * min(most_items / items, 1)), 2)
    sample = read_evaluation(source, settings, limit)
    assert sample is not None
    is_smaller = source.task.reads_running_text or len(sample.items) < 0.9 * items
    return sample if is_smaller else whole
