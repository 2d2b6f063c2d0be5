"""Multi-head attention whose four projections are layers of their own, so each can be sparse."""

import copy
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockwright.nn.dense import copy_parameter, dense_linear
from blockwright.nn.layer import Device, full_type_name
from blockwright.nn.linear import Linear
from blockwright.nn.stand_in import stand_in


class MultiheadAttention(nn.Module):
    """A drop-in for `torch.nn.MultiheadAttention` whose projections can be sparse.

    PyTorch's module reads dense weights directly. This one takes the same arguments and gives the
    same results, but calls four child layers, and its `state_dict` uses their names. `bw.sparsify`
    makes the swap by itself. The attention is dense; for a sparse mask, see `bw.nn.Attention`.

    Args:
        embed_dim: The size of the queries and of the output, a multiple of `num_heads`.
        num_heads: The number of heads.
        dropout: The share of attention weights to drop in training mode.
        bias: Whether the projections have biases.
        add_bias_kv: Whether to append a learned key and value to each sequence.
        add_zero_attn: Whether to append a key and a value of zeros.
        kdim, vdim: The sizes of the keys and of the values. The default is `embed_dim`.
        batch_first: Whether tensors are `[batch, length, size]`, and not `[length, batch, size]`.
        device, dtype: Those of the parameters.

    Attributes:
        embed_dim, num_heads, dropout, add_zero_attn, kdim, vdim, batch_first: The settings.
        head_dim: `embed_dim // num_heads`.
        q_proj, k_proj, v_proj, out_proj: The projections. They start as `torch.nn.Linear`, and any
            of them may be replaced by a `bw.nn.Linear`.
        bias_k, bias_v: The learned key and value of `add_bias_kv`, or None.
        in_proj_weight, in_proj_bias: Stand-ins without numbers, or None where PyTorch has None.
            They make PyTorch's transformer layers leave their fused path, and call this module.

    Raises:
        ValueError: `embed_dim` is not a positive multiple of a positive `num_heads`.
    """

    q_proj: nn.Linear | Linear
    k_proj: nn.Linear | Linear
    v_proj: nn.Linear | Linear
    out_proj: nn.Linear | Linear
    bias_k: nn.Parameter | None
    bias_v: nn.Parameter | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if embed_dim <= 0 or num_heads <= 0 or embed_dim % num_heads:
            raise ValueError(
                "embed_dim must be a positive multiple of a positive num_heads, "
                f"got {embed_dim} and {num_heads}"
            )
        options = dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first, device, dtype
        self._copy_from(nn.MultiheadAttention(embed_dim, num_heads, *options))

    @classmethod
    def from_dense(cls, attention: nn.MultiheadAttention) -> Self:
        """Make a copy of PyTorch's module.

        Args:
            attention: A `torch.nn.MultiheadAttention`. It is not changed.

        Returns:
            A module that computes the same. Its projections are dense until they are replaced.

        Raises:
            TypeError: `attention` is another kind of module.
        """
        if not isinstance(attention, nn.MultiheadAttention):
            raise TypeError(
                f"attention must be a torch.nn.MultiheadAttention, got {full_type_name(attention)}"
            )
        module = cls(1, 1, device="meta")
        module._copy_from(attention)
        return module.train(attention.training)

    def _copy_from(self, source: nn.MultiheadAttention) -> None:
        self.embed_dim, self.kdim, self.vdim = source.embed_dim, source.kdim, source.vdim
        self.num_heads, self.head_dim = source.num_heads, source.head_dim
        self.dropout, self.batch_first = source.dropout, source.batch_first
        self.add_zero_attn = source.add_zero_attn
        self._qkv_same_embed_dim = source.in_proj_weight is not None
        if self._qkv_same_embed_dim:
            weights = _split_qkv(source.in_proj_weight)
        else:
            separate = source.q_proj_weight, source.k_proj_weight, source.v_proj_weight
            weights = [copy_parameter(weight) for weight in separate]
        biases = _split_qkv(source.in_proj_bias)
        self.q_proj, self.k_proj, self.v_proj = map(dense_linear, weights, biases)
        out: nn.Module = source.out_proj
        if isinstance(out, Linear):
            self.out_proj = copy.deepcopy(out)
        else:
            self.out_proj = dense_linear(copy_parameter(out.weight), copy_parameter(out.bias))
        self.bias_k, self.bias_v = copy_parameter(source.bias_k), copy_parameter(source.bias_v)

    # PyTorch's transformer layers look at these two to choose their fused path.

    @property
    def in_proj_weight(self) -> Tensor | None:
        if not self._qkv_same_embed_dim:
            return None
        like = self.q_proj.values if isinstance(self.q_proj, Linear) else self.q_proj.weight
        return stand_in((3 * self.embed_dim, self.embed_dim), like)

    @property
    def in_proj_bias(self) -> Tensor | None:
        bias = self.q_proj.bias
        return None if bias is None else stand_in((3 * self.embed_dim,), bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Compute attention, as `torch.nn.MultiheadAttention` does.

        A mask is either bools, where true hides a key, or floats that are added to the scores.

        Args:
            query, key, value: The sequences, with or without a batch axis. Nested tensors serve
                only for self-attention with `batch_first` and no masks.
            key_padding_mask: A mask of `[batch, keys]`, or `[keys]` without a batch.
            need_weights: Whether to return the attention weights too, which is slower.
            attn_mask: A mask of `[queries, keys]` or `[batch * num_heads, queries, keys]`.
            average_attn_weights: Whether the returned weights are the mean over the heads.
            is_causal: A hint that `attn_mask` is the causal mask.

        Returns:
            The output, and the weights or None.

        Raises:
            TypeError: A mask is neither bools nor floats.
            ValueError: The shapes do not fit, `is_causal` comes without `attn_mask`, or nested
                inputs are used in another way than the above.
        """
        if query.is_nested or key.is_nested or value.is_nested:
            is_masked = key_padding_mask is not None or attn_mask is not None or is_causal
            if is_masked or not (self.batch_first and query is key is value):
                raise ValueError("nested inputs need batch_first self-attention without masks")
            return self._attend_nested(query, need_weights, average_attn_weights)
        self._check_inputs(query, key, value)
        if is_causal and attn_mask is None:
            raise ValueError("is_causal is a hint that attn_mask is causal, but attn_mask is None")

        batched = query.ndim == 3
        q = self._split_heads(self.q_proj(query))
        k = self._split_heads(self.k_proj(key))
        v = self._split_heads(self.v_proj(value))
        mask = _merge_masks(attn_mask, key_padding_mask, q, k.shape[2], batched)
        k, v, mask = self._append_keys(k, v, mask)

        dropout = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            heads = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        elif is_causal and key_padding_mask is None:
            heads = F.scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True)
        else:
            heads = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        return self.out_proj(self._join_heads(heads, batched)), weights

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        batch_axis = 0 if self.batch_first else 1
        if not (
            query.ndim in (2, 3)
            and query.ndim == key.ndim == value.ndim
            and (query.shape[-1], key.shape[-1]) == (self.embed_dim, self.kdim)
            and value.shape == (*key.shape[:-1], self.vdim)
            and (query.ndim == 2 or query.shape[batch_axis] == key.shape[batch_axis])
        ):
            axes = "[batch, {}, {}]" if self.batch_first else "[{}, batch, {}]"
            raise ValueError(
                f"query, key and value must have shapes {axes.format('queries', self.embed_dim)}, "
                f"{axes.format('keys', self.kdim)} and {axes.format('keys', self.vdim)}, or those "
                f"without batch; got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
            )

    def _split_heads(self, x: Tensor) -> Tensor:
        """`x` as [batch, heads, length, head size]."""
        if x.ndim == 2:
            x = x[None]
        elif not self.batch_first:
            x = x.transpose(0, 1)
        return torch.unflatten(x, 2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _join_heads(self, heads: Tensor, batched: bool) -> Tensor:
        if not batched:
            return heads[0].transpose(0, 1).flatten(1)
        return heads.permute((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3)).flatten(2)

    def _append_keys(
        self, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Add the learned key and the zero key, if there are any. No mask hides them."""
        if self.bias_k is not None and self.bias_v is not None:
            shape = k.shape[0], -1, -1, -1
            k = torch.cat([k, self._split_heads(self.bias_k).to(k.dtype).expand(shape)], 2)
            v = torch.cat([v, self._split_heads(self.bias_v).to(v.dtype).expand(shape)], 2)
        if self.add_zero_attn:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        if mask is not None and mask.shape[-1] != k.shape[2]:
            mask = F.pad(mask, (0, k.shape[2] - mask.shape[-1]))
        return k, v, mask

    def _attend_nested(
        self, x: Tensor, need_weights: bool, average: bool
    ) -> tuple[Tensor, Tensor | None]:
        lengths = [len(sequence) for sequence in x.unbind()]
        padded = x.to_padded_tensor(0.0)
        positions = torch.arange(padded.shape[1], device=x.device)
        padding = positions >= positions.new_tensor(lengths)[:, None]
        output, weights = self.forward(padded, padded, padded, padding, need_weights, None, average)
        if weights is not None:
            queries = padding[:, :, None] if average else padding[:, None, :, None]
            weights = weights.masked_fill(queries, 0)
        sequences = [rows[:length] for rows, length in zip(output, lengths, strict=True)]
        return torch.nested.as_nested_tensor(sequences), weights

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, dropout={self.dropout}, batch_first={self.batch_first}"


def _split_qkv(packed: Tensor | None) -> list[Any]:
    if packed is None:
        return [None] * 3
    return [nn.Parameter(part.clone(), packed.requires_grad) for part in packed.detach().chunk(3)]


def _merge_masks(
    attn_mask: Tensor | None, key_padding_mask: Tensor | None, q: Tensor, keys: int, batched: bool
) -> Tensor | None:
    """One term to add to scores of shape [batch, heads, queries, keys]."""
    batch, heads, queries, _ = q.shape
    mask = None
    if attn_mask is not None:
        shapes = [(queries, keys), (batch * heads, queries, keys)]
        mask = _to_additive(attn_mask, "attn_mask", shapes, q.dtype)
        mask = mask.unflatten(0, (batch, heads)) if mask.ndim == 3 else mask
    if key_padding_mask is not None:
        shapes = [(batch, keys) if batched else (keys,)]
        padding = _to_additive(key_padding_mask, "key_padding_mask", shapes, q.dtype)
        padding = padding.reshape(batch, 1, 1, keys)
        mask = padding if mask is None else mask + padding
    return mask


def _to_additive(
    mask: Tensor, name: str, shapes: list[tuple[int, ...]], dtype: torch.dtype
) -> Tensor:
    if not any(mask.ndim == len(shape) and mask.shape == shape for shape in shapes):
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, got {tuple(mask.shape)}"
        )
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
    if not mask.is_floating_point():
        raise TypeError(f"{name} must be boolean or floating-point, got {mask.dtype}")
    return mask.to(dtype)
