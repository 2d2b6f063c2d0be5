import math

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.utils.checkpoint import checkpoint

import blockwright as bw
from blockwright.quant import Format, Quantizer, quantize

NAMES = [
    name
    for name in dir(ml_dtypes)
    if "float" in name and not name.endswith("fnu") and name[0] != "_"
]
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
E4M3 = Format.named("float8_e4m3fn")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_fp16_rounds_as_in_ml_dtypes(name):
    dtype, format = getattr(ml_dtypes, name), Format.named(name, saturate=False)
    actual = quantize(torch.from_numpy(EVERY_HALF), format).numpy()
    # The formats with no NaN turn one into zero, and we keep it.
    wanted = np.where(np.isnan(EVERY_HALF), np.nan, EVERY_HALF.astype(dtype).astype(np.float32))
    is_number = ~np.isnan(wanted)
    assert np.array_equal(np.isnan(actual), ~is_number)
    assert np.array_equal(actual[is_number].view(np.uint32), wanted[is_number].view(np.uint32))
    limits = ml_dtypes.finfo(dtype)
    assert (format.largest, format.smallest) == (
        float(limits.max),
        float(limits.smallest_subnormal),
    )


def test_wide_formats_round_once():
    x = torch.randn(5000, dtype=torch.float64) * torch.logspace(-50, 37, 5000, dtype=torch.float64)
    assert torch.equal(quantize(x, Format.named(torch.float32)), x.float().double())
    assert torch.equal(quantize(x, Format(11, 52)), x)
    assert quantize(tensor([1 + 2**-4 + 2**-40], dtype=torch.float64), E4M3) == 1.125


@pytest.mark.parametrize("stochastic", [False, True])
def test_saturation_flushing_and_nan(stochastic):
    format = Format(4, 3, specials="none", max_exponent=10, subnormals=False, stochastic=stochastic)
    actual = quantize(tensor([math.inf, -1e9, 2**-4, 2**-5, math.nan]), format)
    torch.testing.assert_close(actual, tensor([1920, -1920, 2**-4, 0, math.nan]), equal_nan=True)
    assert quantize(tensor([65504.0]).half(), Format(8, 3, stochastic=stochastic)) == 61440


@pytest.mark.parametrize(("value", "below", "above"), [(-1.03, -1.125, -1), (2**-11, 0, 2**-9)])
def test_stochastic_rounding_is_unbiased_and_seeded(value, below, above):
    format, x = Format.named("float8_e4m3fn", stochastic=True), torch.full((40_000,), value)
    first, second = (
        quantize(x, format, generator=torch.Generator().manual_seed(0)) for _ in range(2)
    )
    assert torch.equal(first, second)
    assert first.unique().tolist() == [below, above]
    assert first.mean() == pytest.approx(value, abs=(above - below) / 100)


def test_each_pass_has_its_own_format():
    x = tensor([1.1, 300], requires_grad=True)
    y = quantize(x, E4M3, Format.named(torch.float8_e5m2))
    assert (y.tolist(), torch.autograd.grad(y, x, x)[0].tolist()) == ([1.125, 288], [1, 320])
    assert torch.equal(quantize(x, None, E4M3), x)


def test_ranges_follow_each_pass_and_are_saved(tmp_path):
    quantizer, x = (
        Quantizer(E4M3, E4M3, follow="max"),
        tensor([5e4, math.inf, math.nan], requires_grad=True),
    )
    quantizer(x).backward(torch.full((3,), 1e-6))
    assert [counts.max_exponent for counts in quantizer.statistics().values()] == [17, -18]
    bw.save(nn.Sequential(quantizer), tmp_path / "model")
    loaded = bw.load(
        tmp_path / "model", model=nn.Sequential(Quantizer(E4M3, E4M3, follow="max"))
    ).eval()
    assert loaded(tensor([1e-9, 2.0**17])).tolist() == [0, 2**17]
    spread = Quantizer(E4M3, follow="deviation", deviations=6, headroom=0)
    spread(tensor([1.0, -3]))
    assert spread.statistics()["forward"].max_exponent == 3


def test_the_range_moves_ever_less_often():
    quantizer, moves = Quantizer(E4M3, follow="max", headroom=0, every=8), []
    for call in range(1, 81):
        quantizer(tensor([2.0**call]))
        moves += [call] * (quantizer.statistics()["forward"].max_exponent == call)
    assert moves == [*range(1, 8), 8, 10, 12, 14, 16, 20, 24, 28, *range(32, 81, 8)]


def test_statistics():
    quantizer, x = Quantizer(E4M3, rounds=False), tensor([0, 1e-9, -1000, math.nan])
    for _ in range(2):
        torch.testing.assert_close(quantizer(x), x, equal_nan=True)
    actual = quantizer.statistics(reset=True)["forward"]
    assert actual == pytest.approx((8, 0.25, 0.25, 0.25, 1000, 1000 / 3, 1000 * 2**0.5 / 3, 8))
    assert quantizer.statistics()["forward"].values == 0


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"exponent_bits": 1}, "exponent_bits"),
        ({"exponent_bits": 12}, "exponent_bits"),
        ({"fraction_bits": -1}, "fraction_bits"),
        ({"fraction_bits": 0, "specials": "fn"}, "fraction_bits"),
        ({"max_exponent": 2000}, "max_exponent"),
        ({"specials": "posit"}, "specials"),
    ],
)
def test_impossible_formats_are_refused_by_name(arguments, name):
    with pytest.raises(ValueError, match=name):
        Format(**{"exponent_bits": 4, "fraction_bits": 3} | arguments)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_neither_moves_the_range_nor_counts_twice(reentrant):
    quantizer, x = Quantizer(Format(4, 3), follow="max"), tensor([100.0], requires_grad=True)
    for _ in range(8):
        quantizer(torch.ones(1))
    checkpoint(lambda x: quantizer(x).square(), x, use_reentrant=reentrant).backward()
    assert (x.grad.item(), quantizer.statistics()["forward"].values) == (2 * 7.5, 9)
