"""A file's texts as a model's tokens, with their labels, in batches that need little padding."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from blockwright.core.errors import FormatError
from blockwright.formats.texts import Texts
from blockwright.nn.hf.loading import label_names
from blockwright.workflows.text_model import Batch, TextModel

_MOST_TEXTS = 500_000  # more than any run on a CPU gets through
_MOST_CHARACTERS = 50_000_000
_SORTED_TOGETHER = 2048
# A tokenizer takes 200 bytes for each character that it is given at once.
_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 1024, 1 << 19
_SPACE_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")


@dataclass(frozen=True)
class Examples:
    tokenizer: Any
    rows: list[dict[str, list[int]]]
    labels: np.ndarray | None = None
    truncated_texts: int = 0
    """How many of the file's texts were cut at the length limit."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def lengths(self) -> list[int]:
        return [len(row["input_ids"]) for row in self.rows]

    def select(self, indices: Sequence[int]) -> "Examples":
        labels = None if self.labels is None else self.labels[list(indices)]
        return replace(self, rows=[self.rows[index] for index in indices], labels=labels)

    def shuffle(self, seed: int) -> "Examples":
        return self.select(random.Random(seed).sample(range(len(self)), len(self)))

    def sort_by_length(self) -> "Examples":
        return self.select(sorted(range(len(self)), key=self.lengths.__getitem__))

    def take_tokens(self, tokens: int) -> "Examples":
        """The first examples, up to the one that reaches this many tokens."""
        before = torch.tensor([0, *self.lengths[:-1]]).cumsum(0)
        return self.select(range(int((before < tokens).sum())))

    def make_batch(self, indices: Sequence[int]) -> Batch:
        rows = [self.rows[index] for index in indices]
        longest = max(len(row["input_ids"]) for row in rows)
        batch = {}
        for name in rows[0]:
            filler = self.tokenizer.pad_token_id if name == "input_ids" else 0
            batch[name] = torch.tensor(
                [row[name] + [filler] * (longest - len(row[name])) for row in rows]
            )
        return batch

    def batches(self, tokens: int) -> Iterator[Batch]:
        """In order, of about this many tokens."""
        return map(self.make_batch, _group_into_batches(range(len(self)), self.lengths, tokens))

    def plan_epoch(self, tokens: int, seed: int) -> list[list[int]]:
        """Every example once, in batches of similar lengths that come in a random order."""
        rng, lengths, batches = random.Random(seed), self.lengths, []
        order = rng.sample(range(len(self)), len(self))
        for first in range(0, len(order), _SORTED_TOGETHER):
            chunk = sorted(order[first : first + _SORTED_TOGETHER], key=lengths.__getitem__)
            batches += _group_into_batches(chunk, lengths, tokens)
        return rng.sample(batches, len(batches))


def _group_into_batches(
    indices: Sequence[int], lengths: Sequence[int], tokens: int
) -> list[list[int]]:
    """In order. With its padding, a batch of several has at most this many tokens."""
    batches: list[list[int]] = []
    longest = 0
    for index in indices:
        longest = max(longest, lengths[index])
        if not batches or (len(batches[-1]) + 1) * longest > tokens:
            batches.append([])
            longest = lengths[index]
        batches[-1].append(index)
    return batches


def _split_running_text(text: str) -> Iterator[str]:
    """If possible before a space between two words, where tokens end anyway."""
    start = 0
    while start < len(text):
        end = start + _CHARACTERS_AT_ONCE
        if space := _SPACE_BETWEEN_WORDS.search(text, end, end + _CHARACTERS_AT_ONCE):
            end = space.start()
        yield text[start:end]
        start = end


def _cut_windows(texts: Texts, model: TextModel) -> list[dict[str, list[int]]]:
    """A language model reads the texts end to end. A plain file's lines are one text."""
    gap = "\n" if texts.is_plain else model.tokenizer.eos_token or "\n"
    joined = gap.join(" ".join(parts) for parts in texts.texts)[:_MOST_CHARACTERS]
    ids: list[int] = []
    for piece in _split_running_text(joined):
        ids += model.tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
    bos = model.tokenizer("")["input_ids"][:1]
    bos = bos if bos == [model.tokenizer.bos_token_id] else []
    step = model.max_tokens - len(bos)
    windows = (bos + ids[first : first + step] for first in range(0, len(ids), step))
    return [{"input_ids": row, "attention_mask": [1] * len(row)} for row in windows if len(row) > 1]


def _tokenize(texts: Sequence[Sequence[str]], model: TextModel) -> list[dict[str, list[int]]]:
    rows = []
    for first in range(0, len(texts), _TEXTS_AT_ONCE):
        encoded = model.tokenize(
            *map(list, zip(*texts[first : first + _TEXTS_AT_ONCE], strict=True))
        )
        rows += [
            dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)
        ]
    return rows


def make_examples(texts: Texts, model: TextModel) -> Examples:
    task = model.task
    if task.reads_running_text:
        examples = Examples(model.tokenizer, _cut_windows(texts, model))
    else:
        count = len(texts.texts)
        indices = sorted(random.Random(0).sample(range(count), min(count, _MOST_TEXTS)))
        chosen, labels = task.select_texts([texts.texts[index] for index in indices]), None
        if texts.labels is not None:
            labels = task.read_labels(texts, label_names(model.module.config))[indices]
        rows = _tokenize(chosen, model)
        full = [
            parts
            for parts, row in zip(chosen, rows, strict=True)
            if len(row["input_ids"]) == model.max_tokens
        ]
        longer = _tokenize(full, replace(model, max_tokens=model.max_tokens + 1))
        truncated = sum(len(row["input_ids"]) > model.max_tokens for row in longer)
        examples = Examples(model.tokenizer, rows, labels, truncated)
        examples = examples.select([i for i, length in enumerate(examples.lengths) if length])
    if not len(examples):
        raise FormatError(f"{texts.path} is empty: its text makes too few tokens")
    return examples
