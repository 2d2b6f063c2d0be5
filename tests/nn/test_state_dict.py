import copy

import pytest
import torch
from nn_helpers import is_input_major, pattern, sparse_layer

LAYOUTS = {
    "same": pattern(),
    "equal count": pattern(1),
    "fewer": pattern(1, 0.2),
    "none": pattern(1, 0.0),
    "other block": pattern(1, block=(16, 1)),
}


def step(layer, optimizer):
    def loss():
        optimizer.zero_grad()
        total = layer(torch.ones(2, 15)).square().sum()
        total.backward()
        return total

    return optimizer.step(loss)


@pytest.mark.parametrize(("device", "assign"), [("cpu", False), ("cpu", True), ("meta", True)])
@pytest.mark.parametrize("name", LAYOUTS)
def test_loading_adopts_the_layout(name, device, assign):
    source, layer = sparse_layer(LAYOUTS[name]), sparse_layer(device=device)
    state = {key: tensor.contiguous() for key, tensor in source.state_dict().items()}
    assert list(state) == ["values", "bias", "row_starts", "block_cols", "matrix_shape"]
    layer.load_state_dict(state, assign=assign)
    x = torch.randn(3, 15)
    assert layer.layout == source.layout
    assert torch.equal(layer(x), source(x))
    assert is_input_major(layer.values)


def test_a_state_dict_taken_earlier_keeps_its_layout():
    layer = sparse_layer(bias=False)
    earlier, expected = layer.state_dict(), copy.deepcopy(layer.state_dict())
    layer.load_state_dict(sparse_layer(pattern(1), bias=False).state_dict())
    torch.testing.assert_close(earlier, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("block_cols", lambda t: t + 100, "outside the range"),
        ("block_cols", lambda t: t - 1, "outside the range"),
        ("block_cols", torch.zeros_like, "must rise"),
        ("block_cols", lambda t: t.float(), "integers"),
        ("block_cols", lambda t: t.tolist(), "must be a tensor"),
        ("block_cols", lambda t: t.to("meta"), "meta device"),
        ("row_starts", lambda t: t[1:], "row_starts"),
        ("row_starts", None, "row_starts is missing"),
        ("values", None, "values is missing"),
        ("values", lambda t: t[1:], "values has 23 blocks"),
        ("values", lambda t: t.flatten(), "values must be"),
        ("bias", lambda t: t[1:], "bias has shape"),
        ("matrix_shape", lambda t: t + 1, r"\[23, 16\].*\(22, 15\)"),
    ],
)
def test_a_bad_state_is_refused_and_the_layer_is_unharmed(key, damage, message):
    layer, state = sparse_layer(), sparse_layer(pattern(1)).state_dict()
    before = copy.deepcopy(layer.state_dict())
    if damage is None:
        del state[key]
    else:
        state[key] = damage(state[key])
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_parameters_alone_load_into_the_present_layout():
    layer, source = sparse_layer(), sparse_layer()
    result = layer.load_state_dict(dict(source.named_parameters()), strict=False)
    assert result.missing_keys == ["row_starts", "block_cols", "matrix_shape"]
    assert torch.equal(layer.values, source.values)


@pytest.mark.parametrize("density", [0.5, 0.2])
@pytest.mark.parametrize(
    "make",
    [
        torch.optim.Adam,
        lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
        lambda parameters: torch.optim.LBFGS(list(parameters)[::-1], max_iter=2),
    ],
)
def test_an_optimiser_with_state_for_the_old_layout_fails_loudly(make, density):
    layer = copy.deepcopy(sparse_layer(pattern(block=(16, 1))))
    optimizer = make(layer.parameters())
    step(layer, optimizer)
    source = sparse_layer(pattern(1, density, block=(16, 1)))
    layer.load_state_dict(source.state_dict())
    with pytest.raises(RuntimeError, match="state for another layout"):
        step(layer, optimizer)
    assert torch.equal(layer.values, source.values)


def test_saved_optimiser_state_is_refused_by_another_layout():
    source, layer = sparse_layer(pattern(1)), sparse_layer()
    old, new = torch.optim.Adam(source.parameters()), torch.optim.Adam(layer.parameters())
    step(source, old)
    new.load_state_dict(old.state_dict())
    with pytest.raises(RuntimeError, match="state for another layout"):
        step(layer, new)


@pytest.mark.parametrize("has_stepped", [False, True])
def test_training_resumes_with_an_optimiser_made_before_loading(has_stepped):
    source, layer = sparse_layer(pattern(1, 0.2)), sparse_layer()
    old, new = torch.optim.Adam(source.parameters()), torch.optim.Adam(layer.parameters())
    step(source, old)
    if has_stepped:
        step(layer, new)
    layer.load_state_dict(source.state_dict())
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    step(source, old)
    step(layer, new)
    assert torch.equal(layer.values, source.values)
