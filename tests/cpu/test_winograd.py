"""Winograd's convolution against the plain one in float64, on guard pages."""

from unittest import mock

import numpy as np
import pytest
import torch
from guards import guarded, poisoned
from layout_cases import normal
from numpy.lib.stride_tricks import sliding_window_view
from programs import assert_agrees, exported
from torch import nn

from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.conv import dense_launch, winograd
from blockwright.jit import target
from blockwright.weights.blocks import cut_into_strips


@pytest.mark.parametrize("isa", target.BASELINES)
@pytest.mark.parametrize("side", winograd.PATCH_SIDES)
@pytest.mark.parametrize(
    ("shape", "channels", "margins"),
    [
        ((1, 14, 14, 70), 48, ((0, 0), (0, 0))),
        ((3, 1, 5, 32), 16, ((1, 1), (1, 1))),
        ((2, 31, 40, 33), 32, ((7, 0), (2, 9))),
    ],
)
def test_it_equals_float64_and_stays_inside_its_operands(isa, side, shape, channels, margins):
    (images, height, width, outs), (rows, cols) = shape, margins
    x = normal(images, height + 2 - sum(rows), width + 2 - sum(cols), channels).astype("f")
    inputs = winograd.FramedImages(*x.shape[1:], rows[0], cols[0])
    weight = normal(outs, 3, 3, channels).astype("f")
    bias, residual = normal(outs).astype("f"), normal(*shape).astype("f")
    windows = sliding_window_view(
        np.pad(x.astype(float), ((0, 0), *margins, (0, 0))), (3, 3), (1, 2)
    )
    sums = np.einsum("nhwcij,oijc->nhwo", windows, weight, optimize=True)
    transformed = winograd.transform_weight(side, cut_into_strips(weight.reshape(outs, -1)))
    results = []
    for threads, at_end in ((1, True), (3, False), (2, True)):
        machine = this_machine(threads)._replace(target=target.for_this_cpu(isa))
        given = [guarded(array, at_end=at_end) for array in (x, transformed, bias, residual)]
        results.append(poisoned(shape, "f", at_end=at_end))
        operands = *given[:2], None, *given[2:], results[-1]
        call = dense_launch.by_winograd(side, shape, inputs, "relu", operands, machine)
        scratch = poisoned(call.scratch_bytes, "B", at_end=at_end)
        machine.pool.run(call.bind(scratch=scratch).packer()())
    error = results[0] - np.maximum(sums + bias + residual, 0)
    assert abs(error).max() < 1e-5 * abs(sums).max()
    np.testing.assert_array_equal(results[1:], results[:2])


@pytest.mark.parametrize("storage", ["float32", "int8"])
@pytest.mark.parametrize(("size", "side"), [((13, 14), 4), ((7, 7), 2)])
def test_a_program_takes_it_where_it_pays(tmp_path, storage, size, side):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(32, 40, 3, padding=1), nn.GELU()), torch.randn(2, 32, *size)
    program = exported(tmp_path, model, x, storage=storage)
    with mock.patch.object(dense_launch, "by_winograd", wraps=dense_launch.by_winograd) as launch:
        found = program(x)["output_0"]
    assert [call.args[0] for call in launch.call_args_list] == [side]
    np.testing.assert_allclose(found, program.interpret(x)["output_0"], atol=2e-5)
    np.testing.assert_array_equal(program(x[1:])["output_0"], found[1:])
    if storage == "float32":
        assert_agrees(program, model, x)
