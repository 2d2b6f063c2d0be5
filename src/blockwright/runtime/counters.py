"""What a program has served."""

import threading
from collections import deque
from typing import Literal, NamedTuple

import numpy as np

_RECENT_REQUESTS = 1024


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
    def __init__(self) -> None:
        self._lock, self._total = threading.Lock(), 0.0
        self._counts = {"served": 0, "failed": 0, "cancelled": 0}
        self._recent: deque[float] = deque(maxlen=_RECENT_REQUESTS)

    def add(self, outcome: Literal["served", "failed", "cancelled"], seconds: float) -> None:
        with self._lock:
            self._counts[outcome] += 1
            if outcome == "served":
                self._total += seconds
                self._recent.append(seconds)

    def read(self) -> Counters:
        with self._lock:
            counts, total, recent = dict(self._counts), self._total, list(self._recent)
        median, p99 = map(float, np.percentile(recent or [0], [50, 99]))
        return Counters(
            sum(counts.values()), counts["failed"], counts["cancelled"], total, median, p99
        )
