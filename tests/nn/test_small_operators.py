import math

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import blockwright as bw
from blockwright.nn import functional as ops


def with_gradient(function, x):
    x = tensor(x, requires_grad=True)
    y = function(x)
    return y, *torch.autograd.grad(y.sum(), x)


def test_sparse_relu():
    results = with_gradient(lambda x: ops.sparse_relu(x, 0.5), [[1.0, 1, 5, 5]])
    assert_close(results, (tensor([[0.0, 0, 1, 1]]),) * 2)


def test_rectified_top_k():
    x = [[1.0, 4, 2, 7], [-3, 2, -1, -5]]
    wanted = tensor([[0.0, 2, 0, 5], [0, 2, 0, 0]])
    assert_close(with_gradient(lambda x: ops.rectified_top_k(x, 3), x), (wanted, wanted.sign()))
    assert ops.rectified_top_k(tensor(x), 2, rebase=False).tolist() == [[0, 4, 0, 7], [0, 2, 0, 0]]
    with pytest.raises(ValueError, match="k must be from 1 to 4"):
        ops.rectified_top_k(tensor(x), 5)


def test_masked_top_k_softmax():
    x = tensor([[1.0, math.nan, 3, 2]] * 3, requires_grad=True)
    y = ops.masked_top_k_softmax(
        x, 2, tensor([[4.0, 0, 1, 1], [0, 0, 0, 1], [0, 0, 0, 0]]), scale=2
    )
    top = 1 / (1 + math.exp(-2))
    assert_close(y, tensor([[top, 0, 1 - top, 0], [0, 0, 0, 1], [0, 0, 0, 0]]))
    slope = top * (1 - top)
    assert_close(
        torch.autograd.grad(y[:, 0].sum(), x)[0],
        tensor([[8 * slope, 0, -2 * slope, 0], [0] * 4, [0] * 4]),
    )
    assert_close(ops.masked_top_k_softmax(tensor([0.0, -1, 0]), 2), tensor([0.5, 0, 0.5]))


def test_the_filter():
    x, odd = torch.ones(4, requires_grad=True), tensor([1, -9, math.inf, math.nan])
    y = ops.filter_gradient(x, scale=2, limit=5, zero_infs=True)
    assert_close(
        (y, *torch.autograd.grad(y, x, odd)), (x, tensor([2, -5, 0, math.nan])), equal_nan=True
    )
    assert ops.filter_gradient(odd, limit=5, zero_nans=True, forward=True).tolist() == [1, -5, 5, 0]


def test_dropout_gives_its_mask_for_reuse():
    torch.manual_seed(0)
    x = torch.ones(3, 4000)
    y, mask = ops.dropout(x, 0.25, mask_shape=(1, 4000))
    assert mask.float().mean() == pytest.approx(0.75, abs=0.03)
    assert_close((y, ops.dropout(2 * x, 0.25, mask)[0]), (x * mask / 0.75, 2 * y))
    assert not ops.dropout(x, 1)[0].any()
    with pytest.raises(ValueError, match="broadcast"):
        ops.dropout(x[0], 0.5, mask)


def test_segmented_layer_norm():
    x, weight, bias = torch.randn(2, 3, 12), torch.randn(12), torch.randn(12)
    parts = [
        (part - part.mean(-1, True)) / (part.var(-1, False, True) + 1e-5).sqrt()
        for part in x.double().chunk(3, -1)
    ]
    assert_close(
        ops.segmented_layer_norm(x, 3, weight, bias), (torch.cat(parts, -1) * weight + bias).float()
    )
    with pytest.raises(ValueError, match="5 segments"):
        ops.segmented_layer_norm(x, 5)


def test_projections():
    project = bw.nn.SparseProjection(4, [3, 1])
    x, part = tensor([[1.0, 2, 3, 4]]), tensor([[10.0, 20]])
    results = (
        project(x),
        project.scatter(part),
        project.scatter_add(x, part),
        project.scatter_mul(x, part),
    )
    assert [y[0].tolist() for y in results] == [
        [4, 2],
        [0, 20, 0, 10],
        [1, 22, 3, 14],
        [1, 40, 3, 40],
    ]
    assert (bw.nn.SparseProjection(50, 10, seed=0).indices.diff() > 0).sum() == 9
    for chosen, message in (([1, 1], "twice"), ([4], "outside"), (5, "from 1 to 4")):
        with pytest.raises(ValueError, match=message):
            bw.nn.SparseProjection(4, chosen)


@pytest.mark.parametrize(
    ("z_order", "order"),
    [
        (True, [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1), (0, 2), (2, 2)]),
        (False, [(0, 0), (1, 0), (2, 0), (0, 1), (1, 1), (2, 1), (0, 2), (2, 2)]),
    ],
)
def test_blocksparses_weights_convert(z_order, order):
    present, weights, matrix = np.ones((3, 3), int), torch.randn(8, 4, 4), torch.zeros(12, 12)
    present[1, 2] = 0
    for (c, k), block in zip(order, weights, strict=True):
        matrix[4 * c : 4 * c + 4, 4 * k : 4 * k + 4] = block
    for given in (weights, weights.numpy()):
        layout, values = bw.Layout.from_blocksparse(present, given, z_order=z_order)
        assert np.array_equal(layout.unpack(values), matrix.T)
    with pytest.raises(ValueError, match="8 blocks does not fit"):
        bw.Layout.from_blocksparse(present, weights[1:])
