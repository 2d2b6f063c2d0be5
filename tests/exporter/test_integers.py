import copy
from unittest import mock

import numpy as np
import pytest
import torch
from programs import assembled, operators
from torch import nn

import blockwright as bw
from blockwright.cpu.integer import launch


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
    with pytest.raises(ValueError, match="need int8 or int4 storage"):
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


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 1},
        {"kernel_size": 1, "stride": 2},
        {"kernel_size": (2, 3), "stride": (3, 1), "dilation": (1, 2), "groups": 2},
    ],
    ids=str,
)
def test_a_convolution_multiplies_its_windows_in_integers(options, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 42, 3), nn.Conv2d(42, 50, **options), nn.ReLU())
    x, path = torch.randn(3, 3, 13, 17), tmp_path / "model.bwx"
    for data in (None, x):
        report = bw.export(model, (x[:2],), path, activations="int8", data=data)
        program, wanted = bw.runtime.load(path), copy.deepcopy(model).double()(x.double()).detach()
        assert (report.float_layers, "conv" in operators(program)) == ((), False)
        for run in (program, program.interpret, bw.to_module(program)):
            found = torch.as_tensor(run(x)["output_0"])
            assert (found - wanted).norm() < 0.015 * wanted.norm()
        np.testing.assert_array_equal(program(x[1:2])["output_0"], program(x)["output_0"][1:2])


def test_windows_are_copied_out_for_any_other_use():
    lines = ["%w = unfold(%x, window=[2, 3], stride=[2, 1], dilation=[3, 1])", "%y = neg(%w)"]
    program, x = (
        assembled(["%x: float32[2, 9, 6, 5]"], lines, ["%w", "%y"]),
        torch.randn(2, 9, 6, 5),
    )
    by_channel = nn.functional.unfold(x.movedim(3, 1), (2, 3), (3, 1), 0, (2, 1))
    wanted = by_channel.view(2, 5, 6, 3, 4).permute(0, 3, 4, 2, 1).flatten(3)
    np.testing.assert_array_equal([*program(x).values()], [wanted, -wanted])


@pytest.mark.parametrize(
    ("channels", "window", "stride"), [(3, 7, 2), (40, 3, 1), (40, 3, 2), (5, (1, 4), (1, 3))]
)
def test_overlapping_windows_share_their_image_in_bytes(export, channels, window, stride):
    layer, x = nn.Conv2d(channels, 35, window, stride), torch.randn(5, channels, 19, 23)
    x[:, 0] *= 30
    layer.weight.data[:, 0] /= 30
    program, report = export(layer, x, data=x)
    assert "integer_conv" in operators(program)
    assert len(report.smoothed_layers) == 1
    x[1] *= 1000
    x[2, 1, -1, -1] = torch.nan
    found, wanted = program(x)["output_0"], layer(x).detach().numpy()
    interpreted = program.interpret(x)["output_0"]
    assert np.isnan(found[2]).all()
    for image in (0, 1, 3, 4):
        size = np.linalg.norm(wanted[image])
        assert np.linalg.norm(found[image] - wanted[image]) < 0.02 * size
        assert np.linalg.norm(found[image] - interpreted[image]) < 1e-4 * size
        np.testing.assert_array_equal(program(x[image : image + 1])["output_0"][0], found[image])


class Block(nn.Module):
    """Its norm comes after the residual, as BERT's does, or before the next layer, as Llama's."""

    def __init__(self, width, hidden, norm_first):
        super().__init__()
        self.first, self.up = nn.Linear(24, width), nn.Linear(width, hidden)
        self.down, self.norm_first = nn.Linear(hidden, width), norm_first
        self.norm = nn.RMSNorm(width) if norm_first else nn.LayerNorm(width)
        nn.init.uniform_(self.norm.weight, 0.5, 20)

    def forward(self, x):
        x = self.first(x)
        normalised = self.norm(x)
        return self.down(self.up(normalised).relu()) + (x if self.norm_first else normalised)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(("width", "hidden", "has_data"), [(70, 131, True), (512, 1100, False)])
def test_a_layer_normalises_and_rounds_for_the_next_without_changing_a_bit(
    export, tmp_path, norm_first, width, hidden, has_data
):
    model, x = Block(width, hidden, norm_first), torch.randn(203, 24)
    export(model, x, data=x if has_data else None)
    x[5, 0] = torch.inf
    program, apart = (bw.runtime.load(tmp_path / "m.bwx", threads=2) for _ in range(2))
    with mock.patch.object(launch, "has_whole_rows", return_value=False):
        assert "fused" in [kernel.operator for kernel in apart.profile(x).kernels]
    assert [kernel.operator for kernel in program.profile(x).kernels] == ["integer_linear"] * 3
    found = program(x)["output_0"]
    np.testing.assert_array_equal(found, apart(x)["output_0"])
    np.testing.assert_array_equal(found[7:9], program(x[7:9])["output_0"])
    assert np.isnan(found[5]).all()
    wanted = model.double()(x[6:].double()).detach().numpy()
    assert np.linalg.norm(found[6:] - wanted) < 0.03 * np.linalg.norm(wanted)
