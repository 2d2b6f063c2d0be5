"""Timing several contenders fairly on a machine whose speed drifts."""

import gc
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)
Timer = Callable[[Callable[[], object], float], float]
"""Gives a contender a turn of about so many seconds, and returns its seconds per call."""

_LONG_CALL_SECONDS = 0.25


def sample(
    run: Callable[[], object], seconds: float, *, before: Callable[[], object] | None = None
) -> list[float]:
    """Time single calls of `run` for about `seconds`, at least once. `before` is not timed."""
    samples = []
    collecting = gc.isenabled()
    gc.disable()
    try:
        deadline = time.perf_counter() + seconds
        while True:
            if before is not None:
                before()
            start = time.perf_counter()
            run()
            end = time.perf_counter()
            samples.append(end - start)
            if end >= deadline:
                return samples
    finally:
        if collecting:
            gc.enable()


def time_turn(run: Callable[[], object], seconds: float) -> float:
    """Untimed calls that warm the caches, then the median of timed calls for `seconds`."""
    samples = sample(run, seconds / 2)
    # A call this long has warmed up within itself.
    return statistics.median(samples if samples[0] >= _LONG_CALL_SECONDS else sample(run, seconds))


def interleave(
    contenders: Mapping[Name, Callable[[], object]],
    *,
    rounds: int = 5,
    seconds: float = 0.02,
    pause: float = 0.0,
    timer: Timer = time_turn,
) -> dict[Name, list[float]]:
    """Let the contenders take turns, and return each one's median seconds per call, by round.

    Before each is a sleep of `pause`, in which the last contender's spinning threads stop.
    """
    for run in contenders.values():
        run()  # The very first call may compile.
    medians: dict[Name, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            if pause:
                time.sleep(pause)
            medians[name].append(timer(run, seconds))
    return medians


def medians(
    contenders: Mapping[Name, Callable[[], object]],
    *,
    rounds: int = 5,
    seconds: float = 0.06,
    pause: float = 0.0,
) -> dict[Name, float]:
    """Each contender's seconds per call, over interleaved turns."""
    turns = interleave(contenders, rounds=rounds, seconds=seconds, pause=pause)
    return {name: statistics.median(times) for name, times in turns.items()}
