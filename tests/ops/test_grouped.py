"""The grouped products, beside a loop over the groups in float64."""

import pytest
import torch
from attention_reference import assert_all_close, results_and_gradients

import blockwright as bw
from blockwright.ops.grouped.operators import GroupedWeight, grouped_linear

COUNTS = {
    "uneven": [3, 0, 41, 1, 18],
    "one has all": [0, 0, 150, 0],
    "a row each": [1, 0, 1],
    "no rows": [0, 0],
}


def make_case(counts, block, dtype=torch.float32, outs=48, ins=37):
    """The input, the weight, the offsets, and a function that gives the dense weights."""
    torch.manual_seed(0)
    x = torch.randn(sum(counts), ins, dtype=dtype, requires_grad=True)
    offsets, shape = torch.tensor([0, *counts]).cumsum(0), (len(counts), outs, ins)
    dense = torch.randn(shape, dtype=dtype)
    if block is None:
        return x, GroupedWeight(dense.requires_grad_(), None, None, shape), offsets, lambda: dense
    layout = bw.patterns.random((len(counts) * outs, ins), block, 0.4, seed=0)
    values = layout.pack(dense.flatten(0, 1)).requires_grad_()
    weight = GroupedWeight(values, *layout._index_tensors, shape)
    return x, weight, offsets, lambda: layout.unpack(values).view(shape)


def check(counts, block, dtype=torch.float32, **sizes):
    x, weight, offsets, unpack = make_case(counts, block, dtype, **sizes)
    pairs = zip(x.double().split(counts), unpack().double(), strict=True)
    expected, leaves = torch.cat([rows @ matrix.T for rows, matrix in pairs]), (x, weight.values)
    found = results_and_gradients([grouped_linear(x, weight, offsets)], leaves)
    assert_all_close(found, results_and_gradients([expected], leaves), dtype)


@pytest.mark.parametrize("block", [None, (16, 1), (8, 8), (3, 5)], ids=str)
@pytest.mark.parametrize("counts", COUNTS)
def test_values_and_gradients(counts, block):
    check(COUNTS[counts], block)


@pytest.mark.parametrize("block", [None, (16, 4)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes(dtype, block):
    check(COUNTS["uneven"], block, dtype)


@pytest.mark.parametrize("block", [None, (16, 1), (32, 32)], ids=str)
def test_groups_of_several_tasks_and_spans(block):
    check([700, 0, 5, 130], block, outs=160, ins=2100)


@pytest.mark.parametrize("block", [None, (4, 2)], ids=str)
def test_second_derivatives(block):
    x, weight, offsets, _ = make_case([2, 0, 3], block, torch.float64, outs=4, ins=6)

    def multiply(x, values):
        return grouped_linear(x, weight._replace(values=values), offsets)

    assert torch.autograd.gradgradcheck(multiply, (x, weight.values), fast_mode=True)


@pytest.mark.parametrize("block", [None, (16, 1)], ids=str)
def test_opcheck(block):
    x, (values, *matrix), offsets, _ = make_case(COUNTS["uneven"], block)
    operators, dy = torch.ops.blockwright, torch.randn(len(x), 48, requires_grad=True)
    torch.library.opcheck(operators.grouped_linear.default, (x, values, offsets, *matrix, False))
    arguments = dy, x, offsets, *matrix, values.shape[1:]
    torch.library.opcheck(operators.grouped_sampled.default, arguments)


@pytest.mark.parametrize("offsets", [[0, 9, 3], [-1, 2, 3], [0, 2, 99], [0, 3]], ids=str)
def test_offsets_outside_the_rows_are_refused(offsets):
    x, weight, *_ = make_case([2, 1], None)
    with pytest.raises(ValueError, match="offsets must"):
        grouped_linear(x, weight, torch.tensor(offsets))
