"""An attention layer whose cost follows its mask's blocks."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from blockwright.core.arguments import as_int, as_share
from blockwright.cpu.attention.arguments import MAX_HEAD_SIZE
from blockwright.jit.scalars import f32
from blockwright.layout import Mask
from blockwright.nn.layer import Device
from blockwright.ops.attention import checks
from blockwright.ops.attention.fused import attention
from blockwright.ops.checks import check_are_tensors


def alibi_slopes(heads: int) -> list[float]:
    """ALiBi's geometric series. Heads past a power of two fall between the others."""
    whole = 1 << as_int(heads, "heads", 1).bit_length() - 1
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return [2 ** (-4 * step / whole) for step in steps]


class KeyValueCache:
    """The keys and values that one `Attention` has seen, for decoding. It starts empty."""

    def __init__(self) -> None:
        self.length = 0
        self._room: Sequence[Tensor] = ()

    def _with(self, k: Tensor, v: Tensor) -> list[Tensor]:
        """The earlier keys and values, then these. They count once `length` has moved on."""
        start, end = self.length, self.length + k.shape[2]
        if start == 0:
            self._room = k, v
            return [k, v]
        first = self._room[0]
        if (first.shape[:2], first.shape[3], first.dtype) != (k.shape[:2], k.shape[3], k.dtype):
            raise ValueError(
                f"the cache holds {first.dtype} keys of shape {tuple(first[:, :, :start].shape)}, "
                f"which {k.dtype} keys of shape {tuple(k.shape)} cannot follow"
            )
        pairs = list(zip(self._room, (k, v), strict=True))
        is_locked = first.is_inference() and not torch.is_inference_mode_enabled()
        if end > first.shape[2] or is_locked or torch.is_grad_enabled():
            # Doubling makes a step's cost constant. Autograd allows no writing in place.
            spare = 0 if torch.is_grad_enabled() else end
            self._room = [
                torch.cat(
                    [old[:, :, :start], new, new.new_zeros(*k.shape[:2], spare, k.shape[3])], 2
                )
                for old, new in pairs
            ]
        else:
            for old, new in pairs:
                old[:, :, start:end] = new
        return [room[:, :, :end] for room in self._room]


@functools.cache
def _kept_slopes(device: torch.device, slopes: tuple[float, ...]) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(slopes, dtype=torch.float64, device=device)


def _slopes_on(device: torch.device, slopes: list[float]) -> Tensor:
    """Kept on a GPU, where a copy from the host would wait and could not be captured."""
    if device.type == "cpu" or torch.compiler.is_compiling():
        return torch.tensor(slopes, dtype=torch.float64, device=device)
    return _kept_slopes(device, tuple(slopes))


class Attention(nn.Module):
    """Multi-head attention under a `Mask`, on inputs of [batch, length, embed_dim].

    `mask` serves any length up to its own. The projections `q_proj`, `k_proj`, `v_proj` and
    `out_proj` start as `torch.nn.Linear`, and `bw.sparsify` can make them sparse. The other options
    are those of `bw.attention`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        mask: Mask | None = None,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        bias: bool = True,
        dropout: float = 0.0,
        alibi: bool = False,
        softcap: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim = as_int(embed_dim, "embed_dim", 1)
        self.num_heads = as_int(num_heads, "num_heads", 1)
        self.num_kv_heads = as_int(
            num_heads if num_kv_heads is None else num_kv_heads, "num_kv_heads", 1
        )
        checks.check_groups(self.num_heads, self.num_kv_heads)
        if head_dim is None and embed_dim % num_heads:
            raise ValueError(
                f"{num_heads} heads do not divide embed_dim, {embed_dim}; give head_dim"
            )
        head_dim = embed_dim // num_heads if head_dim is None else head_dim
        self.head_dim = as_int(head_dim, "head_dim", 1, MAX_HEAD_SIZE)
        if mask is not None:
            checks.check_is_mask(mask)
        checks.check_numbers(softcap=softcap)
        checks.check_finite("softcap", softcap, f32, positive=True)
        self.mask, self.dropout, self.softcap = mask, as_share(dropout, "dropout"), softcap
        # Not a buffer, which `.half()` would round and `to_empty` would lose.
        self.slopes = alibi_slopes(num_heads) if alibi else None

        def projection(ins: int, outs: int) -> nn.Module:
            return nn.Linear(ins, outs, bias, device=device, dtype=dtype)

        self.q_proj = projection(embed_dim, num_heads * head_dim)
        self.k_proj = projection(embed_dim, self.num_kv_heads * head_dim)
        self.v_proj = projection(embed_dim, self.num_kv_heads * head_dim)
        self.out_proj = projection(num_heads * head_dim, embed_dim)

    def _projections(self, x: Tensor, context: Tensor | None) -> Sequence[Tensor]:
        source = x if context is None else context
        return self.q_proj(x), self.k_proj(source), self.v_proj(source)

    def _for_own_heads(self, mask: Mask) -> tuple[Mask, list[float] | None]:
        """The mask and the slopes. A layer that is split among ranks has only some heads."""
        return mask, self.slopes

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        mask: Mask | None = None,
        key_mask: Tensor | None = None,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """Keys and values come from `context`, or else from `x`.

        `mask` stands in for the layer's own, and without a cache it must fit exactly. With a
        `cache`, `x` follows what the cache has seen, and `key_mask` covers both.
        """
        source = x if context is None else context
        for name, tensor in (("x", x), ("context", source)):
            check_are_tensors(**{name: tensor})
            if tensor.dim() != 3 or tensor.shape[2] != self.embed_dim:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, "
                    f"but needs [batch, length, {self.embed_dim}]"
                )
        chosen = self.mask if mask is None else mask
        if chosen is None:
            raise ValueError("this layer has no mask of its own, so it needs mask=")
        if cache is not None and context is not None:
            raise ValueError("a cache is for self-attention; it cannot go with a context")

        q, k, v = map(self._heads, self._projections(x, context))
        offset = 0 if mask is None else None
        if cache is not None:
            offset, (k, v) = cache.length, cache._with(k, v)
        chosen, slopes = self._for_own_heads(chosen)
        out = attention(
            q,
            k,
            v,
            chosen,
            dropout_p=self.dropout if self.training else 0.0,
            key_mask=key_mask,
            alibi_slopes=None if slopes is None else _slopes_on(x.device, slopes),
            softcap=self.softcap,
            q_offset=offset,
        )
        if cache is not None:
            cache.length = k.shape[2]
        y: Tensor = self.out_proj(out.transpose(1, 2).flatten(2))
        return y

    def _heads(self, features: Tensor) -> Tensor:
        return torch.unflatten(features, 2, (-1, self.head_dim)).transpose(1, 2)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, num_kv_heads={self.num_kv_heads}, mask={self.mask}"
