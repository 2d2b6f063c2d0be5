"""Tuning a list of products, and storing the winners."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from blockwright.bench.report.tables import make_table
from blockwright.core.units import format_seconds
from blockwright.cpu import machine_search, tuned
from blockwright.cpu.common import dtypes
from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.packed import dense_layout, streams_inputs
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit import target as targets
from blockwright.jit.scalars import f32
from blockwright.jit.target import Target
from blockwright.layout import patterns
from blockwright.layout.geometry import Pair
from blockwright.tuning import background, store
from blockwright.tuning.gpu_info import GpuInfo
from blockwright.tuning.search import SearchResult
from blockwright.weights.table import parse_storage

Sizes = tuple[int, ...]

# The layers of a BERT-sized model, at the batch sizes of inference.
_BERT_SIDES = (768, 768), (768, 3072), (3072, 768)
_BERT_LAYERS = [(rows, *sides) for rows in (16, 128) for sides in _BERT_SIDES]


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
    scalar, weight_format = dtypes.parse_dtype(dtype), parse_storage(storage, "the storage")
    if not 0 < density <= 1:
        raise ValueError(f"a density must be above 0 and at most 1, got {density}")
    if not (gemms or linears or packed):
        gemms, linears = [(rows, outs, ins, "NT") for rows, ins, outs in _BERT_LAYERS], _BERT_LAYERS
    for (a, b, c), share in (
        *((shape[:3], 1) for shape in gemms),
        *((sizes, density) for sizes in linears),
        *((sizes, 1) for sizes in packed),
    ):
        if max(a * b, a * c, b * c * share) > tuned.MOST_ELEMENTS:
            raise ValueError(
                f"{a}x{b}x{c} has an operand past the limit of {tuned.MOST_ELEMENTS} elements"
            )

    machine = this_machine(threads)
    cases = [tuned.dense_case(scalar, *shape, machine) for shape in gemms]
    for rows, ins, outs in linears:
        layout = patterns.random((outs, ins), block, density, seed=0)
        call = SparseCall(layout, scalar, rows, ins, outs)
        cases += [tuned.sparse_case(product, call, machine) for product in tuned.SPARSE_PRODUCTS]
    for rows, ins, outs in packed:
        layout = dense_layout(outs, ins)
        if streams_inputs(layout, rows):
            weight_scalar = dtypes.scalar_of(weight_format)
            cases.append(tuned.streamed_case(weight_scalar, rows, outs, ins, machine))
        else:
            narrow_scalar = dtypes.narrow_scalar_of(weight_format)
            call = SparseCall(layout, f32, rows, ins, outs, storage=narrow_scalar)
            cases.append(tuned.sparse_case("forward", call, machine))
    for case in cases:
        if not case.can_be_tuned:
            raise ValueError(
                f"{case.shape_class} has an operand that is empty or too large to tune"
            )
    return list({case.shape_class: case for case in cases}.values())


def save_winner(
    target: Target | GpuInfo, shape_class: str, outcome: SearchResult
) -> dict[str, Any]:
    store.save(target, shape_class, outcome.winner)
    return _describe(shape_class, outcome, store.path(target))


def _describe(shape_class: str, outcome: SearchResult, file: Path) -> dict[str, Any]:
    return {
        "shape_class": shape_class,
        "winner": str(outcome.winner),
        "seconds": outcome.seconds,
        "rule_seconds": outcome.rule_seconds,
        "candidates": outcome.candidates,
        "wrong_candidates": [str(choice) for choice in outcome.wrong],
        "store": str(file),
    }


def tune_machine() -> Iterator[dict[str, Any]]:
    """The machine search, afresh and in this process."""
    with background.excluded():
        for kind, outcome in machine_search.run():
            yield _describe(f"any {kind}", outcome, store.machine_path(targets.current()))


def tune(cases: Sequence[tuned.TuningCase], rounds: int) -> Iterator[dict[str, Any]]:
    """Each winner is stored as soon as it is known."""
    return (save_winner(case.machine.target, case.shape_class, case.tune(rounds)) for case in cases)


def as_tables(winners: Sequence[dict[str, Any]]) -> Iterator[object]:
    table = make_table("Winners", "shape class", "tried", "time", "against the rule", "choice")
    for winner in winners:
        gain = f"{winner['rule_seconds'] / winner['seconds']:.2f}x"
        tried, time = str(winner["candidates"]), format_seconds(winner["seconds"])
        table.add_row(winner["shape_class"], tried, time, gain, winner["winner"])
    yield table
    for winner in winners:
        for wrong in winner["wrong_candidates"]:
            candidate = f"{winner['shape_class']} with {wrong}"
            yield f"Dropped for a wrong result, which is a bug: {candidate}"
    for file in dict.fromkeys(winner["store"] for winner in winners):
        yield f"Stored in {file}"
