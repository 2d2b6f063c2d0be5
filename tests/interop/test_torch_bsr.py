import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from layout_cases import element_mask, layouts, normal, quick, reference_pack
from numpy.testing import assert_array_equal

from blockwright import Layout, patterns

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")


def unchecked_bsr(row_starts, block_cols, values, shape):
    return torch.sparse_bsr_tensor(row_starts, block_cols, values, shape, check_invariants=False)


@quick
@given(layouts())
def test_round_trip_with_padding_made_zero(layout):
    dense = normal(*layout.shape) * element_mask(layout)
    given_values = torch.tensor(reference_pack(layout, dense, padding=np.nan))
    tensor = layout.to_torch_bsr(given_values, pad=True)
    indices = tensor.crow_indices(), tensor.col_indices()
    torch.sparse_bsr_tensor(*indices, tensor.values(), tensor.shape, check_invariants=True)
    padding = [(0, -side % block) for side, block in zip(layout.shape, layout.block, strict=True)]
    assert_array_equal(tensor.to_dense(), np.pad(dense, padding))
    back, values = Layout.from_torch_bsr(tensor, shape=layout.shape)
    assert back == layout
    assert_array_equal(values, reference_pack(layout, dense))


def test_agrees_with_torchs_own_conversion_and_product():
    layout = patterns.random((32, 48), 8, 0.4, seed=0)
    dense, x = torch.tensor(normal(32, 48) * element_mask(layout)), torch.tensor(normal(48, 5))
    back, values = Layout.from_torch_bsr(dense.to_sparse_bsr((8, 8)))
    assert back == layout
    assert torch.equal(values, layout.pack(dense))
    torch.testing.assert_close(layout.to_torch_bsr(values) @ x, dense @ x)


def test_blocks_are_sorted_and_repeats_add_up():
    stored = torch.arange(1.0, 6.0).reshape(5, 1, 1)
    tensor = unchecked_bsr([0, 4, 5], [2, 0, 2, 2, 1], stored.clone(), (2, 3))
    layout, values = Layout.from_torch_bsr(tensor)
    assert layout.unpack(values).tolist() == [[2, 0, 8], [0, 5, 0]]
    assert torch.equal(tensor.values(), stored)


def test_gradients_pass_both_ways():
    layout = patterns.random((5, 7), (2, 3), 0.7, seed=0)
    values = torch.tensor(normal(layout.nnz, 2, 3), requires_grad=True)
    upstream = normal(5, 7, seed=1)
    tensor = layout.to_torch_bsr(values, pad=True)
    back, copied = Layout.from_torch_bsr(tensor, shape=(5, 7))
    back.unpack(copied).backward(torch.tensor(upstream))
    assert_array_equal(values.grad, reference_pack(layout, upstream))


@pytest.mark.parametrize(
    ("dtype", "expected"), [(np.float32, torch.float32), (ml_dtypes.bfloat16, torch.bfloat16)]
)
def test_numpy_values_become_a_tensor(dtype, expected):
    tensor = patterns.dense((1, 2), 1).to_torch_bsr(np.array([[[1.5]], [[-2]]], dtype))
    assert (tensor.dtype, tensor.to_dense().tolist()) == (expected, [[1.5, -2]])


def test_a_parameter_goes_to_scipy():
    values = torch.nn.Parameter(torch.full((1, 1, 2), 1.5, dtype=torch.bfloat16))
    assert patterns.dense((1, 2), (1, 2)).to_scipy_bsr(values).toarray().tolist() == [[1.5, 1.5]]


def test_no_memory_is_shared():
    values = torch.ones(4, 1, 1)
    tensor = patterns.dense((2, 2), 1).to_torch_bsr(values)
    values.zero_()
    Layout.from_torch_bsr(tensor)[1].zero_()
    assert tensor.to_dense().all()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: np.eye(2), TypeError, "got ndarray"),
        (lambda: torch.eye(2), TypeError, "got torch.strided; convert it"),
        (lambda: torch.eye(2).to_sparse_csr(), TypeError, "got torch.sparse_csr"),
        (lambda: torch.eye(2).to_sparse_bsr((1, 1)).t(), TypeError, "got torch.sparse_bsc"),
        (lambda: torch.ones(3, 2, 2).to_sparse_bsr((1, 1)), ValueError, "no batch"),
        (lambda: unchecked_bsr([0, 1], [7], torch.ones(1, 2, 2), (2, 2)), ValueError, "is 7"),
        (lambda: unchecked_bsr([0, 9], [0], torch.ones(1, 2, 2), (2, 2)), ValueError, "is 9"),
        (lambda: unchecked_bsr([0, 1], [0], torch.ones(1, 2, 2), (4, 2)), ValueError, "need 3"),
        (lambda: unchecked_bsr([0, 1], [0], torch.ones(2, 2, 2), (2, 2)), ValueError, "2 blocks"),
    ],
)
def test_bad_tensors_are_named(make, error, message):
    tensor = make()
    with pytest.raises(error, match=message):
        Layout.from_torch_bsr(tensor)


def test_bad_values_and_ragged_shapes_are_named():
    layout = patterns.dense((3, 4), 2)
    with pytest.raises(ValueError, match="pass pad=True"):
        layout.to_torch_bsr(torch.ones(4, 2, 2))
    with pytest.raises(ValueError, match=r"needs \(4, 2, 2\)"):
        layout.to_torch_bsr(torch.ones(1, 2, 2), pad=True)
