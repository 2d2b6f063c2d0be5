"""The search that fits the kernels to this machine, once: a winner for each kind of product.

It runs on one thread and counts that thread's CPU time, so a busy machine misleads it little.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from blockwright.cpu import tuned
from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.probes.ports import find_core
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.cpu.trials import (
    DenseTrial,
    IntegerTrial,
    ProductTrial,
    SameBitsTrial,
    SparseTrial,
    normal,
)
from blockwright.jit import target
from blockwright.jit.scalars import f32, q8
from blockwright.layout import patterns
from blockwright.layout.geometry import Pair
from blockwright.tuning import background, store
from blockwright.tuning.choice import Choice
from blockwright.tuning.kinds import KINDS
from blockwright.tuning.search import SearchResult, search

_ROUNDS = 3
_CONFIRMATIONS = 3
# Of about equal work, since a kind's products are timed together.
_LAYERS = (32, 768, 3072), (64, 3072, 768), (256, 768, 768)  # rows, inputs and outputs
_GEMMS = (16, 1024, 1024, "NT"), (64, 768, 768, "NT"), (128, 384, 384, "NN")
_DENSITY = 0.2


def _sparse(product: str, block: Pair, machine: Machine) -> Iterator[ProductTrial]:
    for rows, ins, outs in _LAYERS:
        layout = patterns.random((outs, ins), block, _DENSITY, seed=0)
        call = SparseCall(layout, f32, rows, ins, outs)
        yield SparseTrial(product, call, partial(tuned.sparse_launch, product, machine), normal)


def _integer(block: Pair, density: float, machine: Machine) -> Iterator[ProductTrial]:
    for rows, ins, outs in _LAYERS:
        layout = patterns.random((outs, ins), block, density, seed=0)
        yield IntegerTrial(SparseCall(layout, f32, rows, ins, outs, storage=q8), machine)


def _dense(machine: Machine) -> Iterator[ProductTrial]:
    return (DenseTrial(f32, *shape, machine, draw=normal) for shape in _GEMMS)


_PRODUCTS: dict[str, Callable[[Machine], Iterator[ProductTrial]]] = {
    "thin forward": partial(_sparse, "forward", (16, 1)),
    "square forward": partial(_sparse, "forward", (32, 32)),
    "thin integer": partial(_integer, (16, 4), _DENSITY),
    "square integer": partial(_integer, (32, 32), 1.0),
    "small dense": _dense,
    "input gradient": partial(_sparse, "input_grad", (16, 1)),
    "weight gradient": partial(_sparse, "sampled", (16, 1)),
}


def _thread_turn(run: Callable[[], object], seconds: float) -> float:
    """A `Timer` of this thread's CPU time. It takes a mean, as that clock may tick coarsely."""

    def mean(seconds: float) -> float:
        start, calls = time.thread_time(), 0
        while (spent := time.thread_time() - start) < seconds or not calls:
            run()
            calls += 1
        return spent / calls

    mean(seconds / 2)  # warms the caches
    return mean(seconds)


def run(kinds: Iterable[str] = KINDS) -> Iterator[tuple[str, SearchResult]]:
    """Each winner is stored as soon as it is known. The caller holds the lock."""
    machine = this_machine(1)
    core = find_core(machine, _thread_turn)
    start = Choice(core="rule" if core == machine.target.named_core else core)
    for kind in kinds:
        result = search(
            SameBitsTrial(list(_PRODUCTS[kind](machine)), machine.target),
            rounds=_ROUNDS,
            timer=_thread_turn,
            start=start,
            variants=KINDS[kind],
            confirmations=_CONFIRMATIONS,
        )
        store.save_machine_winner(machine.target, kind, result.winner)
        background.note_progress()
        yield kind, result


def complete() -> None:
    """Search the kinds that have no winner yet."""
    known = store.read_machine_winners(target.current())
    list(run(kind for kind in KINDS if kind not in known))
