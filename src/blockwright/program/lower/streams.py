"""Stream analysis: which branches gain from running side by side, each on one thread.

As in TFRT, each step hangs from the producer with the costliest path to it, and the tree forks
where two branches are worth a thread. The runs between forks and joins fall into levels.
"""

from collections import defaultdict
from collections.abc import Callable

from blockwright.cpu.common.blocking import PRODUCTS_PER_THREAD
from blockwright.program.lower.steps import Step

_WORTH_A_THREAD = 2 * PRODUCTS_PER_THREAD
# Costs are rough, and a kernel on all the threads balances itself, so the gain must be clear.
_LEAST_GAIN = 1.15

Run = list[Step]


def _levels(steps: list[Step]) -> list[list[Run]]:
    """Nothing in a run needs another run of its level, or a later one."""
    path: dict[Step, int] = {}
    parents: dict[Step, Step | None] = {}
    for step in steps:
        parent = parents[step] = max(step.needs, key=path.__getitem__, default=None)
        path[step] = step.cost + (path[parent] if parent else 0)
    below: dict[Step | None, int] = defaultdict(int)
    branches: dict[Step | None, int] = defaultdict(int)
    for step in reversed(steps):
        below[step] += step.cost
        below[parents[step]] += below[step]
        branches[parents[step]] += below[step] >= _WORTH_A_THREAD

    levels: list[list[Run]] = []
    places: dict[Step, tuple[int, int]] = {}
    for step in steps:
        level = max((places[own][0] for own in step.needs), default=-1)
        latest = {places[own] for own in step.needs if places[own][0] == level}
        if len(latest) == 1 and branches[parents[step]] < 2:
            level, run = latest.pop()
        else:
            level += 1
            levels += [[]] * (level == len(levels))
            run = len(levels[level])
            levels[level].append([])
        places[step] = level, run
        levels[level][run].append(step)
    return levels


def _shared_out(runs: list[Run], threads: int) -> list[Run] | None:
    """A stream for each thread, if that beats one kernel after another."""
    costed = sorted(((sum(s.cost for s in run), run) for run in runs), key=lambda own: -own[0])
    streams: list[Run] = [[] for _ in range(min(threads, len(runs)))]
    loads = [0] * len(streams)
    for cost, run in costed:
        least = loads.index(min(loads))
        streams[least] += run
        loads[least] += cost
    in_turn = sum(
        step.cost // step.threads + PRODUCTS_PER_THREAD // 4 * (step.threads > 1)
        for run in runs
        for step in run
    )
    return streams if (max(loads) + PRODUCTS_PER_THREAD) * _LEAST_GAIN < in_turn else None


def assign_streams(
    steps: list[Step], threads: int, together: Callable[[list[Run]], Step]
) -> list[Step]:
    """The steps in an order that may hold some made by `together`."""
    ordered: list[Step] = []
    for runs in _levels(steps) if threads > 1 else ():
        streams = _shared_out(runs, threads)
        ordered += [together(streams)] if streams else [step for run in runs for step in run]
    # The given order keeps fewer values alive.
    return ordered if any(step.side_by_side for step in ordered) else steps
