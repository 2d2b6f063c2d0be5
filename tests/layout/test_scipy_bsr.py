import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from layout_cases import element_mask, layouts, normal, quick, reference_pack
from numpy.testing import assert_array_equal
from scipy import sparse

from blockwright import Layout, patterns


@quick
@given(layouts())
def test_round_trip_with_padding_made_zero(layout):
    dense = normal(*layout.shape) * element_mask(layout)
    matrix = layout.to_scipy_bsr(reference_pack(layout, dense, padding=np.nan), pad=True)
    assert matrix.blocksize == layout.block
    padding = [(0, -side % block) for side, block in zip(layout.shape, layout.block, strict=True)]
    assert_array_equal(matrix.toarray(), np.pad(dense, padding))
    back, values = Layout.from_scipy_bsr(matrix, shape=layout.shape)
    assert back == layout
    assert_array_equal(values, reference_pack(layout, dense))
    assert values.transpose(0, 2, 1).flags.c_contiguous


@pytest.mark.parametrize("bsr_class", [sparse.bsr_array, sparse.bsr_matrix])
def test_unsorted_and_repeated_blocks_mean_what_they_do_in_scipy(bsr_class):
    indices = np.array([2, 0, 2, 2, 1, 0])
    matrix = bsr_class((normal(6, 2, 3), indices.copy(), [0, 4, 4, 6]), shape=(6, 9))
    layout, values = Layout.from_scipy_bsr(matrix)
    assert layout.block_cols.tolist() == [0, 2, 0, 1]
    assert_array_equal(matrix.indices, indices)
    assert_array_equal(matrix.data, normal(6, 2, 3))
    np.testing.assert_allclose(layout.unpack(values), matrix.toarray(), rtol=1e-14)


def test_stored_zeros_are_kept_and_spare_room_is_dropped():
    matrix = sparse.bsr_array((np.zeros((2, 2, 2)), [0, 1], [0, 2]), shape=(2, 4))
    matrix.indptr[-1] = 1
    layout, values = Layout.from_scipy_bsr(matrix)
    assert (layout, values.shape) == (Layout([[1, 0]], 2), (1, 2, 2))


def test_no_memory_is_shared():
    layout, values = patterns.dense((2, 2), 1), np.ones((4, 1, 1))
    matrix = layout.to_scipy_bsr(values)
    assert not np.shares_memory(matrix.data, values)
    assert not np.shares_memory(matrix.data, Layout.from_scipy_bsr(matrix)[1])
    assert matrix.indices.flags.writeable


@pytest.mark.parametrize(
    ("given_dtype", "stored"),
    [(np.float16, "float32"), (ml_dtypes.bfloat16, "float32"), (np.int8, "int8")],
)
def test_only_narrow_floats_are_widened(given_dtype, stored):
    matrix = patterns.dense((2, 2), 2).to_scipy_bsr(np.full((1, 2, 2), 3, given_dtype))
    assert matrix.dtype == stored
    assert (matrix @ np.ones(2)).tolist() == [6, 6]


def test_a_ragged_shape_is_padded_only_on_request():
    with pytest.raises(ValueError, match=r"got 3x4 in 2x2 blocks; pass pad=True .* 4x4"):
        patterns.dense((3, 4), 2).to_scipy_bsr(np.ones((4, 2, 2)))


def test_bad_input_is_named():
    matrix = sparse.bsr_array(np.eye(4), blocksize=(2, 2))
    with pytest.raises(TypeError, match=r"got CSR; convert it with matrix\.tobsr"):
        Layout.from_scipy_bsr(matrix.tocsr())
    with pytest.raises(TypeError, match="got ndarray"):
        Layout.from_scipy_bsr(np.eye(4))
    with pytest.raises(ValueError, match="got 129x1"):
        Layout.from_scipy_bsr(sparse.bsr_array(np.ones((129, 1)), blocksize=(129, 1)))
    for shape in (2, 4), (5, 4):
        with pytest.raises(ValueError, match=r"must be the matrix's \(4, 4\)"):
            Layout.from_scipy_bsr(matrix, shape=shape)
    matrix.indices[1] = 2
    with pytest.raises(ValueError, match=r"block_cols\[1\] is 2, outside"):
        Layout.from_scipy_bsr(matrix)
