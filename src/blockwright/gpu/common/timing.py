"""Timing calls on a GPU, with CUDA events."""

from collections.abc import Callable

import torch

from blockwright.interop import compat

MAX_CALLS = 50
_FASTEST_CLOCK = 2.5e9
_SLOWEST_HOST = 2e-3  # seconds to queue one call


def seconds_per_call(run: Callable[[], object], calls: int, head_start: float = 0) -> float:
    """The stream idles for `head_start` seconds first, while the host queues the calls."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # Not the whole device, which would spoil a graph that another thread is capturing.
    torch.cuda.current_stream().synchronize()
    if head_start:
        compat.gpu_sleep(int(head_start * _FASTEST_CLOCK))
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def device_turn(run: Callable[[], object], seconds: float) -> float:
    """A turn that leaves out the host's time, which can outlast a short kernel many times over."""
    call_seconds = max(seconds_per_call(run, 1), 1e-6)
    calls = max(min(int(seconds / call_seconds), MAX_CALLS), 1)
    return seconds_per_call(run, calls, 2 * calls * min(call_seconds, _SLOWEST_HOST))
