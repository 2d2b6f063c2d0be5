"""Sums that several programs share, in one launch (split-K).

Each program stores its part and then counts itself in. The last to do so adds all the parts in a
fixed order, so results repeat whichever that is. It also sets the counter back to zero.
"""

import threading

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockwright.core.integers import round_up
from blockwright.gpu.common import device

_MIN_COUNTERS = 1 << 12
_COUNTERS_FOR_GRAPHS = 1 << 18

_by_stream: dict[tuple[torch.device, int], Tensor] = {}
# The views keep each store alive, and with it the counters that graphs have taken from it.
_left_for_graphs: dict[torch.device, Tensor] = {}
_lock = threading.Lock()


def _zeros(count: int, place: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(count, dtype=torch.int32, device=place)


def zeroed_counters(count: int, place: torch.device) -> Tensor:
    """At least `count`, which no kernel that might run at the same time has."""
    if device.is_capturing(place):
        # A graph may replay on any stream, so each launch in one keeps counters of its own.
        with _lock:
            left, count = _left_for_graphs.get(place), round_up(count, 4)
            if left is None or len(left) < count:
                return _zeros(count, place)  # the graph then clears them in each replay
            _left_for_graphs[place] = left[count:]
            return left[:count]
    key = place, device.current_stream(place)
    if (counters := _by_stream.get(key)) is None or counters.shape[0] < count:
        counters = _by_stream[key] = _zeros(max(count, _MIN_COUNTERS), place)
        with _lock:
            if place not in _left_for_graphs:
                # Copied from the host, so that the zeros are there before any stream looks.
                _left_for_graphs[place] = _zeros(_COUNTERS_FOR_GRAPHS, torch.device("cpu")).to(
                    place
                )
    return counters


@triton.jit
def arrives_last(counter, count):
    """Count this program in, once all its threads have stored their parts."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == count - 1
    if is_last:
        tl.store(counter, 0)
    return is_last


@triton.jit
def load_part(pointers, is_inside):
    """From L2, since this processor's L1 has not seen the other programs' stores."""
    return tl.load(pointers, is_inside, 0.0, cache_modifier=".cg")


@triton.jit
def add_parts(sums, is_inside, parts, counters, first, own, count):
    """Store `sums` in slot `own`, of `count` slots from `first`.

    Returns whether this program was the last, and if so the total.
    """
    SIZE: tl.constexpr = sums.shape[0] * sums.shape[1]
    places = tl.arange(0, sums.shape[0])[:, None] * sums.shape[1] + tl.arange(0, sums.shape[1])
    pointers = parts + first.to(tl.int64) * SIZE + places
    tl.store(pointers + own * SIZE, sums, is_inside)
    is_last = arrives_last(counters + first, count)
    if is_last:
        sums = tl.zeros_like(sums)
        for part in range(count):
            sums += load_part(pointers + part * SIZE, is_inside)
    return is_last, sums


class PartBuffers:
    """The memory for a launch whose programs leave `slots` parts of `size` elements."""

    def __init__(self, like: Tensor, slots: int, size: int) -> None:
        self._slots, self._elements, self._device = slots, slots * size, like.device
        self._dtype = torch.promote_types(like.dtype, torch.float32)

    def __call__(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The parts and their counters, for one launch."""
        if not self._slots:
            return None, None
        parts = torch.empty(self._elements, dtype=self._dtype, device=self._device)
        return parts, zeroed_counters(self._slots, self._device)
