import copy
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from layout_cases import element_mask, layouts, normal, quick, reference_pack, seeds
from numpy.testing import assert_array_equal

from blockwright import Layout

MASK = [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


def test_attributes_describe_a_ragged_layout():
    layout = Layout(MASK, (4, 2), shape=(9, 5))
    assert (layout.shape, layout.block, layout.grid, layout.nnz) == ((9, 5), (4, 2), (3, 3), 3)
    assert layout.density == 1 / 3
    assert layout.row_starts.tolist() == [0, 2, 2, 3]
    assert layout.block_rows.tolist() == [0, 0, 2]
    assert layout.block_cols.tolist() == [0, 2, 1]
    assert repr(layout) == "Layout(shape=(9, 5), block=(4, 2), nnz=3, density=0.333)"


def test_block_and_shape_have_defaults():
    assert (Layout(MASK).block, Layout(MASK).shape) == ((16, 1), (48, 3))
    assert Layout(MASK, np.int64(8)).block == (8, 8)


@quick
@given(layouts(), seeds)
def test_every_constructor_gives_the_same_layout(layout, seed):
    shape, block = layout.shape, layout.block
    shuffled_twice = np.random.default_rng(seed).permutation(np.tile(np.arange(layout.nnz), 2))
    rows, cols = layout.block_rows[shuffled_twice], layout.block_cols[shuffled_twice]
    for other in (
        Layout(layout.to_mask(), block, shape),
        Layout.from_indices(rows, cols, shape, block),
        Layout.from_compressed(layout.row_starts, layout.block_cols, shape, block),
        Layout.from_dense(element_mask(layout) * 0.5, block),
        pickle.loads(pickle.dumps(layout)),
        copy.deepcopy(layout),
        copy.copy(layout),
    ):
        assert other == layout
        assert hash(other) == hash(layout)


def test_shape_block_and_pattern_each_tell_layouts_apart():
    variants = [Layout(MASK, 4), Layout(MASK, 4, (9, 9)), Layout(MASK, 3), Layout(np.eye(3), 4)]
    assert len(set(variants)) == 4
    assert variants[0] != MASK


def test_from_dense_keeps_a_block_for_one_nan_or_tiny_number():
    weight = np.zeros((4, 4))
    weight[0, 3], weight[3, 0], weight[0, 0] = np.nan, 1e-300, -0.0
    assert Layout.from_dense(weight, 2).to_mask().tolist() == [[False, True], [True, False]]


def test_nothing_can_change_a_layout():
    cols = np.array([0, 1], np.int32)
    layout = Layout.from_compressed([0, 1, 2], cols, (2, 2), 1)
    cols[0] = 1
    layout.to_mask()[:] = True
    with pytest.raises(AttributeError, match="immutable"):
        layout.nnz = 1
    with pytest.raises(AttributeError, match="immutable"):
        del layout.shape
    with pytest.raises(AttributeError, match="immutable"):
        layout.__init__(MASK)
    with pytest.raises(ValueError, match="WRITEABLE"):
        layout.block_cols.setflags(write=True)
    assert layout == Layout(np.eye(2), 1)


@quick
@given(layouts())
def test_pack_takes_the_present_blocks_in_input_major_order(layout):
    dense = np.where(element_mask(layout), normal(*layout.shape), np.nan)
    values = layout.pack(np.asfortranarray(dense))
    assert_array_equal(values, reference_pack(layout, dense))
    assert values.transpose(0, 2, 1).flags.c_contiguous
    assert not np.shares_memory(layout.pack(dense), dense)


@quick
@given(layouts())
def test_unpack_and_transpose_ignore_padding(layout):
    dense = normal(*layout.shape) * element_mask(layout)
    values = reference_pack(layout, dense, padding=np.nan)
    assert_array_equal(layout.unpack(values), dense)
    layout_t, values_t = layout.transpose(values)
    assert_array_equal(layout_t.unpack(values_t), dense.T)
    assert layout_t.transpose(values_t)[0] == layout


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int8, bool])
def test_values_keep_their_dtype(dtype):
    layout = Layout(MASK, (4, 2), shape=(9, 5))
    values = layout.pack(np.ones((9, 5), dtype))
    assert values.dtype == layout.unpack(values).dtype == layout.transpose(values)[1].dtype == dtype


def test_positions_past_32_bits_do_not_wrap():
    last = 2**20 - 1
    layout = Layout.from_indices([last, 0], [last, 5], (2**20, 2**20), 1)
    assert (layout.block_rows.tolist(), layout.block_cols.tolist()) == ([0, last], [5, last])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Layout(MASK, 0), ValueError, "from 1 to 128, got 0x0"),
        (lambda: Layout(MASK, (1, 129)), ValueError, "got 1x129"),
        (lambda: Layout(MASK, 2.0), TypeError, "block must be an int or a pair"),
        (lambda: Layout(MASK, True), TypeError, "got .True"),
        (lambda: Layout(MASK, 2, (6, 7)), ValueError, r"needs one of shape \(3, 4\)"),
        (lambda: Layout(MASK, 2, (6, -1)), ValueError, "shape sides"),
        (lambda: Layout(MASK, 2, (6, 6, 6)), TypeError, "shape must be a pair"),
        (lambda: Layout([1, 0]), ValueError, "two dimensions"),
        (lambda: Layout([[0.5]]), ValueError, "from_dense"),
        (lambda: Layout(None), TypeError, "got NoneType"),
        (lambda: Layout.from_dense(np.ones(3), 1), ValueError, r"got shape \(3,\)"),
        (lambda: Layout.from_indices([0, 2], [0, 0], (4, 4), 2), ValueError, r"rows\[1\] is 2"),
        (lambda: Layout.from_indices([0], [-1], (4, 4), 2), ValueError, r"cols\[0\] is -1"),
        (lambda: Layout.from_indices([0], [2**32], (4, 4), 2), ValueError, "outside the range"),
        (lambda: Layout.from_indices([0.0], [0], (4, 4), 2), TypeError, "integers"),
        (lambda: Layout.from_indices([0], [0, 1], (4, 4), 2), ValueError, "cols has 2"),
        (lambda: Layout.from_indices([], [], (2**40, 1), 1), ValueError, "shape sides"),
        (lambda: Layout.from_compressed([0, 1], [0], (2, 2), 1), ValueError, "need 3"),
        (lambda: Layout.from_compressed([0, 1, 0], [0], (2, 2), 1), ValueError, "never fall"),
        (lambda: Layout.from_compressed([0, 2], [1, 0], (1, 2), 1), ValueError, "0 after 1"),
        (lambda: Layout.from_compressed([0, 2], [1, 1], (1, 2), 1), ValueError, "1 after 1"),
        (lambda: Layout(MASK, 2).pack(np.ones((6, 5))), ValueError, r"shape is \(6, 6\)"),
        (lambda: Layout(MASK, 2).unpack(np.ones((3, 4))), ValueError, r"needs \(3, 2, 2\)"),
        (lambda: Layout(MASK, 2).transpose("values"), TypeError, "got str"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_layouts_need_neither_torch_nor_scipy():
    script = """
import sys, numpy as np, blockwright as bw
layout = bw.patterns.butterfly((8, 8), 2)
layout.unpack(layout.pack(np.ones((8, 8)))), layout.to_text(), bw.patterns.mixing([layout])
print(sorted({"torch", "scipy"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
