"""Models that read their layers' `.weight` must still run the sparse operator, and only that."""

import copy

import pytest
import torch
import transformers
from prune.helpers import masked, matrix, sparse_layers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import blockwright as bw

# No activation in these tests has as many elements as a weight: they have 2 x 5 tokens.
WIDTH, HIDDEN = 48, 80


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sparse_calls = 0
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.sparse_calls += func.overloadpacket is torch.ops.blockwright.linear
        self.shapes.update(t.shape for t in tree_leaves(result) if isinstance(t, torch.Tensor))
        return result


def attention(**options):
    model = nn.MultiheadAttention(WIDTH, 4, **options)
    inputs = [torch.randn(2, 5, size) for size in (WIDTH, model.kdim, model.vdim)]
    return model, dict(zip(("query", "key", "value"), inputs, strict=True)), 4


def encoder_layer(**options):
    model = nn.TransformerEncoderLayer(WIDTH, 4, HIDDEN, dropout=0.0, **options)
    return model, {"src": torch.randn(2, 5, WIDTH)}, 6


def encoder():
    layer, inputs, _ = encoder_layer(batch_first=True)
    return nn.TransformerEncoder(layer, 2), inputs, 12


def t5(feed_forward, layers):
    config = transformers.T5Config(
        vocab_size=20,
        d_model=WIDTH,
        d_kv=12,
        d_ff=HIDDEN,
        num_layers=1,
        num_heads=4,
        dropout_rate=0.0,
        feed_forward_proj=feed_forward,
    )
    inputs = {
        "input_ids": torch.randint(20, (2, 5)),
        "decoder_input_ids": torch.randint(20, (2, 5)),
    }
    return transformers.T5ForConditionalGeneration(config), inputs, layers


def gpt2():
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=20, n_embd=WIDTH, n_inner=HIDDEN, n_layer=1, n_head=4, **dropouts
    )
    return transformers.GPT2LMHeadModel(config), {"input_ids": torch.randint(20, (2, 5))}, 4


MODELS = {
    "attention": lambda: attention(batch_first=True),
    "attention with other key sizes": lambda: attention(kdim=24, vdim=40, bias=False),
    "encoder layer": lambda: encoder_layer(batch_first=True),
    "encoder layer, length first": lambda: encoder_layer(norm_first=True, activation="gelu"),
    "encoder": encoder,
    "t5": lambda: t5("relu", 16),
    "gated t5": lambda: t5("gated-gelu", 18),
    "gpt2": gpt2,
}


def run(model, inputs):
    output = model(**inputs)
    return output if isinstance(output, torch.Tensor) else output[0]


@pytest.mark.parametrize("mode", ["train", "eval", "no_grad", "inference_mode"])
@pytest.mark.parametrize("name", MODELS)
def test_every_layer_runs_sparse_and_equals_the_masked_dense_model(name, mode):
    dense, inputs, layer_count = MODELS[name]()
    dense.train(mode == "train")
    model = bw.sparsify(copy.deepcopy(dense), 0.5)
    assert len(sparse_layers(model)) == layer_count
    context = getattr(torch, mode, torch.enable_grad)
    with context(), Recorder() as recorder:
        output = run(model, inputs)
        assert recorder.sparse_calls == layer_count
        if mode == "train":
            output.square().sum().backward()
    weights = {layer.layout.shape for layer in sparse_layers(model).values()} | {(3 * WIDTH, WIDTH)}
    assert recorder.shapes.isdisjoint(weights | {shape[::-1] for shape in weights})
    torch.testing.assert_close(output, run(masked(dense, model), inputs))
    # A dispatch mode can itself turn PyTorch's fused paths off, so also run without one.
    with context():
        torch.testing.assert_close(run(model, inputs), output)


@pytest.mark.parametrize("name", MODELS)
def test_gradients_equal_those_of_the_masked_dense_model(name):
    dense, inputs, _ = MODELS[name]()
    dense.double()
    inputs = {key: x.double() if x.is_floating_point() else x for key, x in inputs.items()}
    model = bw.sparsify(copy.deepcopy(dense), 0.5)
    reference = masked(dense, model)
    for module in (model, reference):
        run(module, inputs).sin().sum().backward()
        for parameter in module.parameters():
            parameter.data.copy_(parameter.grad)
    # With gradients in place of weights, masking again leaves just those of the kept blocks.
    expected = bw.sparsify(masked(reference, model), 0)
    for layer_name, layer in sparse_layers(model).items():
        assert matrix(layer).any()
        torch.testing.assert_close(matrix(layer), matrix(expected.get_submodule(layer_name)))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("include", [None, "layers.1", "layers.1.linear2"])
def test_a_padded_encoder_works_whichever_layers_are_sparse(include, calibrated):
    dense, inputs, _ = encoder()
    padding = inputs["src_key_padding_mask"] = torch.arange(5) >= torch.tensor([[5], [2]])
    calibration = [inputs] if calibrated else None
    model = bw.sparsify(dense.eval(), 0.5, include=include, calibration=calibration)
    with torch.no_grad():
        fast = model(**inputs)
    torch.testing.assert_close(fast[~padding], model(**inputs)[~padding])
