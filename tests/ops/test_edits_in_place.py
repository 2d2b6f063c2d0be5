"""Autograd lets a result be edited in place only if it is not a view made inside the operator."""

from contextlib import nullcontext

import pytest
import torch

import blockwright as bw

LAYOUT = bw.patterns.random((32, 32), (16, 1), 0.5, seed=0)
MASK = bw.Mask.from_dense(torch.ones(32, 32, dtype=torch.bool).tril(), block=16)


def convolution(cls, kernel):
    layer = cls(32, 32, kernel, LAYOUT)
    return lambda x: layer(x.movedim(-1, 1))


def with_heads(function):
    return lambda x: function(x.transpose(1, 2))


def weights_of(q):
    return bw.attention_softmax(bw.attention_scores(q, q, MASK), MASK)


OPERATORS = {
    "linear": lambda: bw.nn.Linear(32, 32, LAYOUT),
    "sampled": lambda: lambda x: bw.sampled_matmul(x[0, :, 0], x[1, :, 0], LAYOUT),
    "pointwise": lambda: convolution(bw.nn.Conv2d, 1),
    "convolution": lambda: convolution(bw.nn.Conv2d, 3),
    "transposed": lambda: convolution(bw.nn.ConvTranspose2d, 3),
    "attention": lambda: with_heads(lambda q: bw.attention(q, q, q, MASK)),
    "scores": lambda: with_heads(lambda q: bw.attention_scores(q, q, MASK)),
    "softmax": lambda: with_heads(weights_of),
    "values": lambda: with_heads(lambda q: bw.attention_values(weights_of(q), q, MASK)),
    "experts": lambda: bw.nn.MixtureOfExperts(32, 32, 4),
}
SAVE_THEIR_RESULT = "attention", "softmax"


@pytest.mark.parametrize("observer", [nullcontext, torch.profiler.profile])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_result_can_be_edited_in_place(name, observer):
    torch.manual_seed(0)
    operator, x = OPERATORS[name](), torch.randn(2, 32, 3, 32, requires_grad=True)
    with observer():
        edited, copied = operator(x).relu_(), operator(x).relu()
    assert torch.equal(edited, copied)
    if name not in SAVE_THEIR_RESULT:  # which, as in PyTorch's own, cannot then be differentiated
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (edited, copied)))
