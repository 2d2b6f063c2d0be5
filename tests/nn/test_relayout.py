import copy

import pytest
import torch
from nn_helpers import (
    assert_matches,
    is_input_major,
    matrix,
    padding_of,
    pattern,
    reference,
    sparse_layer,
)

import blockwright as bw

BLOCKS = [(4, 2), (16, 1), (3, 5)]


def train(layer, optimizer):
    optimizer.zero_grad()
    loss = layer(torch.randn(3, 15)).square().sum()
    loss.backward()
    optimizer.step()
    return loss


def masked(dense, layout):
    return layout.unpack(layout.pack(dense))


@pytest.mark.parametrize("new_block", BLOCKS)
@pytest.mark.parametrize(("before", "after"), [(0.5, 0.5), (0.8, 0.3), (0.0, 0.5), (0.5, 0.0)])
def test_weights_gradients_and_moments_stay_with_their_positions(before, after, new_block):
    old, new = pattern(0, before), pattern(1, after, block=new_block)
    layer = sparse_layer(old)
    values, optimizer = layer.values, torch.optim.Adam(layer.parameters(), amsgrad=True)
    train(layer, optimizer)

    def tensors():
        moments = (optimizer.state[values][n] for n in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
        return [values.detach(), values.grad, *moments]

    expected = [masked(old.unpack(tensor), new) for tensor in tensors()]
    bw.set_layout(layer, new, optimizers=[optimizer, optimizer])
    assert layer.values is values
    assert layer.layout == new
    assert optimizer.state[values]["step"] == 1
    for tensor, dense in zip(tensors(), expected, strict=True):
        assert torch.equal(new.unpack(tensor), dense)
        assert is_input_major(tensor)
        assert not tensor[padding_of(new)].any()


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        lambda parameters: torch.optim.AdamW(parameters, fused=True),
        lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
        torch.optim.Adagrad,
        torch.optim.Adafactor,
        torch.optim.RMSprop,
    ],
)
def test_training_goes_on_while_the_old_loss_is_still_alive(make):
    layer = sparse_layer()
    optimizer = make(layer.parameters())
    losses = [train(layer, optimizer)]
    for seed, density in enumerate([0.5, 0.3, 0.7], start=1):
        bw.set_layout(layer, pattern(seed, density), optimizers=[optimizer])
        before = matrix(layer)
        losses.append(train(layer, optimizer))
        assert matrix(layer).isfinite().all()
        assert not torch.equal(matrix(layer), before)


def test_an_optimiser_left_out_fails_loudly_and_cannot_be_carried_later():
    layer = sparse_layer()
    optimizer = torch.optim.Adam(layer.parameters())
    train(layer, optimizer)
    bw.set_layout(layer, pattern(1))
    with pytest.raises(RuntimeError, match="state for another layout"):
        train(layer, optimizer)
    with pytest.raises(ValueError, match="state for another layout"):
        bw.set_layout(layer, pattern(2), optimizers=[optimizer])


def test_a_pending_backward_pass_fails():
    layer = sparse_layer()
    loss = layer(torch.randn(3, 15, requires_grad=True)).sum()
    bw.set_layout(layer, pattern(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_layers_with_tied_values_change_together():
    first, second = sparse_layer(), sparse_layer()
    second.values = first.values
    bw.set_layout(first, pattern(1, 0.3))
    x = torch.randn(3, 15)
    assert second.layout == pattern(1, 0.3)
    assert_matches(second(x), reference(second, x))


def test_refusals_change_nothing():
    layer = sparse_layer()
    adam, factored = torch.optim.Adam(layer.parameters()), torch.optim.Adafactor(layer.parameters())
    train(layer, adam)
    train(layer, factored)
    before = copy.deepcopy([layer.state_dict(), adam.state_dict()["state"]])
    with pytest.raises(ValueError, match="'row_var'"):
        bw.set_layout(layer, pattern(block=(16, 1)), optimizers=[adam, factored])
    with pytest.raises(ValueError, match="LBFGS"):
        bw.set_layout(layer, pattern(1), optimizers=[adam, torch.optim.LBFGS(layer.parameters())])
    with pytest.raises(ValueError, match=r"\(8, 8\).*\(22, 15\)"):
        bw.set_layout(layer, pattern(shape=(8, 8)))
    with pytest.raises(TypeError, match="list of optimisers, got Adam"):
        bw.set_layout(layer, pattern(1), optimizers=adam)
    with pytest.raises(TypeError, match="got str"):
        bw.set_layout(layer, pattern(1), optimizers=["adam"])
    with pytest.raises(TypeError, match=r"got torch\.nn"):
        bw.set_layout(torch.nn.Linear(15, 22), pattern(1))
    after = [layer.state_dict(), adam.state_dict()["state"]]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("cls", "options"),
    [(torch.optim.AdamW, {}), (torch.optim.Adagrad, {}), (torch.optim.SGD, {"momentum": 0.9})],
)
def test_fused_optimizers_take_row_major_state_and_gradients(cls, options):
    results = []
    for fused in (False, True):
        torch.manual_seed(0)
        layer = bw.nn.Linear(15, 12, bw.patterns.random((12, 15), (4, 3), 0.5, seed=0))
        optimizer = cls(layer.parameters(), lr=0.01, fused=fused, **options)
        train(layer, optimizer)
        saved = optimizer.state_dict()
        state = saved["state"][0]
        state |= {name: t.contiguous() for name, t in state.items() if torch.is_tensor(t)}
        optimizer.load_state_dict(saved)
        train(layer, optimizer)
        layer.values.grad = torch.randn(layer.values.shape)
        optimizer.step()
        results.append(layer.values)
    torch.testing.assert_close(*results)
