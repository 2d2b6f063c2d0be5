import itertools

import pytest
import torch
from nn_helpers import assert_matches
from torch import nn

import blockwright as bw

OPTIONS = [
    {},
    {"bias": False},
    {"add_bias_kv": True},
    {"add_zero_attn": True},
    {"add_bias_kv": True, "add_zero_attn": True, "kdim": 5, "vdim": 7},
]
BATCH, HEADS, QUERIES, KEYS = 3, 2, 4, 6


def inputs(attention, batched=True):
    def sequence(length, width):
        shape = (BATCH, length) if attention.batch_first else (length, BATCH)
        return torch.randn(*(shape if batched else (length,)), width, dtype=torch.float64)

    return sequence(QUERIES, 8), sequence(KEYS, attention.kdim), sequence(KEYS, attention.vdim)


def masks(batched):
    batch = (BATCH,) if batched else ()
    padding = torch.rand(*batch, KEYS) < 0.3
    padding[..., 0] = False
    causal = torch.ones(QUERIES, KEYS, dtype=torch.bool).triu(1)
    scores = torch.randn(HEADS * (BATCH if batched else 1), QUERIES, KEYS, dtype=torch.float64)
    return [
        {},
        {"key_padding_mask": padding},
        {"attn_mask": causal},
        {"attn_mask": causal, "is_causal": True},
        {"attn_mask": causal, "is_causal": True, "key_padding_mask": padding},
        {"attn_mask": scores, "key_padding_mask": padding.double()},
    ]


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_option_gives_what_pytorch_gives(options, batch_first, batched):
    theirs = nn.MultiheadAttention(8, HEADS, 0.5, batch_first=batch_first, **options)
    for parameter in theirs.double().eval().parameters():
        nn.init.normal_(parameter)
    ours = bw.nn.MultiheadAttention.from_dense(theirs)
    args = [tensor.requires_grad_() for tensor in inputs(theirs, batched)]
    wanted = [{}, {"need_weights": False}, {"average_attn_weights": False}]
    for mask, weights in itertools.product(masks(batched), wanted):
        actual, expected = ours(*args, **mask, **weights), theirs(*args, **mask, **weights)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            torch.autograd.grad(actual[0].square().sum(), args),
            torch.autograd.grad(expected[0].square().sum(), args),
        )


@pytest.mark.parametrize("need_weights", [True, False])
def test_initialisation_and_dropout_follow_pytorch(need_weights):
    results = []
    for cls in (bw.nn.MultiheadAttention, nn.MultiheadAttention):
        torch.manual_seed(1)
        attention = cls(8, HEADS, 0.5, dtype=torch.float64)
        results.append(attention(*inputs(attention), need_weights=need_weights))
    torch.testing.assert_close(*results)


def test_from_dense_makes_independent_plain_layers_and_keeps_what_is_frozen():
    theirs = nn.MultiheadAttention(8, HEADS)
    theirs.in_proj_weight.requires_grad_(False)
    ours = bw.nn.MultiheadAttention.from_dense(theirs)
    assert {name: type(child) for name, child in ours.named_children()} == dict.fromkeys(
        ["q_proj", "k_proj", "v_proj", "out_proj"], nn.Linear
    )
    assert [child.weight.requires_grad for child in ours.children()] == [False] * 3 + [True]
    parameters = [*ours.parameters(), *theirs.parameters()]
    assert len({p.untyped_storage().data_ptr() for p in parameters}) == len(parameters)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_nested_self_attention():
    theirs = nn.MultiheadAttention(8, HEADS, batch_first=True).eval()
    ours = bw.nn.MultiheadAttention.from_dense(theirs)
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(5, 8)])
    (actual, weights), (expected, expected_weights) = ours(x, x, x), theirs(x, x, x)
    assert_matches(actual.to_padded_tensor(0.0), expected.to_padded_tensor(0.0))
    assert_matches(weights, expected_weights)
    with pytest.raises(ValueError, match="without masks"):
        ours(x, x, x, attn_mask=torch.zeros(5, 5))


def test_bad_arguments_are_named():
    attention = bw.nn.MultiheadAttention(8, HEADS, dtype=torch.float64)
    query, key, value = inputs(attention)
    with pytest.raises(ValueError, match="got 8 and 3"):
        bw.nn.MultiheadAttention(8, 3)
    with pytest.raises(TypeError, match="ReLU"):
        bw.nn.MultiheadAttention.from_dense(nn.ReLU())
    with pytest.raises(ValueError, match=r"got \[4, 1, 8\], \[6, 3, 8\]"):
        attention(query[:, :1], key, value)
    with pytest.raises(ValueError, match=r"attn_mask must have shape \(4, 6\)"):
        attention(query, key, value, attn_mask=torch.zeros(1, 6))
    with pytest.raises(TypeError, match=r"key_padding_mask.*int64"):
        attention(query, key, value, torch.zeros(3, 6, dtype=torch.int64))
    with pytest.raises(ValueError, match="is_causal"):
        attention(query, key, value, is_causal=True)
