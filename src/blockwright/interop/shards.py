"""Tensors that FSDP2 has cut along their first axis. A plain tensor passes through unchanged."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part, in the same memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def gather_whole(tensor: Any) -> Tensor:
    """The whole tensor, on every rank. All ranks must call it."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def _mesh_and_placements(like: Any) -> tuple[Any, Any]:
    if any(placement.is_partial() or getattr(placement, "dim", 0) for placement in like.placements):
        raise ValueError(
            f"a parameter must be sharded along its first axis, as is FSDP's default; "
            f"got {like.placements}"
        )
    return like.device_mesh, like.placements


def from_parts(part: Tensor, like: Any, rows: int | None = None) -> Tensor:
    """The tensor of `rows` rows, by default those of `like`, of which this rank has `part`."""
    if not is_sharded(like):
        return part
    shape = torch.Size((len(like) if rows is None else rows, *part.shape[1:]))
    stride = torch.empty(shape, device="meta").stride()
    mesh, placements = _mesh_and_placements(like)
    return type(like).from_local(part.contiguous(), mesh, placements, shape=shape, stride=stride)  # type: ignore[no-any-return]


def shard_like(tensor: Tensor, like: Any) -> Tensor:
    """A tensor that every rank has whole, sharded as `like` is. Nothing is sent."""
    if not is_sharded(like):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = _mesh_and_placements(like)
    sharded = distribute_tensor(tensor.detach().contiguous(), mesh, placements, src_data_rank=None)
    # A view would keep the whole alive.
    return from_parts(local(sharded).clone(), like, len(tensor))


def local_rows(tensor: Tensor, like: Any) -> Tensor:
    return local(shard_like(tensor, like))


def zeros_like(like: Any, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    rows = len(local_rows(torch.empty(shape[0], dtype=torch.bool, device=like.device), like))
    return from_parts(local(like).new_zeros(rows, *shape[1:], dtype=dtype), like, shape[0])
