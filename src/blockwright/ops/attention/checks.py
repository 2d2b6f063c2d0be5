"""Checks on attention's operands. Only those that take a `Mask` need more than fake tensors."""

import math
from numbers import Real

import torch
from torch import Tensor

from blockwright.cpu.attention.arguments import MAX_HEAD_SIZE
from blockwright.jit.scalars import Scalar
from blockwright.layout import Mask
from blockwright.ops.checks import check_are_tensors, check_operand_types


def check_is_mask(mask: object) -> None:
    if not isinstance(mask, Mask):
        hint = {"Tensor": "from_dense", "BlockMask": "from_block_mask", "Layout": "from_layout"}
        type_name = type(mask).__name__
        raise TypeError(
            f"mask must be a blockwright.Mask, got {type_name}; "
            + (f"convert it with Mask.{hint[type_name]}" if type_name in hint else "see bw.masks")
        )


def check_numbers(**numbers: object) -> None:
    for name, number in numbers.items():
        if number is None or type(number) is float:
            continue
        if isinstance(number, bool) or not isinstance(number, Real | torch.SymFloat):
            raise TypeError(f"{name} must be a number, got {type(number).__name__}")


def check_finite(name: str, number: float | None, dtype: Scalar, *, positive: bool = False) -> None:
    limits = torch.finfo(torch.float64 if dtype.size == 8 else torch.float32)
    least = limits.tiny if positive else -limits.max
    if number is not None and not least <= number <= limits.max:
        raise ValueError(f"{name} must be {'positive and ' * positive}finite, got {number}")


def check_heads(**tensors: Tensor) -> Scalar:
    """Tensors of [batch, heads, length, head size], of one dtype and batch."""
    dtype = check_operand_types(None, **tensors)
    for name, tensor in tensors.items():
        if tensor.dim() != 4:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but needs four dimensions: "
                "[batch, heads, length, head size]"
            )
        if not 1 <= tensor.shape[3] <= MAX_HEAD_SIZE:
            raise ValueError(
                f"{name} has a head size of {tensor.shape[3]}; it must be from 1 to {MAX_HEAD_SIZE}"
            )
    check_agree("batch size", 0, **tensors)
    return dtype


def check_agree(what: str, axis: int, **tensors: Tensor) -> None:
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor.shape[axis] != first.shape[axis]:
            raise ValueError(
                f"{first_name} has shape {tuple(first.shape)} and {name} has "
                f"{tuple(tensor.shape)}, but they need the same {what}"
            )


def check_groups(heads: int, key_heads: int) -> None:
    if heads != key_heads and (key_heads < 1 or heads < key_heads or heads % key_heads):
        raise ValueError(f"{heads} query heads cannot be shared among {key_heads} key heads")


def check_operands(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, slopes: Tensor | None
) -> Scalar:
    dtype = check_heads(q=q, k=k, v=v)
    check_agree("head size", 3, q=q, k=k)
    check_agree("number of heads", 1, k=k, v=v)
    check_agree("length", 2, k=k, v=v)
    check_groups(q.shape[1], k.shape[1])
    if key_mask is not None:
        check_key_mask(key_mask, q, k.shape[2])
    if slopes is not None:
        _check_batch_vector("alibi_slopes", slopes, q, q.shape[1], "heads")
        if not slopes.is_floating_point():
            raise TypeError(f"alibi_slopes has dtype {slopes.dtype}, but must be floating-point")
    return dtype


def check_bias(bias: Tensor, q: Tensor, mask: Mask | None = None) -> None:
    """It has two axes or five. Without the `mask`, any blocks will do."""
    check_are_tensors(bias=bias)
    if bias.device != q.device:
        raise ValueError(f"bias is on {bias.device} but q is on {q.device}")
    if not bias.is_floating_point():
        raise TypeError(f"bias has dtype {bias.dtype}, but must be floating-point")
    blocks = tuple(bias.shape[2:]) if mask is None else (mask.blocks_per_head, *mask.block)
    if bias.dim() == 2:
        fits = bias.shape[0] in (1, q.shape[1]) and bias.shape[1] % 2 == 1
    else:
        fits = bias.dim() == 5 and tuple(bias.shape[2:]) == blocks
        fits = fits and bias.shape[0] in (1, q.shape[0]) and bias.shape[1] in (1, q.shape[1])
    if not fits:
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}, but needs [heads, 2 x reach + 1] to go by "
            "distance, or [batch, heads, mask.blocks_per_head, block queries, block keys], "
            f"for {q.shape[1]} heads"
        )


def check_key_mask(key_mask: Tensor, q: Tensor, keys: int) -> None:
    _check_batch_vector("key_mask", key_mask, q, keys, "keys")
    if key_mask.is_floating_point() or key_mask.is_complex():
        raise TypeError(
            f"key_mask has dtype {key_mask.dtype}, but must hold booleans or integers, "
            "with True or 1 for a key that may be seen"
        )


def _check_batch_vector(name: str, tensor: Tensor, q: Tensor, size: int, what: str) -> None:
    check_are_tensors(**{name: tensor})
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device} but q is on {q.device}")
    if (
        tensor.dim() not in (1, 2)
        or tensor.shape[-1] != size
        or (math.prod(tensor.shape[:-1]) != 1 and tensor.shape[0] != q.shape[0])
    ):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but needs [batch, {what}] or [{what}]: "
            f"{(q.shape[0], size)} or {(size,)}"
        )


def check_fit(mask: Mask, shape: tuple[int, ...], offsets: tuple[int, int] | None = None) -> None:
    """`shape` is the tensors' (batch, heads, q_len, kv_len)."""
    fits = mask.shape[0] in (1, shape[0]) and mask.shape[1] in (1, shape[1])
    if offsets is None:
        covers = mask.shape[2:] == shape[2:]
    else:
        spare = mask.shape[2] - shape[2], mask.shape[3] - shape[3]
        covers = 0 <= offsets[0] <= spare[0] and 0 <= offsets[1] <= spare[1]
    if not (fits and covers):
        where = "" if offsets is None else ", at q_offset {} and kv_offset {}".format(*offsets)
        raise ValueError(
            f"the mask has shape {mask.shape}, which does not fit the tensors' "
            f"(batch, heads, queries, keys) of {shape}{where}"
        )
