"""What a program has served."""

import threading
from collections import deque
from typing import Literal, NamedTuple

import numpy as np

_RECENT = 1024


class Counters(NamedTuple):
    """`requests` includes `errors` and `cancelled`. The percentiles are of the last 1,024."""

    requests: int
    errors: int
    cancelled: int
    total_seconds: float
    median_seconds: float
    p99_seconds: float


class Tally:
    def __init__(self) -> None:
        self._lock, self._total = threading.Lock(), 0.0
        self._counts = {"served": 0, "failed": 0, "cancelled": 0}
        self._recent: deque[float] = deque(maxlen=_RECENT)

    def add(self, end: Literal["served", "failed", "cancelled"], seconds: float) -> None:
        with self._lock:
            self._counts[end] += 1
            if end == "served":
                self._total += seconds
                self._recent.append(seconds)

    def read(self) -> Counters:
        with self._lock:
            counts, total, recent = dict(self._counts), self._total, list(self._recent)
        median, p99 = map(float, np.percentile(recent or [0], [50, 99]))
        return Counters(
            sum(counts.values()), counts["failed"], counts["cancelled"], total, median, p99
        )
