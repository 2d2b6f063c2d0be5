"""Choosing the device of a benchmark, and the way to time calls on it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from blockwright.bench.sampling import Call
from blockwright.core import timing
from blockwright.gpu.common import timing as device_timing
from blockwright.ops import devices


def empty_on_gpu(device: str, dtype: str | None = None) -> torch.Tensor:
    """An empty tensor of this device, which becomes the current one, and of this dtype."""
    element_type = devices.require_dtype(dtype or "bfloat16", "--dtype")
    place = select_device(str(devices.require_gpu(device, "--device")))[0]
    return torch.empty(0, device=place, dtype=element_type)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@contextmanager
def fp32_precision(*, tf32: bool) -> Iterator[None]:
    """A context in which a GPU's float32 products use TF32, or do not."""
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


def queued_turn(run: Call, seconds: float) -> float:
    """Back to back, so that a call's time on the host counts only where it outlasts the kernel."""
    calls = int(seconds / max(device_timing.seconds_per_call(run, 1), 1e-6))
    return device_timing.seconds_per_call(run, max(min(calls, device_timing.MAX_CALLS), 1))


def select_device(name: str) -> tuple[torch.device, timing.Timer]:
    """Make the device this thread's current one. Return it, and the way to time calls on it."""
    device = torch.device(name)
    if device.type != "cuda":
        return device, timing.time_turn
    torch.cuda.set_device(device)
    return device, queued_turn


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def architecture(device: torch.device) -> str:
    """Such as gfx942, on an AMD GPU."""
    is_amd = device.type == "cuda" and torch.version.hip
    return str(torch.cuda.get_device_properties(device).gcnArchName) if is_amd else ""
