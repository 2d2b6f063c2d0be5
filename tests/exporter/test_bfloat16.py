"""Programs with bfloat16 activations."""

import ml_dtypes
import numpy as np
import pytest
import torch
from programs import operators
from torch import nn

import blockwright as bw
from blockwright.jit import target


def rounded(tensor):
    return tensor.detach().numpy().astype(ml_dtypes.bfloat16).astype(float)


@pytest.mark.parametrize("block", [None, (16, 1), (16, 4), (32, 7), (2, 2)], ids=str)
def test_a_layer_multiplies_rounded_operands_and_sums_in_float32(tmp_path, block):
    torch.manual_seed(0)
    layout = block and bw.patterns.random((50, 71), block, 0.5, seed=0)
    layer, x = bw.nn.Linear(71, 50, layout) if block else nn.Linear(71, 50), torch.randn(37, 71)
    report = bw.export(layer, (x,), tmp_path / "m.bwx", activations="bfloat16")
    program = bw.runtime.load(tmp_path / "m.bwx")
    assert (operators(program), report.float_layers) == (["bfloat16_linear"], ())
    weight = rounded((layer.to_dense() if block else layer).weight)
    found = program(x)["output_0"] - layer.bias.detach().numpy()
    exact_error, rounded_error = (
        abs(found - rows @ weight.T).max() for rows in (x.numpy(), rounded(x))
    )
    assert min(exact_error, rounded_error) < 2e-6
    if target.current().bfloat16_dot and block != (2, 2):
        assert rounded_error < exact_error
    for run in (program.interpret, bw.to_module(program)):
        np.testing.assert_allclose(run(x)["output_0"], layer(x).detach(), atol=0.01)


def test_only_pointwise_convolutions_are_narrowed(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.GELU(), nn.Conv2d(32, 40, 1, stride=2), nn.GELU())
    x = torch.randn(2, 3, 13, 14)
    report = bw.export(model, (x,), tmp_path / "m.bwx", activations="bfloat16")
    assert report.float_layers == ("0",)
    found = bw.runtime.load(tmp_path / "m.bwx")(x)["output_0"]
    np.testing.assert_allclose(found, model(x).detach(), atol=0.01)


def test_it_needs_bfloat16_storage_and_takes_no_data(tmp_path):
    arguments = nn.Linear(4, 4), torch.ones(2, 4), tmp_path / "m.bwx"
    with pytest.raises(ValueError, match="need bfloat16 storage"):
        bw.export(*arguments, activations="bfloat16", storage="int8")
    with pytest.raises(ValueError, match="needs activations int8, got bfloat16"):
        bw.export(*arguments, activations="bfloat16", data=arguments[1])


def test_a_grouped_convolution_is_one_float_layer(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(64, 64, 3, groups=2)), torch.randn(2, 64, 12, 12)
    assert bw.export(model, x, tmp_path / "m.bwx", activations="bfloat16").float_layers == ("0",)
