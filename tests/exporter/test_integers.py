import numpy as np
import pytest
import torch
from programs import operators
from torch import nn

import blockwright as bw


def sparse(block, density):
    return bw.nn.Linear(70, 50, bw.patterns.random((50, 70), block, density, seed=0))


@pytest.fixture
def export(tmp_path):
    def run(model, x, **options):
        report = bw.export(model, (x,), tmp_path / "m.bwx", activations="int8", **options)
        return bw.runtime.load(tmp_path / "m.bwx"), report

    torch.manual_seed(0)
    return run


@pytest.mark.parametrize(
    ("block", "density", "is_integer"),
    [
        (None, 1, True),
        ((16, 4), 0.3, True),
        (64, 0.5, True),
        ((8, 2), 0.7, True),
        ((16, 1), 0.1, False),
    ],
)
def test_layers_multiply_in_integers_where_their_blocks_suit(export, block, density, is_integer):
    layer, x = sparse(block, density) if block else nn.Linear(70, 50), torch.randn(3, 11, 70)
    program, report = export(nn.Sequential(layer, nn.ReLU()), x)
    assert operators(program) == ["integer_linear" if is_integer else "linear"]
    assert report.float_layers == (() if is_integer else ("0",))
    wanted, found = layer(x).relu().detach().numpy(), program(x)["output_0"]
    np.testing.assert_allclose(found, program.interpret(x)["output_0"], atol=2e-6)
    for result in (found, bw.to_module(program)(x)["output_0"].numpy()):
        assert abs(result - wanted).max() < 0.015 * wanted.max()
    if is_integer:  # exact sums do not depend on the tile
        np.testing.assert_array_equal(program(x[1:2, :1])["output_0"], found[1:2, :1])


def test_a_row_that_is_not_finite_spoils_only_itself(export):
    program, _ = export(sparse((16, 4), 0.5), x := torch.randn(6, 70))
    wanted = program(x)["output_0"]
    x[0, 69], x[1, 0], x[2], x[3] = torch.nan, -torch.inf, x[2] * 1e-42, x[3].sign() * 1e38
    for found in (program(x)["output_0"], program.interpret(x)["output_0"]):
        assert np.isnan(found[:2]).all()
        assert np.isfinite(found[2]).all()
        assert not np.isnan(found[3]).any()
        np.testing.assert_allclose(found[4:], wanted[4:], atol=2e-6)


def test_what_integers_cannot_do_is_refused(export):
    with pytest.raises(ValueError, match="need int8 storage"):
        export(nn.Linear(4, 4), torch.ones(2, 4), storage="float16")
    program, report = export(nn.Linear(70_000, 2), torch.ones(2, 70_000))
    assert (operators(program), len(report.float_layers)) == (["linear"], 1)

    text, tensors = export(sparse((16, 4), 0.5), torch.ones(2, 70))[0].disassemble()
    with pytest.raises(bw.FormatError, match="multiple of 4"):
        bw.runtime.assemble(
            text.replace("[16, 4]", "[16, 5]").replace("[50, 70]", "[50, 90]"), tensors
        )
    lowest = {
        name: np.full_like(tensor, -128) if tensor.dtype == np.int8 else tensor
        for name, tensor in tensors.items()
    }
    with pytest.raises(ValueError, match="-128"):
        bw.runtime.assemble(text, lowest)(np.ones((2, 70), "f"))
