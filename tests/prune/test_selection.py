import copy
import json
from collections import OrderedDict

import pytest
import torch
import transformers
from prune.helpers import mlp, notes, sparse_layers
from torch import nn
from torch.nn.utils import parametrizations

import blockwright as bw

PRUNED = "pruned by magnitude"


def beside_a_plain_layer(layer):
    return nn.ModuleDict({"odd": layer, "plain": nn.Linear(16, 16), "norm": nn.LayerNorm(16)})


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)


def altered(change, layer=None):
    layer = layer or nn.Linear(16, 16)
    change(layer)
    return layer


def ignore(*_):
    return None


ODD_LAYERS = [
    ("has its own forward", lambda: Doubled(16, 16)),
    ("has its own forward", lambda: SelfAttention(16, 2)),
    ("has its own forward", lambda: altered(lambda m: setattr(m, "forward", torch.relu))),
    ("has hooks", lambda: altered(lambda m: m.register_forward_hook(ignore))),
    ("has hooks", lambda: altered(lambda m: m.register_forward_pre_hook(ignore))),
    ("has hooks", lambda: altered(lambda m: m.register_full_backward_hook(ignore))),
    ("has hooks", lambda: altered(lambda m: m.weight.register_hook(ignore))),
    (
        "has hooks",
        lambda: altered(lambda m: m.register_forward_hook(ignore), nn.MultiheadAttention(16, 2)),
    ),
    ("has a parametrization", lambda: parametrizations.weight_norm(nn.Linear(16, 16))),
    ("has no weights yet", lambda: nn.LazyLinear(16)),
    ("has no weights yet", lambda: nn.Linear(16, 16, device="meta")),
    ("has weights in torch.complex64", lambda: nn.Linear(16, 16, dtype=torch.complex64)),
    (
        "holds other tensors than a weight and a bias",
        lambda: altered(lambda m: m.register_buffer("scale", torch.ones(1))),
    ),
    ("already sparse", lambda: bw.nn.Linear(16, 16, bw.patterns.random((16, 16), 4, 0.5, seed=0))),
]


@pytest.mark.parametrize("include", [None, "*"])
@pytest.mark.parametrize(("reason", "make"), ODD_LAYERS)
def test_layers_that_cannot_be_replaced_stay_and_say_why(reason, make, include):
    layer = make()
    model = bw.sparsify(beside_a_plain_layer(layer), 0.5, include=include)
    assert model["odd"] is layer
    assert notes(model) == {"odd": reason, "plain": PRUNED}


def test_a_subclass_that_only_initialises_is_pruned():
    class Zeroed(nn.Linear):
        def reset_parameters(self):
            nn.init.zeros_(self.weight)
            nn.init.zeros_(self.bias)

    assert notes(bw.sparsify(beside_a_plain_layer(Zeroed(16, 16)), 0.5))["odd"] == PRUNED


def test_a_layer_with_two_names_stays_one_layer():
    shared = nn.Linear(16, 16)
    model = nn.Sequential(shared, nn.Sequential(shared), nn.Linear(16, 16), nn.Linear(16, 2))
    assert notes(bw.sparsify(copy.deepcopy(model), 0.5, exclude="1.0"))["0"] == "excluded"
    bw.sparsify(model, 0.5)
    assert isinstance(model[0], bw.nn.Linear)
    assert model[0] is model[1][0]


@pytest.mark.parametrize("tie", [lambda weight: weight, lambda weight: nn.Parameter(weight.T)])
def test_tied_weights_stay_dense_unless_included(tie):
    model = mlp(16, 16, 16, 16, 2)
    model[2].weight = tie(model[0].weight)
    original = model[0].weight.detach().clone()
    bw.sparsify(model, 0.5)
    assert notes(model) == {
        "0": "tied weights",
        "2": "tied weights",
        "4": PRUNED,
        "6": "output head",
    }
    bw.sparsify(model, 0.5, include=["2", "6"])
    assert list(sparse_layers(model)) == ["2", "4", "6"]
    assert torch.equal(model[0].weight, original)


def test_tied_attention_stays_as_it_is():
    first, second = nn.MultiheadAttention(16, 2), nn.MultiheadAttention(16, 2)
    second.in_proj_weight = first.in_proj_weight
    model = bw.sparsify(beside_a_plain_layer(nn.ModuleList([first, second])), 0.5)
    assert list(model["odd"]) == [first, second]
    assert notes(model) == {"odd.0": "tied weights", "odd.1": "tied weights", "plain": PRUNED}


def test_patterns_match_layers_and_their_parents_and_exclude_wins():
    model = nn.Sequential(OrderedDict(a=mlp(8, 8, 8), ab=mlp(8, 8, 8), b=mlp(8, 8, 8)))
    bw.sparsify(model, 0.5, include=iter(["a", "*b.2"]), exclude="ab")
    assert notes(model) == {
        "a.0": PRUNED,
        "a.2": PRUNED,
        "ab.0": "excluded",
        "ab.2": "excluded",
        "b.0": "not included",
        "b.2": PRUNED,
    }


def test_attention_is_replaced_only_if_a_projection_is_pruned():
    model = nn.TransformerEncoderLayer(16, 2, 32)
    attention = model.self_attn
    bw.sparsify(model, 0.5, exclude="self_attn")
    assert model.self_attn is attention
    assert notes(model) == {"self_attn": "excluded", "linear1": PRUNED, "linear2": PRUNED}
    bw.sparsify(model, 0.5, include="*.v_proj")
    assert list(sparse_layers(model)) == ["self_attn.v_proj", "linear1", "linear2"]


def test_a_second_call_says_why_nothing_is_left():
    model = bw.sparsify(mlp(8, 16, 2), 0.5)
    with pytest.raises(ValueError, match=r"already sparse: 1, output head: 1.*include"):
        bw.sparsify(model, 0.8)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("task", ["ForSequenceClassification", "ForMaskedLM", "Model"])
def test_only_the_encoder_of_a_transformers_model_is_pruned(task, wrapped):
    config = transformers.BertConfig(
        vocab_size=32,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    model = getattr(transformers, f"Bert{task}")(config)
    bw.sparsify(nn.ModuleList([model]) if wrapped else model, 0.5)
    assert len(sparse_layers(model)) == 6
    for name, note in notes(model).items():
        assert note in ([PRUNED] if "encoder" in name else ["output head", "tied weights"])


def test_the_report_counts_weights_and_not_edge_padding():
    model = mlp(10, 20, 2)
    assert set(notes(model).values()) == {"not pruned"}
    layer = bw.sparsify(model, 0.5, block=(16, 3))[0]
    kept = int(layer.layout.unpack(torch.ones_like(layer.values)).sum())
    report = bw.sparsity_report(copy.deepcopy(model))
    assert [(r.block, r.weights, r.kept_weights) for r in report.layers] == [
        ((16, 3), 200, kept),
        (None, 40, 40),
    ]
    assert report.sparsity == pytest.approx((200 - kept) / 240)
    assert json.loads(json.dumps(report.to_dict()))["layers"][1]["note"] == "output head"
    _, first, second, total = str(report).splitlines()
    assert first.split()[:4] == ["0", "200", "16x3", f"{1 - kept / 200:.1%}"]
    assert second.split() == ["2", "40", "dense", "0.0%", "output", "head"]
    assert total.startswith("1 of 2 layers are sparse")


def test_the_report_takes_any_module_and_nothing_else():
    shares, rows = ("sparsity", "model_sparsity", "model_weights"), ("layers", "other_parameters")
    empty = dict.fromkeys(shares, 0) | {name: [] for name in rows}
    assert bw.sparsity_report(nn.ReLU()).to_dict() == empty
    with pytest.raises(TypeError, match="got str"):
        bw.sparsity_report("model")
