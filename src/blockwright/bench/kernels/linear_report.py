"""The sparse linear benchmark's results, as data and as tables."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from rich.table import Table

from blockwright.bench.kernel_sampling import sparse_facts, with_peers
from blockwright.bench.kernels import sparse_peers
from blockwright.bench.kernels.linear import Cell, geometric_means
from blockwright.bench.kernels.overheads import LARGE_SIDE, Overheads
from blockwright.bench.machine import environment
from blockwright.bench.report.tables import make_table
from blockwright.bench.results import Finding, Problem, Result, format_count
from blockwright.bench.sampling import as_result
from blockwright.core.units import format_bytes, format_flop_rate, format_seconds

_COLUMNS = {
    "forward_of_peak": ("forward\nof peak", "{:.0%}"),
    "training_of_peak": ("with grads\nof peak", "{:.0%}"),
    "forward_of_roofline": ("forward of\nroofline", "{:.0%}"),
    "over_dense": ("against\ndense", "{:.1f}x"),
    "over_best_peer": ("against\nbest peer", "{:.1f}x"),
    "evicted_of_peak": ("evicted\nof peak", "{:.0%}"),
    "evicted_over_best_peer": ("evicted\nagainst peer", "{:.1f}x"),
}


def _groups(cells: Sequence[Cell]) -> dict[tuple[str, str], list[Cell]]:
    """One row is bound by memory and the rest by arithmetic, so their means are kept apart."""
    groups: dict[tuple[str, str], list[Cell]] = {}
    for cell in cells:
        key = "{}x{}".format(*cell.block), "one row" if cell.rows == 1 else "batches"
        groups.setdefault(key, []).append(cell)
    return dict(sorted(groups.items(), key=lambda item: item[0][1]))


def cell_results(cell: Cell) -> Iterator[Result]:
    """Every contender is credited with the FLOPs of the blocks present, the dense one too."""
    series = "{}x{} blocks, {}x{}".format(*cell.block, cell.ins, cell.outs)
    stem = f"linear/{series}, {100 * cell.density:g}%"
    size: Any = {"size": cell.rows, "size_unit": "rows"}
    ours, dense = cell.forward_seconds, cell.dense_seconds
    facts: dict[str, Any] = {
        "bytes": cell.bytes,
        "peak": cell.peak_flops_per_second,
        "ratios": cell.ratios,
    }
    facts |= sparse_facts(f"{series}, {format_count(cell.rows, 'row')}", cell.density, ours, dense)
    peers = {"dense": dense, **cell.peer_seconds}
    yield from with_peers(f"{stem}/forward", ours, peers, cell.flops, facts=facts, **size)
    yield from with_peers(
        f"{stem}/with gradients", cell.training_seconds, {}, 3 * cell.flops, **size
    )
    peer = cell.evicted_peer_seconds
    peers = {"best peer": peer} if peer else {}
    yield from with_peers(f"{stem}/evicted", cell.evicted_seconds, peers, cell.flops, **size)


def missing_peers() -> Iterator[Problem]:
    for name in sparse_peers.missing():
        yield Problem(
            f"linear/{name}", "skipped", "it is not installed", "install the [peers] extra"
        )


def findings(cells: Sequence[Cell], overheads: Overheads | None) -> Iterator[Finding]:
    yield from (own for cell in cells for own in cell_results(cell))
    yield from missing_peers()
    for field, value in vars(overheads).items() if overheads else ():
        name, _, unit = field.rpartition("_")
        if value:
            yield as_result(f"linear/overheads/{name}", value, unit="B" if unit == "bytes" else "s")


def _formatted(ratios: dict[str, float | None]) -> list[str]:
    return [
        "-" if ratios[n] is None else form.format(ratios[n]) for n, (_, form) in _COLUMNS.items()
    ]


def as_text(cells: Sequence[Cell], overheads: Overheads | None) -> Iterator[Table | str]:
    headings = [heading for heading, _ in _COLUMNS.values()]
    means = make_table("Geometric means", "blocks", "", *headings)
    for (block, rows), group in _groups(cells).items():
        case = "in", "out", "density", "rows", "forward"
        own = make_table(f"{block} blocks, {rows}", *case, *headings, "best\npeer")
        for cell in group:
            sizes = str(cell.ins), str(cell.outs), f"{100 * cell.density:g}%", str(cell.rows)
            time = format_seconds(cell.forward_seconds)
            own.add_row(*sizes, time, *_formatted(cell.ratios), cell.best_peer or "-")
        yield own
        means.add_row(block, rows, *_formatted(geometric_means(group)))
    yield means

    peak = format_flop_rate(median(cell.peak_flops_per_second for cell in cells))
    yield f"{environment.in_a_line()} The median peak in fp32 was {peak}."
    yield f"Least gain over dense: {min(c.dense_seconds / c.forward_seconds for c in cells):.2f}x."
    if sparse_peers.missing():
        yield f"Not installed, so not compared: {', '.join(sparse_peers.missing())}."
    if overheads:
        yield from _overhead_lines(overheads)


def _overhead_lines(found: Overheads) -> Iterator[str]:
    for name, ours, peer, theirs in (
        ("bw.linear", found.tiny_call_seconds, "F.linear", found.tiny_dense_call_seconds),
        ("bw.nn.Linear", found.tiny_module_seconds, "nn.Linear", found.tiny_dense_module_seconds),
    ):
        yield f"A tiny {name} takes {format_seconds(ours)}, {ours / theirs:.1f}x a tiny {peer}."
    yield (
        f"The slowest kernel compiles in {format_seconds(found.compile_seconds)}; the slowest "
        f"loads from the cache in {format_seconds(found.cache_load_seconds)}."
    )
    if found.large_layer_peak_bytes:
        yield (
            f"A {LARGE_SIDE} x {LARGE_SIDE} layer at 1% does a forward and backward pass of 64 "
            f"rows in a process of {format_bytes(found.large_layer_peak_bytes)}."
        )
