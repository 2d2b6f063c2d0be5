"""Layers, models and references that the tests of blockwright.nn share."""

from collections import Counter

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import blockwright as bw
from blockwright.nn.dense import dense_weight

SHAPE, BLOCK = (22, 15), (4, 2)  # both edges have padding


def pattern(seed=0, density=0.5, shape=SHAPE, block=BLOCK):
    return bw.patterns.random(shape, block, density, seed=seed)


def sparse_layer(layout=None, **options):
    layout = pattern() if layout is None else layout
    return bw.nn.Linear(layout.shape[1], layout.shape[0], layout, **options)


def matrix(layer):
    """The layer's `values` as a dense float64 matrix."""
    return layer.layout.unpack(layer.values.detach().double())


def reference(layer, x):
    """What a layer without activation or weight normalisation gives, in float64."""
    return x.double() @ matrix(layer).T + (0 if layer.bias is None else layer.bias.double())


def assert_matches(actual, expected):
    """Compare with a float64 reference, at the tolerance of `actual`'s dtype."""
    torch.testing.assert_close(actual, expected.to(actual.dtype))


def is_input_major(values):
    return values.transpose(1, 2).is_contiguous()


def padding_of(layout):
    return ~layout.pack(torch.ones(layout.shape, dtype=torch.bool))


def make_sparse(model, within="", block=(4, 2)):
    """Halve the linear layers whose names contain `within`. Returns `model`."""
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.MultiheadAttention) and within in name:
            model.set_submodule(name, bw.nn.MultiheadAttention.from_dense(module))
    for seed, (name, module) in enumerate(list(model.named_modules())):
        if (weight := dense_weight(module)) is not None and within in name:
            layout = pattern(seed, shape=weight.shape, block=block)
            model.set_submodule(name, bw.nn.Linear.from_dense(module, layout))
    return model


def sparse_layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, bw.nn.Linear)}


def copy_as_dense(sparse, dense):
    """Give `dense`, the model that `sparse` was made from, its weights. Returns it in float64."""
    with torch.no_grad():
        for name, layer in sparse_layers(sparse).items():
            parent, _, child = name.rpartition(".")
            owner = dense.get_submodule(parent)
            if isinstance(owner, nn.MultiheadAttention) and child != "out_proj":
                weight = owner.in_proj_weight.chunk(3)["qkv".index(child[0])]
            else:
                weight = dense_weight(dense.get_submodule(name))
            weight.copy_(matrix(layer))
    return dense.double()


class Operators(TorchDispatchMode):
    """Counts the operators that run, and notes the shapes and largest storage they return."""

    def __init__(self):
        super().__init__()
        self.calls, self.shapes, self.largest_bytes = Counter(), set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls[str(func.overloadpacket)] += 1
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_nested:
                self.shapes.add(tuple(tensor.shape))
                self.largest_bytes = max(self.largest_bytes, tensor.untyped_storage().nbytes())
        return result


def tiny_transformer(family):
    """A random transformers model, the part of its names to make sparse, and its inputs."""
    import transformers as hf

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    inputs = {"input_ids": torch.arange(3, 13).view(2, 5)}
    if family == "bert":
        config = hf.BertConfig(**sizes, id2label={0: "bad", 1: "fair", 2: "good"})
        return hf.BertForSequenceClassification(config).eval(), "encoder", inputs
    if family == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)).eval(), "layers", inputs
    if family == "gpt2":
        config = hf.GPT2Config(
            vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=1
        )
        return hf.GPT2LMHeadModel(config).eval(), ".h.", inputs
    config = hf.T5Config(
        vocab_size=50, d_model=16, d_kv=6, d_ff=24, num_layers=1, num_heads=2, dropout_rate=0.0
    )
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :3]
    return hf.T5ForConditionalGeneration(config).eval(), "block", inputs
