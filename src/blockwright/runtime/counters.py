"""What a program has served."""

import threading
from collections import deque
from typing import Literal, NamedTuple

import numpy as np

_RECENT_REQUESTS = 1024
_ZEROS = dict.fromkeys(("served", "failed", "cancelled", "seconds"), 0.0)


class Counters(NamedTuple):
    """How many requests a program has served in this process, and how fast.

    Each call and each `submit` is a request, and so is each batch that `map` runs.

    Attributes:
        requests: All that have ended, `errors` and `cancelled` included.
        errors: Those in which any output failed, or whose inputs were refused.
        cancelled: Those that were cancelled.
        total_seconds: The summed time of those that succeeded, waiting included.
        median_seconds, p99_seconds: The median and the 99th percentile of the times of the last
            1,024 that succeeded, or 0 if none has.
    """

    requests: int
    errors: int
    cancelled: int
    total_seconds: float
    median_seconds: float
    p99_seconds: float


class RequestCounter:
    """Each thread adds to totals of its own, so there is no lock for a Ctrl-C to leave held."""

    def __init__(self) -> None:
        self._by_thread: dict[int, dict[str, float]] = {}
        self._recent: deque[float] = deque(maxlen=_RECENT_REQUESTS)

    def add(self, outcome: Literal["served", "failed", "cancelled"], seconds: float) -> None:
        totals = self._by_thread.setdefault(threading.get_ident(), _ZEROS.copy())
        totals[outcome] += 1
        if outcome == "served":
            totals["seconds"] += seconds
            self._recent.append(seconds)

    def read(self) -> Counters:
        parts = self._by_thread.copy().values()
        *counts, seconds = (sum(totals[name] for totals in parts) for name in _ZEROS)
        served, failed, cancelled = map(int, counts)
        median, p99 = map(float, np.percentile(self._recent.copy() or [0], [50, 99]))
        return Counters(served + failed + cancelled, failed, cancelled, float(seconds), median, p99)
