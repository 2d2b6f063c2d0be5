import pytest
import torch
import torch.nn.functional as F
from nn_helpers import assert_matches, matrix, padding_of, pattern, reference, sparse_layer

import blockwright as bw


@pytest.mark.parametrize("density", [0.0, 0.1, 0.7])
def test_output_and_gradients_equal_dense_whatever_the_padding_holds(density):
    layout = pattern(0, density)
    layer = bw.nn.weight_norm(sparse_layer(layout, dtype=torch.float64))
    layer.gain.detach().normal_()
    layer.values.detach()[padding_of(layout)] = torch.nan
    direction = matrix(layer).requires_grad_()
    gain = layer.gain.detach().clone().requires_grad_()
    x = torch.randn(3, 15, dtype=torch.float64)
    weight = gain[:, None] * F.normalize(direction, eps=1e-6)
    y, expected = layer(x), F.linear(x, weight, layer.bias.detach())
    y.square().sum().backward()
    expected.square().sum().backward()
    assert_matches(y, expected)
    assert_matches(layer.gain.grad, gain.grad)
    assert_matches(layer.values.grad, layout.pack(direction.grad))


def test_adding_and_removing_it_keep_the_output():
    layer, x = sparse_layer(), torch.randn(3, 15)
    expected = reference(layer, x)
    assert_matches(bw.nn.weight_norm(layer)(x), expected)
    with pytest.raises(ValueError, match="already"):
        bw.nn.weight_norm(layer)
    layer.gain.detach().normal_()
    expected = layer(x)
    assert_matches(bw.nn.remove_weight_norm(layer)(x), expected)
    assert "gain" not in layer.state_dict()
    with pytest.raises(ValueError, match="no weight normalisation"):
        bw.nn.remove_weight_norm(layer)


def test_half_precision_squares_do_not_overflow():
    layer = sparse_layer(pattern(density=1.0), dtype=torch.float16)
    layer.values.detach().fill_(300)
    assert_matches(bw.nn.weight_norm(layer).gain, torch.full((22,), 300 * 15**0.5))


def test_lengths_survive_a_new_layout():
    layer = bw.nn.weight_norm(sparse_layer(pattern(density=1.0)))
    bw.set_layout(layer, pattern(1, 0.8))
    assert_matches(layer.weight.to_dense().norm(dim=1), layer.gain)
