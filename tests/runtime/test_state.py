"""Programs with several entries, and buffers that persist."""

import copy

import numpy as np
import pytest
import torch
from programs import Lambda, assembled, exported
from torch import nn

import blockwright as bw


@pytest.fixture(scope="module")
def cell():
    torch.manual_seed(0)
    return nn.GRUCell(40, 100)


@pytest.fixture(scope="module")
def file(cell, tmp_path_factory):
    folder, x, h = tmp_path_factory.mktemp("state"), torch.ones(2, 40), torch.ones(2, 100)
    whole = exported(folder, cell, x, h)
    step = exported(folder, Lambda(lambda x, h, cell: (h.sum(1), cell(x, h)), cell=cell), x, h)
    whole.with_entry("step", step, {[*step.inputs][1]: "output_1"}).save(folder / "both.bwx")
    return folder / "both.bwx"


def test_each_state_is_one_sequence_over_the_same_weights(cell, file):
    program, steps = bw.runtime.load(file), torch.randn(2, 5, 3, 40)
    assert file.stat().st_size < 1.05 * file.with_name("model.bwx").stat().st_size
    states, hidden = [program.new_state(batch=3) for _ in steps], [torch.zeros(3, 100)] * 2
    for turn in range(5):
        for number, state in enumerate(states):
            found = state.run("step", steps[number, turn])
            np.testing.assert_allclose(found["output_0"], hidden[number].sum(1), atol=1e-4)
            hidden[number] = cell(steps[number, turn], hidden[number]).detach()
    for state, wanted in zip(states, hidden, strict=True):
        np.testing.assert_allclose(*state.buffers.values(), wanted, atol=1e-5)
    assert program._requests.state.engine.plans == 1


def test_buffers_may_take_each_others_values():
    inputs, lines = ["%a: float32[2, 2]", "%b: float32[2, 2]"], ["%t = transpose(%a, axes=[1, 0])"]
    swap = assembled(inputs, [*lines, "%c = reshape(%b, shape=[2, 2])"], ["%t", "%c"])
    state = swap.with_entry("swap", swap, {"a": "c", "b": "t"}).new_state()
    state.buffers["a"][:], state.buffers["b"][:] = [[1, 2], [3, 4]], 5
    assert state.run("swap") == {}
    assert [x.tolist() for x in state.buffers.values()] == [[[5, 5], [5, 5]], [[1, 3], [2, 4]]]


def test_mistakes_are_named(file):
    program = bw.runtime.load(file)
    with pytest.raises(ValueError, match="state are batch"):
        program.new_state()
    with pytest.raises(ValueError, match="no output 'y'"):
        program.with_entry("other", program, {[*program.inputs][1]: "y"})
    with pytest.raises(TypeError, match="a loaded Program"):
        program.with_entry("other", file)
    state = program.new_state(batch=3)
    with pytest.raises(TypeError, match="item assignment"):
        state.buffers["h"] = 0
    with pytest.raises(ValueError, match="no entry 'main'"):
        state.run("main")
    with pytest.raises(ValueError, match="batch"):
        state.run("step", np.ones((2, 40), "f"))
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(state)
