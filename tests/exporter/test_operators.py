"""Each group of PyTorch's operators, exported once and run at several sizes."""

import pytest
import torch
import torch.nn.functional as F
from programs import Lambda, assert_agrees, exported, operators
from torch import nn
from torch._higher_order_ops import while_loop
from torch.export import Dim
from versions import needs_torch_2_13

import blockwright as bw


def assign_parts(x):
    y = x.clone()
    y[:, 0] = 3
    y[:, :, 1:4] = x[:, :, 2:5] * 2
    y[..., ::3] += 1
    y[y > 1] = -1
    return y


def ints(x):
    return (x * 8).round().long()


ON_ROWS = {
    "arithmetic": lambda x: (
        x + 1, 2 - x, torch.add(x, x[:1], alpha=3), x / (x.abs() + 1), -x, x**2, x.abs() ** 1.7,
        2**x, x.clamp(-0.5, 0.2), torch.maximum(x, x[..., :1]), x.sign(), (x * x + 1).rsqrt(),
    ),
    "functions": lambda x: (
        x.exp(), x.expm1(), x.abs().log(), x.abs().log1p(), x.abs().log2(), (x * 50).sin(), x.cos(),
        x.tanh(), x.erf(), x.sigmoid(), (x * 4).floor(), (x * 4).ceil(), (x * 4).trunc(),
    ),
    "activations": lambda x: (
        F.relu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.leaky_relu(x), F.elu(x),
        F.hardswish(x), F.softplus(x), F.mish(x), F.relu6(x * 9), F.dropout(x, 0.5, False),
    ),
    "integers": lambda x: (
        ints(x) // 3, ints(x) % -3, torch.div(ints(x), 3, rounding_mode="trunc"),
        torch.fmod(ints(x), 5), ints(x) & 6, ~ints(x), ints(x).int() + 1, ints(x) / 4,
        ints(x).to(torch.uint8) * 7, ints(x).to(torch.int8) > 2, ints(x).cumsum(1),
    ),
    "logic": lambda x: (
        x > 0, (x <= 0.5) & (x != 0), (x < 0) ^ (x > -1), torch.where(x > 0, x, 2),
        (x > 0) + (x < 1),
        x.masked_fill(x < 0, -torch.inf), (x / (x > 0)).isinf(), (x > 1).any(1), (x > -3).all(),
        ints(x) > 0.5, x.log().isnan(), x.tril(), x.triu(1),
    ),
    "reductions": lambda x: (
        x.sum(), x.mean(1), x.sum((0, 2), keepdim=True), x.amax(-1), x.amin(0), *x.max(1),
        x.argmin(), x.var(-1), x.std((1, 2)), x.norm(dim=1), x.cumsum(0), x[..., :3].prod(-1),
        x.logsumexp(-1), (x > 0).sum(1), F.adaptive_avg_pool1d(x.mT, 1),
        F.adaptive_max_pool1d(x, 4),
    ),
    "normalisations": lambda x: (
        x.softmax(-1), x.softmax(1), x.log_softmax(-1), F.layer_norm(x, (37,)),
        F.normalize(x, dim=-1),
        F.rms_norm(x, (37,)), F.group_norm(x.mT, 1), x / x.shape[1] ** 0.5,
    ),
    "shapes": lambda x: (
        x, x.permute(2, 0, 1), x.mT.flatten(1), x[:, -1], x[:, 1:], x[:, -2:],
        x[..., 1::5], x[:, :3],
        x.flip(1, 2), torch.cat([x, x * 2], 1), torch.stack([x, -x], -1), x.repeat(2, 1, 2),
        x[:, :1].expand(-1, 5, -1), F.pad(x, (2, -3, 1, 0), value=7), *x.split(20, -1),
        assign_parts(x), x.new_ones(x.shape[1], 2), torch.arange(2, x.shape[1] * 3, 3),
        x.roll(2, -1),
    ),
    "indexing": lambda x: (
        x[:, :, torch.tensor([3, -1, 3])], x.gather(2, x.argmax(2, keepdim=True)),
        x[torch.arange(x.shape[0]), x[:, :, 0].argmax(1)], x.index_select(2, torch.tensor([5, 0])),
        x[torch.tensor([[0], [-1]]), :, torch.tensor([1, 2])],
    ),
    "products": lambda x: (
        x @ x.mT, x.mT @ x, x[0] @ x[0, 0], torch.einsum("bij,bkj->bki", x, x), x[0, 0] @ x.mT,
        bw.matmul(x, x.mT, alpha=2.0), torch.addmm(x[0, :, :1], x[0], x[0].T, beta=2, alpha=3),
    ),
}  # fmt: skip


@pytest.mark.parametrize("group", ON_ROWS)
def test_operators_on_rows(group, tmp_path):
    torch.manual_seed(0)
    program = exported(tmp_path, ON_ROWS[group], torch.randn(3, 6, 37))
    least = {name: low for name, (low, _) in program._definition.ranges.items()}
    for batch, length in ((least["batch"], max(least["length"], 4)), (2, 70)):
        assert_agrees(program, ON_ROWS[group], torch.randn(batch, length, 37))


def test_large_operands_are_shared_among_threads(tmp_path):
    def model(x):
        return x * 2, x.softmax(-1), x.sum(), x.T.contiguous(), x[:2] @ x[:3].T

    program = exported(tmp_path, model, torch.randn(5, 9))
    assert_agrees(program, model, torch.randn(7, 40_001))
    assert_agrees(program, model, torch.randn(5003, 35))


IMAGES = {
    "plain": lambda: nn.Sequential(nn.Conv2d(6, 40, 3, padding=1), nn.BatchNorm2d(40), nn.ReLU()),
    "strided": lambda: nn.Conv2d(6, 7, (2, 5), (3, 2), (0, 2), (2, 1), bias=False),
    "dilated": lambda: nn.Conv2d(6, 33, 3, padding="same", dilation=2),
    "grouped": lambda: nn.Sequential(nn.Conv2d(6, 8, 3, groups=2), nn.Conv2d(8, 8, 3, 2, groups=8)),
    "1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(6, 5, 4, 2, 1), nn.MaxPool1d(2)),
    "max": lambda: nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=True)),
    "average": lambda: nn.Sequential(
        nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.AvgPool2d(3, 2, 1, ceil_mode=True)
    ),
    "adaptive": lambda: nn.Sequential(nn.AdaptiveAvgPool2d((4, 5)), nn.AdaptiveAvgPool2d(2)),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images(name, tmp_path):
    torch.manual_seed(0)
    model = IMAGES[name]()
    model(torch.randn(4, 6, 13, 18) + 1)  # so that batch norm has statistics
    program = exported(tmp_path, model, torch.randn(1, 6, 13, 18))
    assert model.training
    assert_agrees(program, model, torch.randn(5, 6, 13, 18))
    if name == "plain":
        assert operators(program) == ["transpose", "pad", "conv", "transpose"]


@needs_torch_2_13
def test_an_image_may_vary_in_size(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
    sides = [{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
    program = exported(tmp_path, model, torch.randn(1, 3, 20, 24), dynamic_shapes=sides)
    assert_agrees(program, model, torch.randn(1, 3, 31, 17))


@pytest.mark.parametrize("block", [(16, 1), (32, 32), (1, 1), (5, 3)])
def test_sparse_layers_take_their_whole_epilogue(block, tmp_path):
    torch.manual_seed(0)
    layer = bw.nn.Linear(70, 70, bw.patterns.random((70, 70), block, 0.4, seed=0))
    model = Lambda(lambda x, layer: F.gelu(layer(x) * 0.5 + x), layer=layer)
    program = exported(tmp_path, model, torch.randn(4, 70))
    assert operators(program) == ["linear"]
    for rows in (1, 3, 50):
        assert_agrees(program, model, torch.randn(rows, 70))


@pytest.mark.parametrize("size", [8, 300])
def test_dense_attention(size, tmp_path):
    def model(q, k, keep):
        attend, bias = F.scaled_dot_product_attention, q[..., :1] * k[:, :1, None, :, 0]
        some = (bias[:, :1] > 0) & keep[:, None, None]
        return (
            attend(q, k, k, enable_gqa=True),
            attend(q, k, k[..., :5], is_causal=True, scale=0.3, enable_gqa=True),
            *(attend(q, k, k, mask, enable_gqa=True) for mask in (keep[:, None, None], some, bias)),
            attend(q[:, 0], k[:, 0], k[:, 1]),
        )

    def inputs(batch, queries, keys):
        q, k = torch.randn(batch, 4, queries, size) / 2, torch.randn(batch, 2, keys, size) / 2
        return q, k, torch.rand(batch, keys) < 0.7

    torch.manual_seed(0)
    shapes = [{0: Dim.AUTO, axis: Dim.AUTO} for axis in (2, 2, 1)]
    program = exported(tmp_path, model, *inputs(2, 5, 7), dynamic_shapes=shapes)
    for sizes in ((1, 1, 9), (3, 70, 131)):
        assert_agrees(program, model, *inputs(*sizes))


def test_sparse_attention_with_every_option(tmp_path):
    mask = bw.masks.sliding_window(200, 40, block=16)

    def model(q, keep):
        slopes = torch.tensor([0.1, 0.02], dtype=q.dtype)
        options = {"key_mask": keep, "alibi_slopes": slopes, "softcap": 3.0, "return_lse": True}
        last = bw.attention(q[:, :, -1:], q, q, mask, q_offset=q.shape[2] - 1)
        return *bw.attention(q, q, q * 2, mask, q_offset=0, **options), last

    def inputs(batch, length):
        return torch.randn(batch, 2, length, 24), torch.rand(batch, length) < 0.8

    torch.manual_seed(0)
    shapes = [{0: Dim.AUTO, axis: Dim.AUTO} for axis in (2, 1)]
    program = exported(tmp_path, model, *inputs(2, 50), dynamic_shapes=shapes)
    assert_agrees(program, model, *inputs(3, 200))
    with pytest.raises(ValueError, match="does not fit"):
        program(*inputs(1, 201))


def test_branches_and_loops(tmp_path):
    def model(x, layer):
        def step(i, a, b):
            b = torch.cond(i % 2 == 0, lambda b: layer(b).tanh(), lambda b: b * 0.5, (b,))
            return i + 1, b + x.index_select(0, (i % x.shape[0])[None]), a.clone()

        y = torch.cond(x.sum() > 0, lambda x: layer(x), lambda x: x.cos(), (x,))
        count = torch.zeros((), dtype=torch.long)
        return while_loop(lambda i, a, b: i < x.shape[0] + 2, step, (count, y, x * 3))

    torch.manual_seed(0)
    module = Lambda(model, layer=nn.Linear(40, 40))
    program = exported(tmp_path, module, torch.randn(3, 40))
    assert {"cond", "while"} <= set(operators(program))
    for sign in (1, -1):
        assert_agrees(program, module, torch.rand(5, 40) * sign)
