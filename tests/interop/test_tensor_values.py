import numpy as np
import pytest
import torch
from hypothesis import given
from layout_cases import element_mask, layouts, normal, quick, reference_pack
from numpy.testing import assert_array_equal

from blockwright import Layout, patterns


def value_and_gradient(function, argument, upstream):
    argument = torch.tensor(argument, requires_grad=True)
    result = function(argument)
    result.backward(torch.tensor(upstream))
    return result.detach().numpy(), argument.grad.numpy()


@quick
@given(layouts())
def test_pack_and_its_gradient(layout):
    dense, upstream = normal(*layout.shape), normal(*layout.shape, seed=1)
    values, gradient = value_and_gradient(
        layout.pack, dense, reference_pack(layout, upstream, padding=np.nan)
    )
    assert_array_equal(values, reference_pack(layout, dense))
    assert_array_equal(gradient, upstream * element_mask(layout))
    assert values.transpose(0, 2, 1).flags.c_contiguous


@pytest.mark.parametrize("transposed", [False, True])
@quick
@given(layout=layouts())
def test_unpack_and_transpose_give_padding_no_gradient(transposed, layout):
    def through_transpose(values):
        layout_t, values_t = layout.transpose(values)
        return layout_t.unpack(values_t).T

    dense, upstream = normal(*layout.shape), normal(*layout.shape, seed=1)
    result, gradient = value_and_gradient(
        through_transpose if transposed else layout.unpack,
        reference_pack(layout, dense, padding=np.nan),
        upstream,
    )
    assert_array_equal(result, dense * element_mask(layout))
    assert_array_equal(gradient, reference_pack(layout, upstream))


def test_second_derivatives():
    layout = patterns.random((5, 4), (2, 3), 0.5, seed=0)

    def function(dense):
        layout_t, values_t = layout.transpose(layout.pack(dense) ** 2)
        return layout_t.unpack(values_t)

    assert torch.autograd.gradgradcheck(function, torch.tensor(normal(5, 4), requires_grad=True))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_values_keep_their_dtype_and_device(dtype, device):
    layout = patterns.random((5, 4), (2, 3), 0.5, seed=0)
    values = layout.pack(torch.ones(5, 4, dtype=dtype, device=device))
    for result in values, layout.unpack(values), layout.transpose(values)[1]:
        assert (result.dtype, result.device.type) == (dtype, device)


def test_constructors_take_tensors():
    expected = Layout(np.eye(2), 2)
    assert Layout(torch.eye(2, dtype=torch.bfloat16), 2) == expected
    assert Layout.from_dense(torch.nn.Parameter(torch.eye(4, dtype=torch.bfloat16)), 2) == expected
    assert Layout.from_indices(torch.arange(2), torch.arange(2), torch.Size([4, 4]), 2) == expected


def test_a_sparse_tensor_is_refused_where_a_dense_one_is_needed():
    with pytest.raises(TypeError, match=r"weight must be a dense tensor.*sparse_coo"):
        Layout.from_dense(torch.eye(4).to_sparse(), 2)
