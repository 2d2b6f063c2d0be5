"""A product's result takes its residual's place, but only where nothing else needs that."""

import copy

import pytest
import torch
from programs import Lambda, assert_agrees, exported
from torch import nn

from blockwright.program.lower import arena


def plain(x, first, second, third, last):
    stream = first(x)
    return last(stream + third(second(stream).relu()))


def read_again(x, first, second, third, last):
    stream = first(x)
    return last(stream + third(second(stream).relu())) * stream


def also_the_input(x, first, second, third, last):
    stream = first(x)
    return last(stream + third(stream))


def returned(x, first, second, third, last):
    stream = first(x)
    return last(stream + third(second(stream).relu())), stream


def part_of_a_larger_value(x, first, second, third, last):
    stream = first(x)
    return last(stream[:-1] + third(second(stream).relu()[1:]))


@pytest.fixture
def overwritten(monkeypatch):
    """The number of results that took another buffer's place, in each plan."""
    counts, find = [], arena.find_lifetimes

    def find_and_count(steps):
        lifetimes, hosts = find(steps)
        counts.append(len(hosts))
        return lifetimes, hosts

    monkeypatch.setattr(arena, "find_lifetimes", find_and_count)
    return counts


@pytest.mark.parametrize(
    "forward", [plain, read_again, also_the_input, returned, part_of_a_larger_value]
)
@pytest.mark.parametrize(
    ("make_layer", "shape"),
    [
        (lambda: nn.Linear(96, 96), (40, 96)),
        (lambda: nn.Conv2d(32, 32, 3, padding=1), (2, 32, 12, 12)),
    ],
    ids=["linear", "convolution"],
)
def test_a_residual_is_overwritten_only_at_its_last_use(
    tmp_path, overwritten, forward, make_layer, shape
):
    torch.manual_seed(0)
    layers = {name: make_layer() for name in ("first", "second", "third", "last")}
    model, x = Lambda(forward, **layers), torch.randn(shape)
    assert_agrees(exported(tmp_path, model, x, dynamic_shapes={}), model, x)
    assert overwritten[-1] == (forward is plain)


@pytest.mark.parametrize("activations", ["bfloat16", "int8"])
@pytest.mark.parametrize("rows", [1, 300])
def test_narrow_layers_overwrite_it_too(tmp_path, overwritten, activations, rows):
    torch.manual_seed(0)
    layers = {name: nn.Linear(200, 200) for name in ("first", "second", "third")}
    model, x = Lambda(plain, **layers, last=Lambda(lambda y: y.cumsum(1))), torch.randn(rows, 200)
    found = exported(tmp_path, model, x, activations=activations)(x)["output_0"]
    wanted = copy.deepcopy(model).double()(x.double())
    assert overwritten[-1] == 1
    assert (torch.from_numpy(found) - wanted).norm() < 0.02 * wanted.norm()
