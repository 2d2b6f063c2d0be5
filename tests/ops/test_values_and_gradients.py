import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch_references import ACTIVATIONS, dense_linear, with_gradients

import blockwright as bw
from blockwright.ops import library
from blockwright.ops.functional import linear_from_indices


def through_the_wrapper(x, values, layout, bias=None, **options):
    return linear_from_indices(x, values, *layout._index_tensors, layout.shape, bias, **options)


def fused_operator(x, values, layout, bias=None, *, activation=None, gate=None):
    return library.linear(x, values, *layout._index_tensors, layout.shape, bias, activation, gate)


ROUTES = pytest.mark.parametrize("linear", [bw.linear, through_the_wrapper, fused_operator])


@ROUTES
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_values_and_gradients_equal_dense_and_ignore_padding(case, linear, activation):
    def run(function, values):
        y = function(case.x, values, case.layout, case.bias, activation=activation, gate=case.gate)
        return with_gradients(y, (case.x, values, case.bias, case.gate))

    assert_close(
        run(linear, case.padded_with_nan), run(dense_linear, case.values), rtol=0, atol=1e-12
    )


@ROUTES
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
def test_first_and_second_derivatives(case, linear, activation):
    def function(x, values, bias, gate):
        return linear(x, values, case.layout, bias, activation=activation, gate=gate)

    leaves = case.x, case.values, case.bias, case.gate
    assert gradcheck(function, leaves, fast_mode=True, check_batched_grad=True)
    assert gradgradcheck(function, leaves, fast_mode=True)


def test_derivatives_of_the_other_two_operators(case):
    a, b = (torch.randn(n, 5, dtype=torch.float64, requires_grad=True) for n in (10, 7))
    indices, layout = case.layout._index_tensors, case.layout
    for function, leaves in (
        (lambda a, b: bw.sampled_matmul(a, b, layout), (a, b)),
        (
            lambda a, b, g: library.sampled_matmul(a, b, *indices, layout.block, g),
            (a, b, case.gate),
        ),
        (
            lambda a, v, g: library.transposed_linear(a.T, v, *indices, layout.shape, g),
            (a, case.values, case.gate),
        ),
    ):
        assert gradcheck(function, leaves, fast_mode=True)
        assert gradgradcheck(function, leaves, fast_mode=True)


def restrided(tensor, how):
    """The same numbers, laid out otherwise."""
    if how == "reversed":
        axes = tuple(reversed(range(tensor.dim())))
        return tensor.permute(axes).contiguous().permute(axes)
    if how == "spread":
        return torch.stack([tensor, tensor * torch.nan], -1)[..., 0]
    if how == "sliced":
        return torch.cat([tensor * torch.nan, tensor], -1)[..., tensor.shape[-1] :]
    if how == "negated":
        return torch._neg_view(-tensor)
    return tensor.contiguous() if how == "contiguous" else tensor


STRIDES = st.sampled_from(["same", "contiguous", "reversed", "spread", "sliced", "negated"])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    leading=st.lists(st.integers(0, 5), max_size=3),
    strides=st.tuples(*[STRIDES] * 4),
    gated=st.booleans(),
    threads=st.integers(1, 3),
    seed=st.integers(0, 1000),
)
def test_any_leading_dimensions_and_strides(dtype, leading, strides, gated, threads, seed):
    generator = torch.Generator().manual_seed(seed)
    layout = bw.patterns.random((24, 12), (8, 4), 0.5, seed=seed)

    def draw(*shape):
        # Small integers, so that every dtype holds every sum exactly.
        return torch.randint(-1, 2, shape, generator=generator).to(dtype)

    plain = draw(*leading, 12), layout.pack(draw(24, 12)), draw(24), draw(layout.nnz)
    x, values, bias, gate = leaves = [
        restrided(tensor, how).detach().requires_grad_()
        for tensor, how in zip(plain, strides, strict=True)
    ]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        results = [
            with_gradients(
                f(x, values, layout, bias, gate=gate if gated else None), leaves[: 3 + gated]
            )
            for f in (bw.linear, dense_linear)
        ]
    finally:
        torch.set_num_threads(before)
    assert_close(results[0], [result.to(dtype) for result in results[1]], rtol=0, atol=0)


@pytest.mark.parametrize("inner", [0, 1, 16, 48])
@pytest.mark.parametrize("how", ["same", "reversed", "spread", "sliced", "negated"])
def test_sampled_matmul_equals_dense(inner, how):
    torch.manual_seed(0)
    layout = bw.Layout([[True, False], [True, True]], 16)
    a = restrided(torch.randn(32, inner), how).requires_grad_()
    b = torch.randn(32, inner, requires_grad=True)
    result = bw.sampled_matmul(a, b, layout)
    expected = layout.pack(a.double() @ b.double().T)
    assert result.stride() == expected.stride()
    assert_close(with_gradients(result, (a, b)), with_gradients(expected.float(), (a, b)))


def test_16_bit_sums_are_kept_in_fp32():
    layout = bw.patterns.dense((16, 4096), (16, 1))
    values = torch.ones(layout.nnz, 16, 1, dtype=torch.bfloat16, requires_grad=True)
    y = bw.linear(torch.ones(1024, 4096, dtype=torch.bfloat16), values, layout)
    y.sum().backward()
    assert (y == 4096).all()
    assert (values.grad == 1024).all()


def test_one_row_of_ones_counts_the_blocks():
    layout = bw.Layout([[True, True], [False, True]], 8)
    assert bw.linear(torch.ones(1, 16), torch.ones(3, 8, 8), layout).tolist() == [
        [16] * 8 + [8] * 8
    ]


@pytest.mark.parametrize("mask", [[[0, 0], [0, 1]], [[0, 0], [0, 0]]])
def test_empty_block_rows_and_columns_with_a_broadcast_gradient(mask):
    layout = bw.Layout(mask, 8)
    x, bias = torch.randn(5, 16, requires_grad=True), torch.randn(16, requires_grad=True)
    values = torch.randn(layout.nnz, 8, 8, requires_grad=True)
    y, expected = (f(x, values, layout, bias) for f in (bw.linear, dense_linear))
    assert (y[:, :8] == bias[:8]).all()
    grads = torch.autograd.grad(y.sum(), (x, values, bias))
    assert_close(grads, torch.autograd.grad(expected.sum(), (x, values, bias)))
    assert (grads[0][:, :8] == 0).all()


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 0)])
def test_empty_matrices(shape):
    layout = bw.patterns.dense(shape, 8)
    x, bias = torch.randn(5, shape[1], requires_grad=True), torch.randn(shape[0])
    y = bw.linear(x, torch.empty(0, 8, 8), layout, bias)
    assert torch.equal(y, bias.expand(5, -1))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.zeros_like(x))


@pytest.mark.parametrize("learns_gate", [False, True])
def test_a_closed_gate_skips_its_block(learns_gate):
    layout = bw.Layout([[True, True]], 8)
    x, values = torch.ones(4, 16), torch.ones(2, 8, 8)
    x[:, 8:] = values[1] = torch.nan
    gate = torch.tensor([2.0, 0.0], requires_grad=learns_gate)
    y = bw.linear(x.requires_grad_(), values.requires_grad_(), layout, gate=gate)
    y.sum().backward()
    assert (y == 16).all()
    assert x.grad.tolist() == [[16] * 8 + [0] * 8] * 4
    assert values.grad.flatten(1).tolist() == [[8] * 64, [0] * 64]


def test_a_boolean_gate(case):
    gate = case.gate > 0
    assert_close(
        *(f(case.x, case.values, case.layout, gate=gate) for f in (bw.linear, dense_linear))
    )


def test_values_changed_in_place_are_seen(case):
    with torch.no_grad():
        before = bw.linear(case.x, case.values, case.layout)
        case.values.data.mul_(2)
        assert torch.equal(bw.linear(case.x, case.values, case.layout), 2 * before)
