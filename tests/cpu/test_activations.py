import ctypes

import numpy as np
import numpy_products
import pytest
from references import ACTIVATIONS

import blockwright as bw
from blockwright.cpu.common.activations import rough_gelu
from blockwright.jit import compiler, target
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32

NAMES = [name for name in ACTIVATIONS if name]


def apply(activation, z):
    """The activation alone: the bias of a layer with no blocks."""
    layout = bw.Layout.from_indices([], [], (len(z), 1), (16, 1))
    x, values = np.zeros(1, z.dtype), np.zeros((0, 16, 1), z.dtype)
    return numpy_products.linear(x, values, layout, z, activation=activation)


@pytest.mark.parametrize("activation", NAMES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_accuracy_over_the_whole_range(activation, dtype):
    magnitudes = np.concatenate([np.linspace(0, 12, 20_000), np.geomspace(1e-30, 1e12, 4000)])
    z = np.concatenate([magnitudes, -magnitudes]).astype(dtype)
    expected = ACTIVATIONS[activation](z.astype(np.float64))
    error, info = abs(apply(activation, z) - expected), np.finfo(dtype)
    assert (error <= 4 * info.eps * abs(z)).all()
    # Far to the left, rounding the exponent's argument is what limits any implementation.
    tail = (z < 0) & (abs(expected) > 1e4 * info.tiny)
    exponent = np.log(z[tail] / expected[tail])
    assert (error[tail] <= (16 + 4 * exponent) * info.eps * abs(expected[tail])).all()


@pytest.mark.parametrize("activation", NAMES)
def test_nan_and_huge_values(activation):
    result = apply(activation, np.array([np.nan, np.inf, 3e38, -3e38] * 4, np.float32))
    np.testing.assert_array_equal(result[:4], np.array([np.nan, np.inf, 3e38, 0], np.float32))


@pytest.mark.parametrize("isa", sorted({"generic", target.host().isa}))
def test_the_rough_gelu_keeps_its_bound(isa):
    z = np.r_[np.linspace(-12, 12, 2**16 - 4), np.nan, np.inf, 3e38, 0].astype(np.float32)
    k, found = Builder(target.for_this_cpu(isa), "rough"), z.copy()
    at = Pointer(k.parameter("at"), f32)
    with k.loop(len(z), step=32) as first:
        (at + first).store(rough_gelu((at + first).load(32)))
    entry_point = compiler.link(compiler.to_object(k.finish(), k.target), k.name)
    ctypes.CFUNCTYPE(None, ctypes.c_int64)(entry_point)(found.ctypes.data)
    error = abs(found[:-4] - ACTIVATIONS["gelu"](z[:-4].astype(float)))
    assert (error <= 1e-4 * np.maximum(z[:-4], 1)).all()
    np.testing.assert_allclose(found[-4:], z[-4:], rtol=1e-4)
