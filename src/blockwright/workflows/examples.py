"""A file's texts as a model's tokens, with their labels, in batches that need little padding."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from blockwright.core.errors import FormatError
from blockwright.formats import labels as label_readers
from blockwright.formats.texts import Texts
from blockwright.workflows.pretrained import TextModel

Batch = dict[str, Tensor]

_MOST_TEXTS = 500_000  # more than any run on a CPU gets through
_MOST_CHARACTERS = 50_000_000
_SORTED_TOGETHER = 2048


@dataclass(frozen=True)
class Examples:
    tokenizer: Any
    rows: list[dict[str, list[int]]]
    labels: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def lengths(self) -> list[int]:
        return [len(row["input_ids"]) for row in self.rows]

    def pick(self, numbers: Sequence[int]) -> "Examples":
        labels = None if self.labels is None else self.labels[list(numbers)]
        return Examples(self.tokenizer, [self.rows[number] for number in numbers], labels)

    def shuffled(self, seed: int) -> "Examples":
        return self.pick(random.Random(seed).sample(range(len(self)), len(self)))

    def by_length(self) -> "Examples":
        return self.pick(sorted(range(len(self)), key=self.lengths.__getitem__))

    def first_tokens(self, tokens: int) -> "Examples":
        """The first examples, up to the one that reaches this many tokens."""
        before = torch.tensor([0, *self.lengths[:-1]]).cumsum(0)
        return self.pick(range(int((before < tokens).sum())))

    def padded(self, numbers: Sequence[int]) -> Batch:
        rows = [self.rows[number] for number in numbers]
        longest = max(len(row["input_ids"]) for row in rows)
        batch = {}
        for name in rows[0]:
            filler = self.tokenizer.pad_token_id if name == "input_ids" else 0
            batch[name] = torch.tensor(
                [r[name] + [filler] * (longest - len(r[name])) for r in rows]
            )
        return batch

    def batches(self, tokens: int) -> Iterator[Batch]:
        """In order, of about this many tokens."""
        return map(self.padded, _runs(range(len(self)), self.lengths, tokens))

    def epoch(self, tokens: int, seed: int) -> list[list[int]]:
        """Every example once, in batches of similar lengths that come in a random order."""
        rng, lengths, runs = random.Random(seed), self.lengths, []
        order = rng.sample(range(len(self)), len(self))
        for first in range(0, len(order), _SORTED_TOGETHER):
            own = sorted(order[first : first + _SORTED_TOGETHER], key=lengths.__getitem__)
            runs += _runs(own, lengths, tokens)
        return rng.sample(runs, len(runs))


def _runs(numbers: Sequence[int], lengths: Sequence[int], tokens: int) -> list[list[int]]:
    runs: list[list[int]] = []
    longest = 0
    for number in numbers:
        longest = max(longest, lengths[number])
        if not runs or (len(runs[-1]) + 1) * longest > tokens:
            runs.append([])
            longest = lengths[number]
        runs[-1].append(number)
    return runs


def _labels(texts: Texts, model: TextModel) -> Tensor | None:
    if texts.labels is None:
        return None
    config: Any = model.module.config
    names = [str(config.id2label[number]) for number in range(config.num_labels)]
    if model.output == "score":
        if len(names) > 1:
            raise ValueError("labels cannot be compared with a model that gives several scores")
        return torch.tensor(label_readers.scores(texts))
    read = label_readers.classes if model.output == "label" else label_readers.class_sets
    return torch.tensor(read(texts, names))


def _windows(texts: Texts, model: TextModel) -> list[dict[str, list[int]]]:
    """A language model reads the texts end to end. A plain file's lines are one text."""
    gap = "\n" if texts.is_plain else model.tokenizer.eos_token or "\n"
    whole = gap.join(" ".join(parts) for parts in texts.texts)[:_MOST_CHARACTERS]
    ids = model.tokenizer(whole, add_special_tokens=False, verbose=False)["input_ids"]
    begin = model.tokenizer("")["input_ids"][:1]
    begin = begin if begin == [model.tokenizer.bos_token_id] else []
    step = model.max_tokens - len(begin)
    windows = (begin + ids[first : first + step] for first in range(0, len(ids), step))
    return [{"input_ids": own, "attention_mask": [1] * len(own)} for own in windows if len(own) > 1]


def examples_of(texts: Texts, model: TextModel) -> Examples:
    if model.output == "next_token":
        examples = Examples(model.tokenizer, _windows(texts, model))
    else:
        count = len(texts.texts)
        numbers = sorted(random.Random(0).sample(range(count), min(count, _MOST_TEXTS)))
        chosen, labels = [texts.texts[n] for n in numbers], _labels(texts, model)
        if model.output == "embedding":  # a pair is two texts to embed
            chosen = [(text,) for parts in chosen for text in parts if text]
        encoded = model.tokenizer(
            *map(list, zip(*chosen, strict=True)),
            truncation=True,
            max_length=model.max_tokens,
            return_attention_mask=True,
        )
        rows = [dict(zip(encoded, own, strict=True)) for own in zip(*encoded.values(), strict=True)]
        examples = Examples(model.tokenizer, rows, None if labels is None else labels[numbers])
        examples = examples.pick([n for n, length in enumerate(examples.lengths) if length])
    if not len(examples):
        raise FormatError(f"{texts.path} is empty: its text makes too few tokens")
    return examples
