"""Each kernel's values and gradients against dense float64. A check returns its largest error."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.bench.kernels.common import max_relative_error
from blockwright.core.errors import WrongResultError
from blockwright.cpu.products import matmul
from blockwright.layout import Layout, Mask, masks, patterns
from blockwright.nn.conv import Conv2d
from blockwright.ops import functional
from blockwright.ops.activations import UNFUSED
from blockwright.ops.attention import fused
from blockwright.ops.attention.steps import attention_scores, attention_softmax, attention_values

# As a share of the largest result. A gradient has been rounded to 16 bits up to four times.
_TOLERANCES = {torch.bfloat16: 2 * 2**-7, torch.float16: 2 * 2**-10, torch.float32: 2e-5}
_REPEATS = 3


def draw(like: Tensor, *shape: int) -> Tensor:
    return torch.randn(shape, device=like.device).to(like.dtype)


def require_close(found: Sequence[Tensor], wanted: Sequence[Tensor], dtype: torch.dtype) -> float:
    """The first of each is a value, and the rest are gradients. Returns the largest error."""
    errors = [max_relative_error(a.double(), b) for a, b in zip(found, wanted, strict=True)]
    for number, error in enumerate(errors):
        if not error <= _TOLERANCES[dtype]:
            what = f"gradient {number}" if number else "the value"
            limit = _TOLERANCES[dtype]
            raise WrongResultError(f"{what} is off by {error:.1e}, and the limit is {limit:.1e}")
    return max(errors)


def require_same(found: Sequence[Tensor], wanted: Sequence[Tensor], when: str) -> None:
    if not all(map(torch.equal, found, wanted)):
        raise WrongResultError(f"the results changed {when}")


def differentiate(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Tensor
) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy.to(y.dtype))]


def _compare(
    ours: Callable[..., Tensor],
    dense: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    *,
    repeats: int = _REPEATS,
) -> float:
    """With gradients and without, which may take other kernels. A race shows in the repeats."""
    with torch.no_grad():
        y = ours(*inputs)
    dy = draw(y, *y.shape)
    found, wanted = (
        differentiate(ours, inputs, dy),
        differentiate(dense, [x.double() for x in inputs], dy),
    )
    error = max(require_close([y], wanted[:1], y.dtype), require_close(found, wanted, y.dtype))
    for _ in range(repeats):
        require_same(differentiate(ours, inputs, dy), found, "when the call was repeated")
    return error


def linear(
    like: Tensor,
    block: Sequence[int],
    rows: int,
    size: int,
    *,
    density: float = 0.1,
    gated: bool = False,
    hubs: bool = False,
    activation: str | None = None,
) -> float:
    layout = patterns.random((size, size), (block[0], block[1]), density, seed=0)
    if hubs:  # a full block row and column, which a GPU splits among programs
        present = np.zeros(layout.grid, bool)
        present[layout.block_rows, layout.block_cols] = present[1] = present[:, 1] = True
        layout = Layout(present, layout.block, shape=layout.shape)
    gate = torch.randint(3, (layout.nnz,), device=like.device) / 2 if gated else None
    values = layout.pack(draw(like, size, size) / math.sqrt(size * density))

    def ours(x: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        return functional.linear(x, values, layout, bias, activation=activation, gate=gate)

    def dense(x: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        y = F.linear(
            x, layout.unpack(values if gate is None else values * gate[:, None, None]), bias
        )
        return UNFUSED[activation](y) if activation else y

    return _compare(ours, dense, [draw(like, rows, size), values, draw(like, size)])


def dense(like: Tensor, rows: int, size: int) -> float:
    a, b = draw(like, rows, size), draw(like, size, size).T
    found = matmul(a, b)
    for _ in range(_REPEATS):
        require_same([matmul(a, b)], [found], "when the call was repeated")
    return require_close([found], [a.double() @ b.double()], like.dtype)


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, allowed: Tensor, bias: Tensor | float = 0.0, softcap: float = 0
) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[3])
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    return (scores + bias).masked_fill(~allowed, -math.inf).softmax(-1) @ v


def _draw_attention(like: Tensor, length: int, head_dim: int) -> list[Tensor]:
    return [draw(like, 1, heads, length, head_dim) for heads in (4, 2, 2)]


def as_tensor(mask: Mask, like: Tensor) -> Tensor:
    return torch.tensor(mask.to_dense(), device=like.device)


def attention(
    like: Tensor,
    block: int,
    length: int,
    head_dim: int,
    *,
    padded: bool = False,
    biased: bool = False,
) -> float:
    mask = masks.sliding_window(length, length // 2 + 5, block=block)
    allowed, positions = as_tensor(mask, like), torch.arange(length, device=like.device)
    options: dict[str, Any] = {}
    dense_options: dict[str, Any] = {}
    if padded:
        options["key_mask"] = positions % 7 != 3
        allowed = allowed & options["key_mask"]
    if biased:
        slopes = 0.5 ** torch.arange(3, 7, device=like.device)
        bias = -slopes[:, None, None].double() * (positions[:, None] - positions).abs()
        options |= {"alibi_slopes": slopes, "softcap": 4.0}
        dense_options = {"bias": bias, "softcap": 4.0}
    ours: Any = partial(fused.attention, mask=mask, **options)
    reference = partial(dense_attention, allowed=allowed, **dense_options)
    return _compare(ours, reference, _draw_attention(like, length, head_dim))


def decoding(like: Tensor, length: int) -> float:
    (q, k, v), mask, errors = _draw_attention(like, length, 128), masks.causal(length), []
    for keys in (1, 2, 64, 65, length // 2 + 1, length):
        step = q[:, :, keys - 1 : keys], k[:, :, :keys], v[:, :, :keys]
        found = [fused.attention(*step, mask, q_offset=keys - 1) for _ in range(_REPEATS)]
        require_same(found[1:], found, "when the call was repeated")
        query, key, value = (x.double() for x in step)
        wanted = F.scaled_dot_product_attention(query, key, value, enable_gqa=True)
        errors.append(require_close(found[:1], [wanted], like.dtype))
    return max(errors)


def steps(like: Tensor, length: int) -> float:
    mask = masks.sliding_window(length, length // 2 + 5)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention_values(attention_softmax(attention_scores(q, k, mask), mask), v, mask)

    reference = partial(dense_attention, allowed=as_tensor(mask, like))
    return _compare(ours, reference, _draw_attention(like, length, 64))


def convolution(like: Tensor, block: Sequence[int]) -> float:
    layout = patterns.random((256, 128), (block[0], block[1]), 0.5, seed=0)
    layer = Conv2d(128, 256, 3, layout, padding=1, device=like.device, dtype=like.dtype)

    def ours(x: Tensor, values: Tensor) -> Any:
        return torch.func.functional_call(layer, {"values": values}, (x,))

    def reference(x: Tensor, values: Tensor) -> Tensor:
        taps = values.unflatten(2, (-1, 9)).unbind(3)
        weight = torch.stack([layout.unpack(tap) for tap in taps], 2).unflatten(2, (3, 3))
        return F.conv2d(x, weight, None if layer.bias is None else layer.bias.double(), padding=1)

    # The vendor's convolution, which thin blocks take, does not promise to repeat its sums.
    return _compare(ours, reference, [draw(like, 2, 128, 28, 28), layer.values], repeats=0)
