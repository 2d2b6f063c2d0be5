"""Joining the other processes that torchrun has started, if it has."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from blockwright.interop.ranks import ALONE, Ranks

_TORCHRUN_VARIABLES = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"


def select_device(name: str, local_rank: int | None) -> torch.device:
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None and local_rank is not None:
            torch.cuda.set_device(device := torch.device("cuda", local_rank))
        torch.ones(1, device=device).cpu()
    except Exception as error:  # each missing back end has an error of its own
        cause = str(error).strip().partition("\n")[0][:120]
        raise ValueError(f"--device {name!r} cannot be used: {cause}") from None
    return device


@contextmanager
def join_ranks(device_name: str) -> Iterator[tuple[Ranks, torch.device]]:
    """The ranks, and this one's device. Outside torchrun it is the only rank."""
    if not all(map(os.environ.get, _TORCHRUN_VARIABLES)) or os.environ["WORLD_SIZE"] == "1":
        yield ALONE, select_device(device_name, None)
        return
    device = select_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks.of(None), device
    finally:
        dist.destroy_process_group()
