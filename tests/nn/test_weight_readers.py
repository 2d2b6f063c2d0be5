"""Modules that read a child's `.weight` must still run the sparse kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from nn_helpers import (
    Operators,
    assert_matches,
    copy_as_dense,
    make_sparse,
    matrix,
    reference,
    sparse_layer,
    sparse_layers,
    tiny_transformer,
)
from torch import nn

import blockwright as bw

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

PADDING = torch.arange(5) >= torch.tensor([[5], [3]])


def encoder_layer():
    return nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)


def run_checked(model, training, call):
    """The result of `call`, during which each sparse layer ran once and no matrix was built."""
    layers = sparse_layers(model.train(training)).values()
    with Operators() as recorder, torch.set_grad_enabled(training):
        output = call()
        assert recorder.calls["blockwright.linear"] == len(layers)
        if training:
            output.square().sum().backward()
            assert all(layer.values.grad.any() for layer in layers)
    shapes = {layer.layout.shape for layer in layers}
    assert not recorder.shapes & (shapes | {shape[::-1] for shape in shapes})
    return output


def test_the_stand_in_describes_the_weight_and_multiplies_sparsely():
    layer, x = sparse_layer(dtype=torch.float64, activation="relu"), torch.randn(3, 15).double()
    weight = layer.weight
    assert isinstance(weight, torch.Tensor)
    assert (weight.shape, weight.dtype, weight.device) == ((22, 15), x.dtype, x.device)
    assert "shape=(22, 15)" in repr(weight)
    assert_matches(F.linear(x, weight, bias=layer.bias), reference(layer, x))
    assert torch.equal(weight.to_dense(), matrix(layer))


@pytest.mark.parametrize(
    "use", [lambda w: w * 2, lambda w: w.T, lambda w: w[0], lambda w: w.data.zero_(), nn.init.eye_]
)
def test_the_stand_in_refuses_dense_arithmetic(use):
    with pytest.raises(RuntimeError, match=r"layer\.weight\.to_dense\(\)"):
        use(sparse_layer().weight)


def test_pytorch_attention_with_a_sparse_child_says_what_to_do():
    attention, x = make_sparse(nn.MultiheadAttention(16, 2), "out_proj"), torch.randn(5, 16)
    with pytest.raises(TypeError, match=r"MultiheadAttention\.from_dense"):
        attention(x, x, x)
    ours = bw.nn.MultiheadAttention.from_dense(attention)
    assert torch.equal(ours.out_proj(x), attention.out_proj(x))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("within", ["", "linear", "self_attn"])
def test_encoder_layer(within, training):
    dense, x = encoder_layer(), torch.randn(2, 5, 16)
    model = make_sparse(copy.deepcopy(dense), within)
    output = run_checked(model, training, lambda: model(x, src_key_padding_mask=PADDING))
    assert_matches(output, copy_as_dense(model, dense)(x.double(), src_key_padding_mask=PADDING))


# With a dense first layer, the encoder hands nested tensors to the second.
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("within", ["", "0.linear1", "layers.1", "1.linear1"])
def test_encoder(within, training):
    dense, x = nn.TransformerEncoder(encoder_layer(), 2), torch.randn(2, 5, 16)
    model = make_sparse(copy.deepcopy(dense), within).train(training)
    with torch.set_grad_enabled(training):
        output = model(x, src_key_padding_mask=PADDING)
    expected = copy_as_dense(model, dense)(x.double(), src_key_padding_mask=PADDING)
    assert_matches(output[~PADDING], expected[~PADDING])


@pytest.mark.parametrize("training", [False, True])
def test_whole_transformer(training):
    dense = nn.Transformer(16, 2, 1, 1, 24, dropout=0.0, batch_first=True)
    model = make_sparse(copy.deepcopy(dense))
    source, target = torch.randn(2, 5, 16), torch.randn(2, 3, 16)
    options = {
        "tgt_mask": torch.ones(3, 3, dtype=torch.bool).triu(1),
        "src_key_padding_mask": PADDING,
        "memory_key_padding_mask": PADDING,
    }
    output = run_checked(model, training, lambda: model(source, target, **options))
    assert_matches(output, copy_as_dense(model, dense)(source.double(), target.double(), **options))


@pytest.mark.parametrize("training", [False, True])
def test_t5(training):
    dense, within, inputs = tiny_transformer("t5")
    model = make_sparse(copy.deepcopy(dense), within)
    output = run_checked(model, training, lambda: model(**inputs).logits)
    assert_matches(output, copy_as_dense(model, dense)(**inputs).logits)


def test_t5_casts_to_a_sparse_layer_kept_in_fp32():
    model, within, _ = tiny_transformer("t5")
    block = make_sparse(model, within).encoder.block[0].layer[1].DenseReluDense.half()
    block.wo.float()
    x = torch.randn(3, 16).half()
    assert_matches(block(x), reference(block.wo, block.wi(x).relu()))
