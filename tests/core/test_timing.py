import gc
from itertools import groupby

import pytest

from blockwright.core import timing


class Clock:
    """Stands in for the `time` module, and moves only when told to."""

    def __init__(self):
        self.now = 0
        self.events = []

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.work("sleep", seconds)()

    def work(self, name, seconds):
        def run():
            self.now += seconds
            self.events.append(name)

        return run


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "time", Clock())
    return timing.time


def test_sample_runs_to_the_deadline_and_at_least_once(clock):
    assert timing.sample(clock.work("run", 3), 10) == [3, 3, 3, 3]
    assert timing.sample(clock.work("run", 3), 0) == [3]


def test_preparation_is_not_timed(clock):
    assert timing.sample(clock.work("run", 1), 10, before=clock.work("before", 4)) == [1, 1]
    assert clock.events == ["before", "run"] * 2


def test_garbage_collection_is_off_while_timing_and_back_after_an_error(clock):
    def fail():
        raise RuntimeError(f"collecting: {gc.isenabled()}")

    with pytest.raises(RuntimeError, match="collecting: False"):
        timing.sample(fail, 1)
    assert gc.isenabled()


def test_contenders_take_turns_after_a_pause(clock):
    contenders = {"a": clock.work("a", 1), "b": clock.work("b", 2)}
    assert timing.interleave(contenders, rounds=2, seconds=4, pause=9) == {"a": [1, 1], "b": [2, 2]}
    assert [name for name, _ in groupby(clock.events)] == ["a", "b"] + [
        "sleep",
        "a",
        "sleep",
        "b",
    ] * 2


def test_a_slow_first_call_is_not_counted(clock):
    costs = iter([100, 1])
    assert timing.interleave({"a": lambda: clock.sleep(next(costs))}, rounds=1) == {"a": [1]}


def test_long_calls_are_warmed_up_only_once(clock):
    assert timing.interleave({"a": clock.work("a", 1)}, rounds=3) == {"a": [1, 1, 1]}
    assert len(clock.events) == 4
