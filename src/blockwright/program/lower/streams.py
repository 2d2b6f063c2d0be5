"""Stream analysis: which branches gain from running side by side, each on one thread.

As in TFRT, each step hangs from the producer with the costliest path to it, and the tree forks
where two branches are worth a thread. The chains between forks and joins fall into levels.
"""

from collections import defaultdict
from collections.abc import Callable

from blockwright.cpu.common.blocking import PRODUCTS_PER_THREAD
from blockwright.program.lower.steps import Step

_WORTH_A_THREAD = 2 * PRODUCTS_PER_THREAD
# Costs are rough, and a kernel on all the threads balances itself, so the gain must be clear.
_LEAST_GAIN = 1.15

Chain = list[Step]
"""Steps that run one after another."""


def _find_levels(steps: list[Step]) -> list[list[Chain]]:
    """Nothing in a chain needs another chain of its level, or a later one."""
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

    levels: list[list[Chain]] = []
    places: dict[Step, tuple[int, int]] = {}
    for step in steps:
        level = max((places[needed][0] for needed in step.needs), default=-1)
        latest = {places[needed] for needed in step.needs if places[needed][0] == level}
        if len(latest) == 1 and branches[parents[step]] < 2:
            level, chain = latest.pop()
        else:
            level += 1
            levels += [[]] * (level == len(levels))
            chain = len(levels[level])
            levels[level].append([])
        places[step] = level, chain
        levels[level][chain].append(step)
    return levels


def _parallel_cost(step: Step) -> int:
    threads = step.call.header.threads
    return step.cost // threads + PRODUCTS_PER_THREAD // 4 * (threads > 1)


def _balance_streams(chains: list[Chain], threads: int) -> list[Chain] | None:
    """A stream for each thread, if that beats one kernel after another."""
    by_cost = sorted(
        ((sum(s.cost for s in chain), chain) for chain in chains), key=lambda pair: -pair[0]
    )
    streams: list[Chain] = [[] for _ in range(min(threads, len(chains)))]
    loads = [0] * len(streams)
    for cost, chain in by_cost:
        least = loads.index(min(loads))
        streams[least] += chain
        loads[least] += cost
    sequential_cost = sum(_parallel_cost(step) for chain in chains for step in chain)
    return streams if (max(loads) + PRODUCTS_PER_THREAD) * _LEAST_GAIN < sequential_cost else None


def assign_streams(
    steps: list[Step], threads: int, fork: Callable[[list[Chain]], Step]
) -> list[Step]:
    """The steps in a new order, where `fork` makes one step of those that run side by side."""
    ordered: list[Step] = []
    may_fork = threads > 1 and not any(step.needs_gil for step in steps)
    for chains in _find_levels(steps) if may_fork else ():
        streams = _balance_streams(chains, threads)
        ordered += [fork(streams)] if streams else [step for chain in chains for step in chain]
    # The given order keeps fewer values alive.
    return ordered if any(step.side_by_side for step in ordered) else steps
