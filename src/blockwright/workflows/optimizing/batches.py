"""An endless stream of batches with no padding, from the user's items and new ones made of them."""

import random
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch

from blockwright.formats.preprocessing import PIXEL_VALUES
from blockwright.tasks.excerpts import QUERY_WORDS, Item, count_words, take_sentences
from blockwright.tasks.vectors import DOCUMENT_PROMPTS, QUERY_PROMPTS, find_prompt
from blockwright.workflows.examples import tokenize_rows
from blockwright.workflows.image_model import ImageModel
from blockwright.workflows.optimizing.resemblance import weigh_by_resemblance
from blockwright.workflows.text_model import Batch, TextModel

BATCH_TOKENS = 1024
_WORDS_AT_ONCE = 60_000


def make_even_batches(model: TextModel | ImageModel, items: Sequence[Any]) -> list[Batch]:
    """Texts of nearly one length share a batch, and lose tokens before their last to match."""
    if isinstance(model, ImageModel):
        size = max(BATCH_TOKENS // model.max_tokens, 1)
        return [model.make_batch(items[at : at + size]) for at in range(0, len(items), size)]
    rows = tokenize_rows(items, model)
    rows = sorted((row for row in rows if row["input_ids"]), key=lambda row: len(row["input_ids"]))
    batches, first = [], 0
    while first < len(rows):
        length = len(rows[first]["input_ids"])
        group = rows[first : (first := first + max(BATCH_TOKENS // length, 1))]
        cut = [{name: ids[: length - 1] + ids[-1:] for name, ids in row.items()} for row in group]
        batches.append(model.add_pooling_mask(model.make_batch(cut)))
    return batches


def _with_prompts(model: TextModel, items: Sequence[Item]) -> Iterator[Batch]:
    """An embedder's short texts count as queries, and its others as documents."""

    def prompt_of(item: Item) -> str:
        names = QUERY_PROMPTS if count_words(item[0]) <= QUERY_WORDS[1] else DOCUMENT_PROMPTS
        prompt = find_prompt(notes, names) if model.task.pools_tokens else None
        return model.prompt if prompt is None else prompt

    notes = model.notes
    for prompt, group in groupby(sorted(items, key=prompt_of), prompt_of):
        prompted = model.with_prompt(prompt) if notes.prompts else model
        yield from make_even_batches(prompted, list(group))


def _take_words(items: Iterator[Item], words: float) -> list[Item]:
    taken = []
    while words > 0 and (item := next(items, None)):
        taken.append(item)
        words -= sum(map(count_words, item)) + 1
    return taken


def _stream_texts(
    model: TextModel, items: Sequence[Item], extra: Sequence[Item], rng: random.Random
) -> Iterator[Batch]:
    """Equal parts of the items, until each has come once; of extra ones; and of variations."""

    def draw_extra() -> Iterator[Item]:
        texts = ([item[-1] for item in side] for side in (extra, items))
        totals = weigh_by_resemblance(*texts).cumsum().tolist() if extra else []
        while extra:
            (*firsts, last), typical = (
                rng.choices(extra, cum_weights=totals)[0],
                rng.choice(items)[-1],
            )
            yield *firsts, take_sentences(last, count_words(typical), rng)

    def draw_variations() -> Iterator[Item]:
        while True:
            yield from model.task.vary_texts(items, 1024, rng)

    sources = iter(rng.sample(items, len(items))), draw_extra(), draw_variations()
    sizes = [sum(len(item[-1]) for item in side) for side in (items, extra)]
    # A few items give few new variations, so beside many extra ones they get a smaller part.
    own = min(2 * (sizes[0] / sum(sizes)) ** 0.5, 1)
    while True:
        shares = zip(sources, (own, 1, own), strict=True)
        chunk = [x for side, share in shares for x in _take_words(side, share * _WORDS_AT_ONCE)]
        batches = list(_with_prompts(model, chunk))
        yield from rng.sample(batches, len(batches))


def _stream_pictures(
    model: ImageModel, items: Sequence[Any], rng: random.Random
) -> Iterator[Batch]:
    """Mirrored half the time, and half the time with a patch of another picture pasted in."""
    while True:
        (batch,) = make_even_batches(
            model, rng.choices(items, k=BATCH_TOKENS // model.max_tokens or 1)
        )
        pixels = batch[PIXEL_VALUES].flip(-1) if rng.random() < 0.5 else batch[PIXEL_VALUES]
        if rng.random() < 0.5:
            rows, columns = (slice(*sorted(rng.choices(range(n), k=2))) for n in pixels.shape[2:])
            pixels[..., rows, columns] = torch.roll(pixels, 1, 0)[..., rows, columns]
        yield {PIXEL_VALUES: pixels}


def stream_batches(
    model: TextModel | ImageModel, items: Sequence[Any], extra: Sequence[Any], seed: int
) -> Iterator[Batch]:
    if isinstance(model, ImageModel):
        return _stream_pictures(model, [*items, *extra], random.Random(seed))
    return _stream_texts(model, items, extra, random.Random(seed))
