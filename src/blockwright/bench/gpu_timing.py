"""Timing calls on a GPU, with CUDA events."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from blockwright.bench.sampling import Call, Timer
from blockwright.core import timing
from blockwright.core.extras import require
from blockwright.interop import compat

_MAX_CALLS = 50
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


def empty_on_gpu(device: str, dtype: str | None = None) -> torch.Tensor:
    """An empty tensor of this device and dtype, once both are known to be usable."""
    if dtype not in (None, "bfloat16", "float16", "float32"):
        raise ValueError(f"--dtype must be bfloat16, float16 or float32 on a GPU, got {dtype!r}")
    return torch.empty(0, device=require_device(device), dtype=getattr(torch, dtype or "bfloat16"))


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


def seconds_per_call(run: Call, calls: int, head_start: float = 0) -> float:
    """The device idles for `head_start` seconds first, while the host queues the calls."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    if head_start:
        compat.gpu_sleep(int(head_start * _FASTEST_CLOCK))
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def device_turn(run: Call, seconds: float) -> float:
    """A turn that leaves out the host's time, which can outlast a short kernel many times over."""
    call_seconds = max(seconds_per_call(run, 1), 1e-6)
    calls = max(min(int(seconds / call_seconds), _MAX_CALLS), 1)
    return seconds_per_call(run, calls, 2 * calls * min(call_seconds, _SLOWEST_HOST))


def queued_turn(run: Call, seconds: float) -> float:
    """Back to back, so that a call's time on the host counts only where it outlasts the kernel."""
    calls = int(seconds / max(seconds_per_call(run, 1), 1e-6))
    return seconds_per_call(run, max(min(calls, _MAX_CALLS), 1))


def select_device(name: str) -> tuple[torch.device, Timer]:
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
