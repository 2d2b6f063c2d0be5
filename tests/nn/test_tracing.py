import pytest
import torch
import torch.nn.functional as F
from nn_helpers import (
    assert_matches,
    make_sparse,
    pattern,
    reference,
    sparse_layer,
    sparse_layers,
    tiny_transformer,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

import blockwright as bw

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def two_layers():
    second = bw.nn.weight_norm(sparse_layer(pattern(shape=(15, 22))))
    return nn.Sequential(sparse_layer(activation="gelu"), second)


def output_and_gradients(module, x):
    y = module(x)
    return y, torch.autograd.grad(y.square().sum(), list(module.parameters()))


def sparse_calls(graph):
    return sum(str(node.target).startswith("blockwright.linear.") for node in graph.nodes)


def test_new_patterns_cost_one_recompilation_in_all():
    model, x = two_layers(), torch.randn(3, 15)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    compiled(x)
    bw.set_layout(model[0], pattern(1))
    assert_matches(compiled(x), model(x))
    assert counter.frame_count == 1
    for seed in range(10):
        layer = model[seed % 2]
        bw.set_layout(layer, pattern(seed, 0.9 - 0.07 * seed, layer.layout.shape))
        torch.testing.assert_close(
            output_and_gradients(compiled, x), output_and_gradients(model, x)
        )
    assert counter.frame_count == 2


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_sparse_operator_and_leaves_the_model_usable(strict):
    model, x = two_layers(), torch.randn(3, 15)
    bw.set_layout(model[0], pattern(1, 0.3))
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(model, (x,), dynamic_shapes=(rows,), strict=strict)
    assert sparse_calls(program.graph) == 2
    x = torch.randn(7, 15)
    assert_matches(program.module()(x), model(x))


@torch.no_grad()
def test_an_encoder_layer_compiles_and_exports():
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
    model, x = make_sparse(layer).eval(), torch.randn(2, 5, 16)
    assert_matches(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
    program = torch.export.export(model, (x,))
    assert sparse_calls(program.graph) == 6
    assert_matches(program.module()(x), model(x))


@torch.no_grad()
def test_t5_compiles_and_exports():
    model, within, inputs = tiny_transformer("t5")
    encoder, ids = make_sparse(model, within).encoder, inputs["input_ids"]
    compiled = torch.compile(encoder, fullgraph=True, backend="eager")
    assert_matches(compiled(ids)[0], encoder(ids)[0])
    assert sparse_calls(torch.export.export(encoder, (ids,)).graph) == len(sparse_layers(encoder))


def test_the_stand_in_under_the_compiler():
    layer, x = sparse_layer(), torch.randn(3, 15)

    def functional(x):
        return F.linear(x.to(layer.weight.dtype), layer.weight, layer.bias)

    compiled = torch.compile(functional, fullgraph=True, backend="eager")
    assert_matches(compiled(x), reference(layer, x))
    with pytest.raises(RuntimeError, match="not stored as a dense tensor"):
        torch.compile(lambda x: x @ layer.weight.T, backend="eager")(x)


def test_meta_and_fake_layers_give_shapes():
    layer = bw.nn.weight_norm(sparse_layer(device="meta"))
    assert layer(torch.empty(2, 3, 15, device="meta")).shape == (2, 3, 22)
    layout = pattern()
    with FakeTensorMode():
        assert sparse_layer(layout)(torch.empty(3, 15)).shape == (3, 22)
