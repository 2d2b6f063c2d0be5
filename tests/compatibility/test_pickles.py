"""Objects that commit 07480e3 pickled still load, and compute what they did then.

The file maps a name to a pickle, with either the arguments of a call and its result, or the name of
a method and its result, or nothing. It is never written again: a later release adds its own.
"""

import gzip
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import blockwright as bw

CASES = pickle.loads(gzip.decompress(Path(__file__).with_name("release_1.pickle.gz").read_bytes()))


def unpickle(name):
    return pickle.loads(CASES[name][0])


@pytest.mark.parametrize("name", [name for name in CASES if isinstance(CASES[name][1], tuple)])
def test_a_layer_or_program_gives_the_result_that_it_gave(name):
    _, arguments, expected = CASES[name]
    with torch.no_grad():
        found = unpickle(name)(*arguments)
    found = dict(found) if isinstance(expected, dict) else found
    # Another CPU sums in another order.
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in CASES if isinstance(CASES[name][1], str)])
def test_a_value_holds_what_it_held(name):
    _, method, expected = CASES[name]
    found = getattr(unpickle(name), method)()
    # A later release may add keys.
    found = {key: found[key] for key in expected} if isinstance(expected, dict) else found
    np.testing.assert_equal(found, expected)


def test_a_sparse_layer_trains_and_changes_its_layout():
    layer, (x,) = unpickle("Linear"), CASES["Linear"][1]
    layer(x).sum().backward()
    assert layer.values.grad.any()
    bw.set_layout(layer, bw.patterns.dense((32, 16), (16, 1)))
    torch.testing.assert_close(layer(x), CASES["Linear"][2])


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "MovingAverage"])
def test_an_optimiser_takes_its_next_step(name):
    layer, optimizer = unpickle(name)
    layer.values.data += 1

    def state():
        return [x.clone() for x in optimizer.state[layer.values].values() if torch.is_tensor(x)]

    before = state()
    layer(torch.ones(2, 16)).sum().backward()
    optimizer.step()
    assert not all(map(torch.equal, before, state()))


@pytest.mark.parametrize("name", ["GradualPruner", "Regrower", "HardConcreteGates"])
def test_a_pruner_finishes_its_work(name):
    model, pruner = unpickle(name)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(4):
        model(torch.ones(2, 16)).sum().backward()
        optimizer.step()
        if name != "HardConcreteGates":
            pruner.step(optimizer)
    pruner.finish(optimizer)
    assert isinstance(model[0], bw.nn.Linear)
    assert (bw.sparsity_report(model).sparsity > 0) == (name != "HardConcreteGates")


def test_what_calls_returned_reads_as_it_did():
    assert unpickle("export report").signature.endswith("(output_0: float32[batch, 3])")
    assert unpickle("counters").requests == 1
    assert str(unpickle("types")["input"]) == "float32[batch, 16]"
    assert "linear" in unpickle("profile").table()
    assert unpickle("KeyValueCache").length == 2
    assert unpickle("statistics")["forward"].values == 48
    assert str(unpickle("errors")[1]) == "layer 'a' failed: b"


def test_every_public_function_and_class_is_found_by_its_old_path():
    found = unpickle("functions")
    assert {bw.matmul, bw.save, bw.set_attention, bw.nn.Linear} <= set(found)


def test_a_new_process_finds_the_old_paths_without_pytorch():
    script = (
        "import pickle, sys; print(pickle.load(sys.stdin.buffer).shape, 'torch' in sys.modules)"
    )
    pickled = CASES["PackedLinear sparse int8"][0]
    done = subprocess.run([sys.executable, "-c", script], input=pickled, capture_output=True)
    assert done.stdout.decode().strip() == "(32, 16) False", done.stderr
