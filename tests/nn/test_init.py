import numpy as np
import pytest
import torch
from nn_helpers import Operators, assert_matches, matrix, padding_of, pattern, sparse_layer

import blockwright as bw
from blockwright.nn import init

INITIALISERS = [init.fan_in_, init.identity_, init.orthogonal_]


def presence(layout):
    return layout.unpack(torch.ones(layout.nnz, *layout.block, dtype=torch.float64))


def test_each_output_is_scaled_by_its_own_inputs():
    mask = np.zeros((4, 3), dtype=bool)
    mask[0], mask[1, 0], mask[2, 2] = True, True, True  # the last block column is one input wide
    layer = sparse_layer(bw.Layout(mask, (128, 32), (512, 65)))
    inputs = [65, 32, 1]
    for part in (matrix(layer), layer.bias):
        *filled, empty = (rows.abs().max().item() for rows in part.split(128))
        assert empty == 0
        assert all(0.9 < top * n**0.5 <= 1 for top, n in zip(filled, inputs, strict=True))
    tops = [rows.abs().max() for rows in matrix(init.fan_in_(layer, 2.0)).split(128)[:3]]
    assert all(0.9 < top / (2 * (3 / n) ** 0.5) <= 1 for top, n in zip(tops, inputs, strict=True))


@pytest.mark.parametrize("shape", [(15, 15), (22, 15), (7, 15)])
def test_identity(shape):
    layout = pattern(0, 0.7, shape)
    side = min(shape)
    tiled = torch.eye(side).repeat(3, 3)[: shape[0], : shape[1]]
    layer = init.identity_(sparse_layer(layout), 2.0)
    assert torch.equal(matrix(layer), 2 * tiled * presence(layout))


@pytest.mark.parametrize(
    "layout",
    [
        bw.patterns.dense((22, 15), (4, 2)),
        bw.patterns.dense((15, 22), (4, 4)),
        bw.patterns.block_diagonal((64, 64), (16, 1), 2),
    ],
)
def test_orthogonal_layouts_that_allow_it_are_orthogonal_as_a_whole(layout):
    weight = matrix(init.orthogonal_(sparse_layer(layout, dtype=torch.float64), 3.0))
    assert_matches(torch.linalg.svdvals(weight), torch.full((min(layout.shape),), 3.0))


def test_orthogonal_block_rows():
    layout = pattern(0, 0.7, (22, 31))
    for rows in matrix(init.orthogonal_(sparse_layer(layout, dtype=torch.float64))).split(4):
        assert_matches(rows @ rows.T, torch.eye(len(rows)))


@pytest.mark.parametrize("initialise", INITIALISERS)
@pytest.mark.parametrize("density", [0.0, 0.2, 1.0])
def test_every_value_is_written_and_padding_is_zero(initialise, density):
    layer = sparse_layer(pattern(0, density), dtype=torch.bfloat16)
    layer.values.detach().fill_(torch.nan)
    initialise(layer)
    assert layer.values.isfinite().all()
    assert not layer.values[padding_of(layer.layout)].any()


@pytest.mark.parametrize("initialise", [init.fan_in_, init.orthogonal_])
def test_a_generator_makes_it_repeat(initialise):
    first, second = (
        initialise(sparse_layer(), generator=torch.Generator().manual_seed(1)) for _ in range(2)
    )
    assert torch.equal(first.values, second.values)


@pytest.mark.parametrize("initialise", [*INITIALISERS, bw.nn.weight_norm])
def test_nothing_larger_than_the_values_is_allocated(initialise):
    layout = pattern(0, 0.01, (2048, 2048), (32, 32))
    with Operators() as recorder:
        layer = initialise(sparse_layer(layout))
        layer._effective_values()
    assert recorder.largest_bytes == layer.values.nbytes


@pytest.mark.parametrize("initialise", [*INITIALISERS, bw.nn.weight_norm])
def test_a_dense_layer_is_refused(initialise):
    with pytest.raises(TypeError, match=r"must be a blockwright\.nn\.Linear"):
        initialise(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("initialise", INITIALISERS)
def test_a_compiled_layer_is_initialised(initialise):
    layer = sparse_layer()
    layer.values.detach().fill_(7)
    initialise(torch.compile(layer))
    assert (layer.values != 7).all()
