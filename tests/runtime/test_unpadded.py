"""Batches whose padding is never computed, against the models in float64."""

import numpy as np
import pytest
import torch
from programs import assert_agrees, exported
from text_models import alone, assert_rows_repeat, tokens
from torch import nn

import blockwright as bw
from blockwright.runtime import LayerError, engine

LENGTHS = 70, 3, 40, 1, 17, 64, 65


class Pooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layer = nn.Embedding(150, 40), nn.Linear(40, 72)

    def forward(self, input_ids, attention_mask):
        hidden, mask = self.layer(self.words(input_ids)), attention_mask[..., None]
        mean = (hidden * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        last = attention_mask.sum(1) - 1
        return {
            "first": hidden[:, 0],
            "last": hidden[torch.arange(hidden.shape[0]), last],
            "most": hidden.masked_fill(mask == 0, -torch.inf).amax(1),
            "centred": hidden - mean,
        }


@pytest.fixture(scope="module")
def pooler(tmp_path_factory):
    torch.manual_seed(0)
    model = Pooler()
    return model, exported(tmp_path_factory.mktemp("pooler"), model, kwargs=zero_padded(7))


def zero_padded(*lengths):
    inputs = tokens(*lengths)
    return inputs | {"input_ids": inputs["input_ids"] * inputs["attention_mask"]}


@pytest.fixture
def planned(monkeypatch):
    """The sizes of each unpadded plan that is asked for."""
    asked, find = [], engine.Engine.unpadded_plan
    monkeypatch.setattr(
        engine.Engine,
        "unpadded_plan",
        lambda self, graph, sizes: asked.append(sizes) or find(self, graph, sizes),
    )
    return asked


def test_each_kind_of_pooling_and_the_padded_places_of_an_output(pooler, planned):
    model, program = pooler
    assert_agrees(program, model, **zero_padded(*LENGTHS))
    assert planned
    assert_rows_repeat(program, zero_padded(*LENGTHS))


@pytest.mark.parametrize("block", [(16, 1), (32, 32), (4, 4)])
def test_a_sparse_layers_sums_do_not_depend_on_the_number_of_rows(block, tmp_path):
    model = Pooler()
    model.words = nn.Embedding(150, 2100)
    model.layer = bw.nn.Linear(2100, 72, bw.patterns.random((72, 2100), block, 0.5, seed=0))
    assert_rows_repeat(exported(tmp_path, model, kwargs=zero_padded(7)), zero_padded(*LENGTHS, 2))


def test_map_computes_few_more_tokens_than_are_real(pooler, planned):
    lengths = np.random.default_rng(0).integers(1, 90, 300).tolist()
    list(pooler[1].map(alone(zero_padded(*lengths))))
    assert sum(lengths) <= sum(sizes["all tokens"] for sizes in planned) < 1.04 * sum(lengths)


@pytest.mark.parametrize("mask", [[0, 1, 1, 1], [1, 0, 1, 0], [1, 1, 0, 0], [1, 2, 1, 1]], ids=str)
def test_padding_that_export_did_not_try_runs_as_it_is_given(pooler, planned, mask):
    model, program = pooler
    ids, mask = torch.tensor([[5, 6, 7, 8]] * 2), torch.tensor([[1, 1, 1, 1], mask])
    if mask.max() > 1:
        ids, mask = (nn.functional.pad(x, (0, 2)) for x in (ids, mask))
    assert_agrees(program, model, input_ids=ids, attention_mask=mask)
    assert not planned


def test_items_that_come_padded_keep_their_padded_places(pooler):
    inputs = zero_padded(9, 4)
    (mapped,) = pooler[1].map([inputs])
    np.testing.assert_array_equal(mapped["centred"], pooler[1](**inputs)["centred"])
    assert mapped["centred"].all()


@pytest.mark.parametrize("picks", [True, False], ids=["index", "range"])
def test_a_model_that_is_told_to_read_padding_gets_it(picks, tmp_path):
    class Reader(Pooler):
        def forward(self, input_ids, attention_mask, at):
            hidden = self.layer(self.words(input_ids))
            if picks:
                return hidden[torch.arange(hidden.shape[0]), at]
            return (hidden * (torch.arange(hidden.shape[1]) <= at[:, None])[..., None]).sum(1)

    program = exported(
        tmp_path, model := Reader(), kwargs=zero_padded(7, 7) | {"at": torch.tensor([0, 0])}
    )
    assert program._definition.notes.padding
    for lengths, at in (((3, 8), [2, 7]), ((3, 8), [5, 2]), ((8, 3), [7, 7])):
        assert_agrees(program, model, **zero_padded(*lengths), at=torch.tensor(at))


def test_filler_tokens_stay_within_a_table_of_positions(tmp_path):
    class Positioned(Pooler):
        def forward(self, input_ids, attention_mask):
            hidden = self.layer(
                self.words(input_ids) + self.places(torch.arange(input_ids.shape[1]))
            )
            scores = hidden[..., :1] + (1 - attention_mask[..., None]) * -1e9
            return (hidden * scores.softmax(1)).sum(1)

    model = Positioned()
    model.places = nn.Embedding(77, 40)
    program = exported(tmp_path, model, kwargs=zero_padded(73, 70))
    assert program.skips_padding
    assert_agrees(program, model, **zero_padded(77, 76, 76))
    assert_rows_repeat(program, zero_padded(77, 76, 76))


def test_a_bad_token_is_still_an_error(pooler):
    inputs = zero_padded(5, 3, 2)
    inputs["input_ids"][1, 2] = 150
    with pytest.raises(LayerError, match="index 150 is out of range"):
        pooler[1](**inputs)


def test_a_layer_that_mixes_neighbouring_tokens_keeps_its_padding(tmp_path, planned):
    class Shifter(Pooler):
        def forward(self, input_ids, attention_mask):
            hidden = self.layer(self.words(input_ids))
            return hidden + nn.functional.pad(hidden, (0, 0, 1, 0))[:, :-1]

    program = exported(tmp_path, model := Shifter(), kwargs=zero_padded(7))
    assert program._definition.notes.padding
    assert_agrees(program, model, **zero_padded(9, 4))
    assert not planned


def test_a_files_claim_about_padding_cannot_make_attention_read_past_its_mask():
    text = """
        size batch from 1 to 9
        size length from 1 to 99
        size other from 1 to 99
        note batches true
        note padding {"attention_mask": 0, "x": 0}
        inputs ["attention_mask", "x", "bias"]
        outputs ["y"]
        main(%m: int64[batch, length], %x: float32[batch, length, 8], %b: float32[batch, other])
          %q = reshape(%x, shape=[batch, 1, length, 8])
          %bias = reshape(%b, shape=[batch, 1, 1, other])
          %y, %s = attention(%q, %q, %q, %bias, _, scale=1.0)
          %z = reshape(%y, shape=[batch, length, 8])
          return %z
    """
    program = bw.runtime.assemble(text)
    assert program.skips_padding
    with pytest.raises(ValueError, match="do not broadcast"):
        program(np.ones((2, 50), int), np.ones((2, 50, 8), "f"), np.ones((2, 3), "f"))
