"""An attention layer whose cost follows its mask's blocks."""

import functools
from collections.abc import Sequence
from typing import Any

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
    power = 1 << as_int(heads, "heads", 1).bit_length() - 1
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return [2 ** (-4 * step / power) for step in steps]


class KeyValueCache:
    """The KV cache of one `bw.nn.Attention`, for decoding a sequence piece by piece.

    It starts empty. Pass it as `cache=` to each call of the layer. Without gradients it grows by
    doubling, and is written in place. A call that fails leaves its contents as they were.

    Attributes:
        length: The number of positions that it holds.
    """

    def __init__(self) -> None:
        self.length = 0
        self._storage: Sequence[Tensor] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # The first release's pickles call the storage `_room`.
        self._storage = vars(self).pop("_room", None) or state.get("_storage", ())

    def _append(self, k: Tensor, v: Tensor) -> list[Tensor]:
        """The earlier keys and values, then these. The caller raises `length` on success."""
        start, end = self.length, self.length + k.shape[2]
        if start == 0:
            self._storage = k, v
            return [k, v]
        keys = self._storage[0]
        if (keys.shape[:2], keys.shape[3], keys.dtype) != (k.shape[:2], k.shape[3], k.dtype):
            raise ValueError(
                f"the cache holds {keys.dtype} keys of shape {tuple(keys[:, :, :start].shape)}, "
                f"which {k.dtype} keys of shape {tuple(k.shape)} cannot follow"
            )
        pairs = list(zip(self._storage, (k, v), strict=True))
        is_read_only = keys.is_inference() and not torch.is_inference_mode_enabled()
        if end > keys.shape[2] or is_read_only or torch.is_grad_enabled():
            # Doubling makes a step's cost constant. Autograd allows no writing in place.
            spare = 0 if torch.is_grad_enabled() else end
            shape = *k.shape[:2], spare, k.shape[3]
            self._storage = [
                torch.cat([old[:, :, :start], new, new.new_zeros(shape)], 2) for old, new in pairs
            ]
        else:
            for old, new in pairs:
                old[:, :, start:end] = new
        return [buffer[:, :, :end] for buffer in self._storage]


@functools.cache
def _cached_slopes(device: torch.device, slopes: tuple[float, ...]) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(slopes, dtype=torch.float64, device=device)


def _slopes_on(device: torch.device, slopes: list[float]) -> Tensor:
    """They are cached on a GPU, where a copy from the host would wait, and break graph capture."""
    if device.type == "cpu" or torch.compiler.is_compiling():
        return torch.tensor(slopes, dtype=torch.float64, device=device)
    return _cached_slopes(device, tuple(slopes))


class Attention(nn.Module):
    """Multi-head attention under a `bw.Mask`, whose cost follows the mask's blocks.

    Inputs are `[batch, length, embed_dim]`. The layer projects them, calls `bw.attention`, and
    projects the result.

    Args:
        embed_dim: The size of the input's and the output's last axis.
        num_heads: The number of query heads.
        mask: Which keys each query may see. It serves any length up to its own. It is a setting,
            and is not in the `state_dict`. If it is None, each call must give a mask.
        num_kv_heads: The number of key and value heads, which must divide `num_heads`. The default
            is `num_heads`.
        head_dim: The size of a head, up to 256. The default is `embed_dim // num_heads`.
        bias: Whether the four projections have biases.
        dropout: The share of attention weights to drop in training mode.
        alibi: Whether to apply ALiBi, with its usual slopes for this number of heads.
        softcap: If given, a score `s` becomes `softcap * tanh(s / softcap)`.
        device, dtype: Those of the projections.

    Attributes:
        embed_dim, num_heads, num_kv_heads, head_dim, mask, dropout, softcap: The layer's settings.
        q_proj, k_proj, v_proj, out_proj: The projections. They start as `torch.nn.Linear`, and
            `bw.sparsify` can make them sparse.

    Raises:
        TypeError: `mask` is not a `bw.Mask`, or a size is not an int.
        ValueError: A number is out of range, or the heads do not divide as they must.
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
        kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        self.num_kv_heads = as_int(kv_heads, "num_kv_heads", 1)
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

    def _project(self, x: Tensor, context: Tensor | None) -> Sequence[Tensor]:
        source = x if context is None else context
        return self.q_proj(x), self.k_proj(source), self.v_proj(source)

    def _local_mask_and_slopes(self, mask: Mask) -> tuple[Mask, list[float] | None]:
        """The mask and slopes of this rank's heads, which are all unless the layer is split."""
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
        """Attend from `x` to itself, or to a context.

        Args:
            x: The source of the queries, `[batch, length, embed_dim]`.
            context: The source of the keys and values, `[batch, keys, embed_dim]`, if not `x`.
            mask: A mask to use in place of the layer's. Without a cache, it must fit exactly.
            key_mask: `[batch, keys]` of bools or integers, true for a key that may be seen. With a
                cache it covers the cached positions too.
            cache: A `KeyValueCache` for self-attention. `x` then follows the positions that the
                cache holds, and is added to them.

        Returns:
            The output, `[batch, length, embed_dim]`.

        Raises:
            ValueError: A shape does not fit the layer, the mask or the cache; there is no mask; or
                both `context` and `cache` are given.
        """
        source = x if context is None else context
        for name, tensor in (("x", x), ("context", source)):
            check_are_tensors(**{name: tensor})
            if tensor.dim() != 3 or tensor.shape[2] != self.embed_dim:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, "
                    f"but needs [batch, length, {self.embed_dim}]"
                )
        offset, mask = (0, self.mask) if mask is None else (None, mask)
        if mask is None:
            raise ValueError("this layer has no mask of its own, so it needs mask=")
        if cache is not None and context is not None:
            raise ValueError("a cache is for self-attention; it cannot go with a context")

        q, k, v = map(self._split_heads, self._project(x, context))
        if cache is not None:
            offset, (k, v) = cache.length, cache._append(k, v)
        mask, slopes = self._local_mask_and_slopes(mask)
        out = attention(
            q,
            k,
            v,
            mask,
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

    def _split_heads(self, features: Tensor) -> Tensor:
        return torch.unflatten(features, 2, (-1, self.head_dim)).transpose(1, 2)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, num_kv_heads={self.num_kv_heads}, mask={self.mask}"
