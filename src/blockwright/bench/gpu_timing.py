"""Timing calls on a GPU, with its own events."""

from collections.abc import Callable

import torch

from blockwright.bench.sampling import Timer
from blockwright.core import timing
from blockwright.core.extras import require

_MOST_CALLS = 50
_FASTEST_CLOCK = 2.5e9
_SLOWEST_HOST = 2e-3  # seconds to queue one call


def require_device(name: str) -> torch.device:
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


def seconds_per_call(run: Callable[[], object], calls: int, head_start: float = 0) -> float:
    """The device idles for `head_start` seconds first, while the host queues the calls."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    if head_start:
        torch.cuda._sleep(int(head_start * _FASTEST_CLOCK))
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def device_seconds(run: Callable[[], object], seconds: float) -> float:
    """A turn that leaves out the host's time, which can outlast a short kernel many times over."""
    whole = max(seconds_per_call(run, 1), 1e-6)
    calls = max(min(int(seconds / whole), _MOST_CALLS), 1)
    return seconds_per_call(run, calls, 2 * calls * min(whole, _SLOWEST_HOST))


def turn(run: Callable[[], object], seconds: float) -> float:
    """Back to back, so that a call's time on the host counts only where it outlasts the kernel."""
    calls = int(seconds / max(seconds_per_call(run, 1), 1e-6))
    return seconds_per_call(run, max(min(calls, _MOST_CALLS), 1))


def select_device(name: str) -> tuple[torch.device, Timer]:
    """The device, now this thread's current one, and the way to time it."""
    device = torch.device(name)
    if device.type != "cuda":
        return device, timing.turn
    torch.cuda.set_device(device)
    return device, turn


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def architecture(device: torch.device) -> str:
    """Such as gfx942, on an AMD GPU."""
    is_amd = device.type == "cuda" and torch.version.hip
    return str(torch.cuda.get_device_properties(device).gcnArchName) if is_amd else ""
