"""A data set's items as a model's inputs, for calibration and training."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from blockwright.core.errors import FormatError
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.tasks.language_model import cut_windows
from blockwright.workflows.batches import group_into_batches
from blockwright.workflows.image_model import ImageModel
from blockwright.workflows.module_model import ModuleModel
from blockwright.workflows.text_model import Batch, TextModel

_MOST_TEXTS = 500_000  # more than any run on a CPU gets through
_SORTED_TOGETHER = 2048
_TEXTS_AT_ONCE = 1024  # a tokenizer takes 200 bytes for each character that it is given at once


@dataclass(frozen=True)
class Examples:
    collate: Callable[[Sequence[Any]], Batch]
    rows: list[Any]
    """What `collate` takes: a text's tokens, or a picture."""
    lengths: list[int]
    items: list[Any]
    """Each row as its task's `make_dataset` takes it."""
    truncated_texts: int = 0
    """How many of the file's texts were cut at the length limit."""

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, indices: Sequence[int]) -> "Examples":
        rows, lengths, items = (
            [column[index] for index in indices] for column in (self.rows, self.lengths, self.items)
        )
        return replace(self, rows=rows, lengths=lengths, items=items)

    def shuffle(self, seed: int) -> "Examples":
        return self.select(random.Random(seed).sample(range(len(self)), len(self)))

    def sort_by_length(self) -> "Examples":
        return self.select(sorted(range(len(self)), key=self.lengths.__getitem__))

    def take_tokens(self, tokens: int) -> "Examples":
        """The first examples, up to the one that reaches this many tokens."""
        before = torch.tensor([0, *self.lengths[:-1]]).cumsum(0)
        return self.select(range(int((before < tokens).sum())))

    def make_batch(self, indices: Sequence[int]) -> Batch:
        return self.collate([self.rows[index] for index in indices])

    def batches(self, tokens: int) -> Iterator[Batch]:
        """In order, of about this many tokens."""
        return map(self.make_batch, group_into_batches(range(len(self)), self.lengths, tokens))

    def plan_epoch(self, tokens: int, seed: int) -> list[list[int]]:
        """Every example once, in batches of similar lengths that come in a random order."""
        rng, lengths, batches = random.Random(seed), self.lengths, []
        order = rng.sample(range(len(self)), len(self))
        for first in range(0, len(order), _SORTED_TOGETHER):
            chunk = sorted(order[first : first + _SORTED_TOGETHER], key=lengths.__getitem__)
            batches += group_into_batches(chunk, lengths, tokens)
        return rng.sample(batches, len(batches))


def tokenize_rows(texts: Sequence[Sequence[str]], model: TextModel) -> list[dict[str, list[int]]]:
    rows = []
    for first in range(0, len(texts), _TEXTS_AT_ONCE):
        encoded = model.tokenize(
            *map(list, zip(*texts[first : first + _TEXTS_AT_ONCE], strict=True))
        )
        rows += [
            dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)
        ]
    return rows


def examples_of_items(items: Sequence[Any], model: TextModel | ImageModel) -> Examples:
    """Texts that make no tokens are left out."""
    chosen = DataOptions(limit=_MOST_TEXTS).choose(items)
    if isinstance(model, ImageModel):
        return Examples(model.make_batch, chosen, [model.max_tokens] * len(chosen), chosen)
    rows = tokenize_rows(chosen, model)
    lengths = [len(row["input_ids"]) for row in rows]
    full = [
        item for item, length in zip(chosen, lengths, strict=True) if length == model.max_tokens
    ]
    longer = tokenize_rows(full, replace(model, max_tokens=model.max_tokens + 1))
    truncated = sum(len(row["input_ids"]) > model.max_tokens for row in longer)
    examples = Examples(model.make_batch, rows, lengths, chosen, truncated)
    return examples.select([index for index, length in enumerate(lengths) if length])


def make_examples(dataset: Dataset, model: TextModel | ImageModel) -> Examples:
    if model.task.reads_running_text and dataset.table:
        windows = list(
            cut_windows(dataset.table, ModuleModel(model, model.module), model.max_tokens)
        )
        rows = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in windows]
        examples = Examples(model.make_batch, rows, list(map(len, windows)), windows)
    else:
        examples = examples_of_items(dataset.items, model)
    if not len(examples):
        name = dataset.table.path if dataset.table else "the data"
        raise FormatError(f"{name} is empty: its text makes too few tokens")
    return examples
