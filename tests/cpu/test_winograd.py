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
@pytest.mark.parametrize(
    ("shape", "channels"), [((1, 14, 14, 70), 48), ((3, 1, 5, 32), 16), ((2, 31, 40, 33), 32)]
)
def test_it_equals_float64_and_stays_inside_its_operands(isa, shape, channels):
    images, height, width, outs = shape
    x = normal(images, height + 2, width + 2, channels).astype("f")
    weight = normal(outs, 3, 3, channels).astype("f")
    bias, residual = normal(outs).astype("f"), normal(*shape).astype("f")
    windows = sliding_window_view(x.astype(float), (3, 3), (1, 2))
    sums = np.einsum("nhwcij,oijc->nhwo", windows, weight, optimize=True)
    transformed = winograd.transform_weight(cut_into_strips(weight.reshape(outs, -1)))
    results = []
    for threads, at_end in ((1, True), (3, False), (2, True)):
        machine = this_machine(threads)._replace(target=target.for_this_cpu(isa))
        given = [guarded(array, at_end=at_end) for array in (x, transformed, bias, residual)]
        results.append(poisoned(shape, "f", at_end=at_end))
        operands = *given[:2], None, *given[2:], results[-1]
        call = dense_launch.by_winograd(shape, channels, "relu", operands, machine)
        scratch = poisoned(call.scratch_bytes, "B", at_end=at_end)
        machine.pool.run(call.bind(scratch=scratch).packer()())
    error = results[0] - np.maximum(sums + bias + residual, 0)
    assert abs(error).max() < 1e-5 * abs(sums).max()
    np.testing.assert_array_equal(results[1:], results[:2])


@pytest.mark.parametrize("storage", ["float32", "int8"])
def test_a_program_takes_it_where_it_pays(tmp_path, storage):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(32, 40, 3, padding=1), nn.GELU()), torch.randn(2, 32, 13, 14)
    program = exported(tmp_path, model, x, storage=storage)
    with mock.patch.object(dense_launch, "by_winograd", wraps=dense_launch.by_winograd) as launch:
        found = program(x)["output_0"]
    assert launch.call_count == 1
    np.testing.assert_allclose(found, program.interpret(x)["output_0"], atol=2e-5)
    np.testing.assert_array_equal(program(x[1:])["output_0"], found[1:])
    if storage == "float32":
        assert_agrees(program, model, x)
