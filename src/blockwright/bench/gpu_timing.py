"""Timing calls on a GPU, with its own events."""

import statistics
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch

from blockwright.core.extras import require

Name = TypeVar("Name", bound=Hashable)

_TURN_SECONDS = 0.01
_MOST_CALLS = 50


def usable(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"--device must be cpu, cuda or cuda:N, got {name!r}") from None
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"--device {name} cannot be used: PyTorch sees {torch.cuda.device_count()} GPUs"
        )
    require("triton", extra="gpu", purpose=f"--device {name}")
    torch.cuda.set_device(device.index or 0)
    return torch.device("cuda", device.index or 0)


def seconds_per_call(run: Callable[[], object], calls: int) -> float:
    """Back to back, so that a call's time on the host counts only where it outlasts the kernel."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def medians(contenders: Mapping[Name, Callable[[], object]], rounds: int) -> dict[Name, float]:
    calls = {}
    for name, run in contenders.items():
        run()
        calls[name] = max(
            min(int(_TURN_SECONDS / max(seconds_per_call(run, 1), 1e-6)), _MOST_CALLS), 1
        )
    turns = [
        {name: seconds_per_call(run, calls[name]) for name, run in contenders.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in contenders}
