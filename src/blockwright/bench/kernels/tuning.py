"""Tuning a list of products, and storing the winners."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.table import Table

from blockwright.bench.report.tables import make_table
from blockwright.core.units import format_seconds
from blockwright.cpu import tuned
from blockwright.cpu.common import dtypes
from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.packed import STORAGE_TYPES, dense_layout, streams_inputs
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit.scalars import f32
from blockwright.jit.target import Target
from blockwright.layout import patterns
from blockwright.layout.geometry import Pair
from blockwright.tuning import store
from blockwright.tuning.gpu_info import GpuInfo
from blockwright.tuning.search import SearchResult

Sizes = tuple[int, ...]

# The layers of a BERT-sized model, at the batch sizes of inference.
_USUAL = [(rows, *sides) for rows in (16, 128) for sides in ((768, 768), (768, 3072), (3072, 768))]


def make_cases(
    gemms: Sequence[tuple[int, int, int, str]],
    linears: Sequence[Sizes],
    packed: Sequence[Sizes],
    *,
    block: Pair,
    density: float,
    dtype: str,
    storage: str,
    threads: int | None,
) -> list[tuned.TuningCase]:
    """Dense products, sparse layers and packed dense ones. With none, some usual ones."""
    scalar = dtypes.parse_scalar(dtype, tuple(dtypes.SCALARS.values()), "the dtype")
    stored = dtypes.parse_scalar(storage, STORAGE_TYPES, "the storage")
    if not 0 < density <= 1:
        raise ValueError(f"a density must be above 0 and at most 1, got {density}")
    if not (gemms or linears or packed):
        gemms, linears = [(rows, outs, ins, "NT") for rows, ins, outs in _USUAL], _USUAL
    for sides, share in (
        *((g[:3], 1) for g in gemms),
        *((s, density) for s in linears),
        *((s, 1) for s in packed),
    ):
        a, b, c = sides
        if max(a * b, a * c, b * c * share) > tuned.MOST_ELEMENTS:
            raise ValueError(
                f"{a}x{b}x{c} has an operand past the limit of {tuned.MOST_ELEMENTS} elements"
            )

    on = this_machine(threads)
    found = [tuned.dense_case(scalar, *shape, on) for shape in gemms]
    for rows, ins, outs in linears:
        call = SparseCall(
            patterns.random((outs, ins), block, density, seed=0), scalar, rows, ins, outs
        )
        found += [tuned.sparse_case(product, call, on) for product in tuned.SPARSE_PRODUCTS]
    for rows, ins, outs in packed:
        layout = dense_layout(outs, ins)
        if streams_inputs(layout, rows):
            found.append(tuned.streamed_case(stored, rows, outs, ins, on))
            continue
        call = SparseCall(layout, f32, rows, ins, outs, storage=None if stored is f32 else stored)
        found.append(tuned.sparse_case("forward", call, on))
    for case in found:
        if not case.can_be_tuned:
            raise ValueError(
                f"{case.shape_class} has an operand that is empty or too large to tune"
            )
    return list({case.shape_class: case for case in found}.values())


def stored(target: Target | GpuInfo, shape_class: str, outcome: SearchResult) -> dict[str, Any]:
    store.save(target, shape_class, outcome.winner)
    return {
        "shape_class": shape_class,
        "winner": str(outcome.winner),
        "seconds": outcome.seconds,
        "rule_seconds": outcome.rule_seconds,
        "candidates": outcome.candidates,
        "wrong_candidates": [str(choice) for choice in outcome.wrong],
        "store": str(store.path(target)),
    }


def tune(chosen: Sequence[tuned.TuningCase], rounds: int) -> Iterator[dict[str, Any]]:
    """Each winner is stored as soon as it is known."""
    return (stored(case.machine.target, case.shape_class, case.tune(rounds)) for case in chosen)


def as_text(results: Sequence[dict[str, Any]]) -> Iterator[Table | str]:
    winners = make_table("Winners", "shape class", "tried", "time", "against the rule", "choice")
    for r in results:
        gain = f"{r['rule_seconds'] / r['seconds']:.2f}x"
        winners.add_row(
            r["shape_class"], str(r["candidates"]), format_seconds(r["seconds"]), gain, r["winner"]
        )
    yield winners
    for r in results:
        for wrong in r["wrong_candidates"]:
            yield f"Dropped for a wrong result, which is a bug: {r['shape_class']} with {wrong}"
    yield f"Stored in {results[0]['store']}"
