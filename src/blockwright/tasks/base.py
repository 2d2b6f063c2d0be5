"""What every task defines. The commands read these members, and never ask which task they have."""

import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockwright.formats.picture_sets import read_pictures
from blockwright.formats.texts import Texts
from blockwright.program.notes import Notes
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.tasks.excerpts import Item, vary_texts
from blockwright.tasks.measures import Measure
from blockwright.tasks.model import Model, Outputs
from blockwright.tasks.pipeline import Pipeline

TokenDecoder = Callable[[int], str]


@dataclass(frozen=True)
class RunOptions:
    """The flags of `blockwright run` that only some tasks take."""

    truncate_dim: int | None = None
    top_k: int | None = None
    candidate_label: Sequence[str] | None = None
    hypothesis_template: str | None = None
    multi_label: bool | None = None
    aggregation: str | None = None
    max_new_tokens: int | None = None
    language: str | None = None
    translate: bool | None = None
    timestamps: bool | None = None


class Answer(NamedTuple):
    """What `blockwright run` writes for one item."""

    fields: dict[str, Any]
    outputs: Outputs


class Task:
    """A subclass overrides what differs from these defaults. "The output" is the model's first."""

    name: str
    """As a `.bwx` file stores it, so it never changes."""

    # Recognising it in a Hugging Face model

    text_heads: tuple[str, ...] = ()
    image_heads: tuple[str, ...] = ()
    """These two list how the names of its architectures end, for models of texts and of images."""
    architecture_table: str | None = None
    """A table in transformers' `modeling_auto`, for architectures that have no common ending."""
    auto_class: str | None = None
    image_auto_class: str | None = None
    """These two transformers classes load its models. Without one, `prune` refuses them."""

    def matches_config(self, config: Any) -> bool:
        """Tells apart the tasks that share an architecture."""
        return True

    # Inputs

    truncation_side: str | None = None
    """The side on which a text that is too long loses tokens, whatever its tokenizer says."""
    reads_running_text = False
    """Whether a file's texts are joined, and cut into windows."""
    takes_prompts = False
    generates = False
    """Whether export gives it the entries that write one token after another."""

    def check_takes_prompts(self) -> None:
        if not self.takes_prompts:
            raise ValueError("--prompt is for embedding models, rerankers and text classifiers")

    # Results

    pools_tokens = False
    """Whether the output is made from an encoder's states, as sentence-transformers does."""
    has_label_names = False
    """Whether the output's last axis has an entry for each of the model's labels."""
    has_exclusive_labels = False
    """Whether a softmax of those gives their probabilities."""
    has_batch_axis = True
    """Whether the output is known to have a row for each item."""
    has_score = False
    """Whether its answer has a `score`, which a saved activation then makes of a logit."""
    run_options: tuple[str, ...] = ()
    """Those of `RunOptions` that it takes."""

    def answer(
        self, output: np.ndarray, notes: Notes, decode_token: TokenDecoder | None
    ) -> dict[str, Any]:
        """What one item's output means. It is empty for an output of an unexpected shape."""
        return {}

    def answer_items(
        self, model: Model, items: Iterable[Any], options: RunOptions
    ) -> Iterator[Answer]:
        """One for each item. A task overrides this if its answer needs the item itself."""
        return (Answer(model.answer(outputs), outputs) for outputs in model.map(items))

    def summarize(self, answer: Answer) -> Any:
        """The part that `run --text` prints."""
        return next(iter((answer.fields or answer.outputs).values()))

    def make_pipeline(self, model: Model) -> Pipeline | None:
        return None

    # Data and quality

    has_label_columns = False
    """Whether `quality` needs labels from the file."""
    quality: tuple[Measure, ...] = ()
    agreement: tuple[Measure, ...] = ()
    """These two list every measure that its data sets may have."""
    has_expected_quality = False
    """Whether its proxy is the first of `quality`, as the original model's probabilities expect."""
    demo_agreement: Measure | None = None
    """The demo's one figure, of what the two models `predict`."""
    distillation: str | None = None
    """The `kind` of `distillation_loss` with which a pruned model recovers."""

    def predict(self, output: np.ndarray) -> np.ndarray:
        """What an item's output decides. `output` has one row, or one for each of its tokens."""
        return output

    def read_labels(self, texts: Texts, label_names: Sequence[str]) -> np.ndarray:
        """A row for each text, from its cells in the columns of labels."""
        raise NotImplementedError

    def make_dataset(self, items: Sequence[Any], labels: Any = None) -> Dataset:
        """With an example for each item."""

        def predict(model: Model) -> np.ndarray:
            outputs = map(np.atleast_2d, model.first_outputs(items))
            return np.concatenate(list(map(self.predict, outputs)))

        quality = () if labels is None else self.quality
        return Dataset(items, predict, quality, self.agreement, labels)

    def make_proxy(self, items: Sequence[Any], others: Sequence[Any]) -> Dataset:
        """Stands in for labels. Its first measure, against the original model, falls as `quality`.

        `others` are further items, which may serve as distractors.
        """
        return self.make_dataset(items)

    def suits_cascade(self, notes: Notes) -> bool:
        """Whether the model has a confidence, and each item may come from another model."""
        return self.has_exclusive_labels

    def group_of(self, item: Any) -> Hashable:
        """Items of one group are not independent, so no two parts of a split may share one."""
        return tuple(item) if isinstance(item, list | tuple) else getattr(item, "source", item)

    def vary_texts(self, items: Sequence[Item], count: int, rng: random.Random) -> list[Item]:
        """New items like these, on which a pruned model can learn from the original."""
        return vary_texts(items, count, rng)

    def read_dataset(self, path: Path, notes: Notes, options: DataOptions) -> Dataset:
        """By default it is a file of texts, or the pictures of a model that takes those."""
        wants_labels = options.wants_labels and self.has_label_columns
        if notes.preprocessing is not None:
            found = read_pictures(path, options.columns, notes.labels if wants_labels else ())
            classes = found.classes and self.labels_of_classes(options.choose(found.classes), notes)
            dataset = self.make_dataset(options.choose(found.pictures), classes)
            return replace(dataset, summary=found.summary, noun="pictures")
        texts = options.open_table(path).extract_texts(wants_labels=wants_labels)
        texts = options.choose_texts(texts)
        labels = self.read_labels(texts, notes.labels) if texts.labels else None
        return self.make_dataset(texts.texts, labels).with_table(texts)

    def labels_of_classes(self, classes: Sequence[int], notes: Notes) -> np.ndarray:
        """As `read_labels` gives them, for items that each have one class."""
        return np.array(classes)
