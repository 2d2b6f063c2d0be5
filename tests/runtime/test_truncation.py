"""Long texts get the tokens that `tokenizers` gives them, though only one end is tokenised."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import tiny_model
from trained_tokenizers import KINDS, SENTENCES, train

import blockwright as bw
from blockwright.program.notes import Notes
from blockwright.runtime import truncation
from blockwright.runtime.text import Tokenizer
from blockwright.workflows.export import ExportSettings, run_export

__all__ = ["tiny_model"]

WORDS = [*" ".join(SENTENCES).split(), "x" * 150, " " * 300, "東京", "\n", "[SEP]"]
NAMES = "input_ids", "attention_mask", "token_type_ids"


def make_both(kind, limit, side):
    theirs = train(kind)
    theirs.enable_truncation(limit, direction=side)
    return Tokenizer(theirs.to_str().encode(), NAMES, Notes()), theirs


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    side=st.sampled_from(["left", "right"]),
    limit=st.integers(20, 60),
    words=st.lists(st.integers(1, 40) | st.just(600), min_size=1, max_size=2),
    seed=st.integers(),
)
def test_tokens_are_those_of_the_library(kind, side, limit, words, seed):
    if words == [600, 600]:  # which of two very long texts is longer is judged from their ends
        words[seed % 2] = 1500
    ours, theirs = make_both(kind, limit, side)
    parts = [
        "a " + " ".join(random.Random(seed + i).choices(WORDS, k=n)) for i, n in enumerate(words)
    ]
    wanted = theirs.encode(*parts)
    arrays = [array.tolist() for array in ours.encode(*parts)]
    assert arrays == [wanted.ids, wanted.attention_mask, wanted.type_ids]
    theirs.no_truncation()
    assert ours.truncated_texts == (len(theirs.encode(*parts)) > limit)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("unit", "most_read"), [("a fine film ", 20_000), ("x", 400_000), (" ", 400_000)]
)
def test_little_of_a_huge_text_is_tokenised(monkeypatch, side, unit, most_read):
    ours, theirs = make_both("wordpiece", 512, side)
    encode, sizes = truncation.encode_whole, []
    monkeypatch.setattr(
        truncation,
        "encode_whole",
        lambda tokenizer, parts: sizes.append(sum(map(len, parts))) or encode(tokenizer, parts),
    )
    ids, *_ = ours.encode(unit * (10_000_000 // len(unit)))
    assert ids.tolist() == theirs.encode(unit * 1000).ids
    assert sum(sizes) < most_read
    assert ours.truncated_texts == 1


def test_batches_are_bounded_by_tokens(tiny_model, monkeypatch):
    folder = tiny_model("BertForSequenceClassification")
    run_export(ExportSettings(str(folder)), folder / "model.bwx", print)
    program, shapes = bw.runtime.load(folder / "model.bwx"), []
    submit = program._requests.start
    monkeypatch.setattr(
        program._requests, "start", lambda a, **k: shapes.append(a[0].shape) or submit(a, **k)
    )
    texts = ["a film"] * 1000 + ["the " * 99] * 1000
    assert len(list(program.map(texts, batch_size=1000))) == len(texts)
    assert program.truncated_texts == 1000
    assert shapes[0] == (program._requests.unpadded_runner.tokens_in_cache // 4, 4)
    shapes.clear()
    monkeypatch.setattr(
        program._requests, "unpadded_runner", None
    )  # as if its layers needed the padding
    assert len(list(program.map(texts, batch_size=1000))) == len(texts)
    assert shapes[0] == (1000, 4)
    assert 8000 < max(map(np.prod, shapes)) <= 8192
