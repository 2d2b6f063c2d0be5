"""Exporting in int4, with and without data."""

import numpy as np
import pytest
import torch
from programs import exported
from torch import nn

import blockwright as bw
from blockwright.finishing.precision import Precision
from blockwright.program.summary import summarise_file

INPUTS = 128


def correlated(count, seed):
    mixing = torch.randn(12, INPUTS, generator=torch.Generator().manual_seed(0))
    draw = torch.randn(count, 12 + INPUTS, generator=torch.Generator().manual_seed(seed))
    return draw[:, :12] @ mixing + 0.3 * draw[:, 12:]


def error(program, model, x):
    wanted = model(x).detach().numpy()
    return np.linalg.norm(program(x)["output_0"] - wanted) / np.linalg.norm(wanted)


def storages(folder):
    return [layer["storage"] for layer in summarise_file(folder / "model.bwx")["layers"]]


@pytest.mark.parametrize("block", [None, (16, 4), (32, 32)], ids=str)
def test_data_lets_later_weights_make_up_for_earlier_ones(tmp_path, block):
    torch.manual_seed(0)
    layer, x = nn.Linear(INPUTS, 70), correlated(50, 1)
    if block:
        layer = bw.nn.Linear.from_dense(layer, bw.patterns.random((70, INPUTS), block, 0.6, seed=0))
    plain = error(exported(tmp_path, layer, x, storage="int4"), layer, x)
    program = exported(tmp_path, layer, x, storage="int4", data=iter(correlated(500, 2)))
    assert storages(tmp_path) == ["int4"]
    assert 2 * error(program, layer, x) < plain < 0.08
    found = program(x)["output_0"]
    np.testing.assert_allclose(found, program.interpret(x)["output_0"], atol=1e-5)
    np.testing.assert_array_equal(program(x[7:8])["output_0"], found[7:8])
    as_module = bw.to_module(program)
    assert error(lambda x: {"output_0": as_module(x)["output_0"].numpy()}, layer, x) < plain / 2
    if block:
        absent = ~layer.layout.unpack(np.ones((layer.layout.nnz, *block), bool))
        weight = (
            as_module(torch.eye(INPUTS))["output_0"] - as_module(torch.zeros(1, INPUTS))["output_0"]
        )
        assert not weight.T[absent].any()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = (
            nn.ModuleList(nn.Linear(32, 32) for _ in range(4)),
            nn.Linear(32, 8),
        )
        self.layers[2].weight.data *= 10

    def forward(self, x):
        parts = zip(self.layers, x.split(32, 1), strict=True)
        return self.head(sum(layer(part) for layer, part in parts))


def test_the_last_layer_and_the_most_sensitive_keep_eight_bits(tmp_path, monkeypatch):
    parse = Precision.parse
    monkeypatch.setattr(Precision, "parse", lambda *names: parse(*names)._replace(wider_share=0.3))
    model, x = Branches(), torch.randn(300, INPUTS)
    program = exported(tmp_path, model, x[:3], storage="int4", data=iter(x))
    assert storages(tmp_path) == ["int4", "int4", "int8", "int4", "int8"]
    assert error(program, model, x) < 0.03


def test_convolutions_and_blocks_that_do_not_suit(tmp_path):
    torch.manual_seed(0)
    thin = bw.nn.Linear(288, 64, bw.patterns.random((64, 288), (16, 1), 0.1, seed=0))
    model = nn.Sequential(nn.Conv2d(5, 8, 3), nn.Flatten(), thin, nn.Linear(64, 9))
    program = exported(tmp_path, model, x := torch.randn(3, 5, 8, 8), storage="int4")
    assert storages(tmp_path) == ["int4", "int8", "int8"]
    assert error(program, model, x) < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "bfloat16"}, "need bfloat16 storage"),
        ({"embeddings": "int4"}, "embeddings must be"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        exported(tmp_path, nn.Linear(32, 32), torch.ones(2, 32), storage="int4", **options)
