"""The sparse linear benchmark's results, as data and as tables."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from blockwright.bench.kernel_sampling import Measurement, sparse_facts
from blockwright.bench.kernels import sparse_peers
from blockwright.bench.kernels.linear import LinearCaseTimes, geometric_means
from blockwright.bench.kernels.overheads import LARGE_SIDE, Overheads
from blockwright.bench.machine import environment
from blockwright.bench.report.tables import make_table
from blockwright.bench.results import Finding, Problem, Result, format_count, group_by
from blockwright.bench.sampling import as_result
from blockwright.core.extras import install_advice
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


def as_results(case: LinearCaseTimes) -> Iterator[Result]:
    """Every contender is credited with the FLOPs of the blocks present, the dense one too."""
    series = "{}x{} blocks, {}x{}".format(*case.block, case.ins, case.outs)
    stem = f"linear/{series}, {100 * case.density:g}%"
    size: Any = {"size": case.rows, "size_unit": "rows"}
    ours, dense = case.forward_seconds, case.dense_seconds
    facts: dict[str, Any] = {
        "bytes": case.bytes,
        "peak": case.peak_flops_per_second,
        "ratios": case.ratios,
    }
    facts |= sparse_facts(f"{series}, {format_count(case.rows, 'row')}", case.density, ours, dense)
    evicted = {"ours": case.evicted_seconds}
    if case.evicted_peer_seconds:
        evicted["best peer"] = case.evicted_peer_seconds
    forward = {"ours": ours, "dense": dense, **case.peer_seconds}
    for measurement in (
        Measurement("forward", forward, case.flops, facts),
        Measurement("with gradients", {"ours": case.training_seconds}, 3 * case.flops),
        Measurement("evicted", evicted, case.flops),
    ):
        yield from measurement.as_results(f"{stem}/{measurement.name}", **size)


def report_missing_peers() -> Iterator[Problem]:
    reason, remedy = "it is not installed", install_advice("peers")
    for name in sparse_peers.missing_peers():
        yield Problem(f"linear/{name}", "skipped", reason, remedy)


def as_findings(cases: Sequence[LinearCaseTimes], overheads: Overheads | None) -> Iterator[Finding]:
    yield from (result for case in cases for result in as_results(case))
    yield from report_missing_peers()
    for field, value in vars(overheads).items() if overheads else ():
        name, _, unit = field.rpartition("_")
        if value:
            yield as_result(f"linear/overheads/{name}", value, unit="B" if unit == "bytes" else "s")


def _format_ratios(ratios: dict[str, float | None]) -> list[str]:
    return [
        "-" if ratios[name] is None else template.format(ratios[name])
        for name, (_, template) in _COLUMNS.items()
    ]


def as_tables(cases: Sequence[LinearCaseTimes], overheads: Overheads | None) -> Iterator[object]:
    headings = [heading for heading, _ in _COLUMNS.values()]
    means = make_table("Geometric means", "blocks", "", *headings)
    # One row is bound by memory and the rest by arithmetic, so their means are kept apart.
    groups = group_by(cases, lambda case: (case.block, "one row" if case.rows == 1 else "batches"))
    for sides, rows in sorted(groups, key=lambda key: key[1]):
        block, group = "{}x{}".format(*sides), groups[sides, rows]
        first = "in", "out", "density", "rows", "forward"
        table = make_table(f"{block} blocks, {rows}", *first, *headings, "best\npeer")
        for case in group:
            sizes = str(case.ins), str(case.outs), f"{100 * case.density:g}%", str(case.rows)
            time = format_seconds(case.forward_seconds)
            table.add_row(*sizes, time, *_format_ratios(case.ratios), case.best_peer or "-")
        yield table
        means.add_row(block, rows, *_format_ratios(geometric_means(group)))
    yield means

    peak = format_flop_rate(median(case.peak_flops_per_second for case in cases))
    yield f"{environment.describe_briefly()} The median peak in fp32 was {peak}."
    yield f"Least gain over dense: {min(c.dense_seconds / c.forward_seconds for c in cases):.2f}x."
    if sparse_peers.missing_peers():
        yield f"Not installed, so not compared: {', '.join(sparse_peers.missing_peers())}."
    if overheads:
        yield from _describe_overheads(overheads)


def _describe_overheads(costs: Overheads) -> Iterator[str]:
    for name, ours, peer, theirs in (
        ("bw.linear", costs.tiny_call_seconds, "F.linear", costs.tiny_dense_call_seconds),
        ("bw.nn.Linear", costs.tiny_module_seconds, "nn.Linear", costs.tiny_dense_module_seconds),
    ):
        yield f"A tiny {name} takes {format_seconds(ours)}, {ours / theirs:.1f}x a tiny {peer}."
    yield (
        f"The slowest kernel compiles in {format_seconds(costs.compile_seconds)}; the slowest "
        f"loads from the cache in {format_seconds(costs.cache_load_seconds)}."
    )
    if costs.large_layer_peak_bytes:
        yield (
            f"A {LARGE_SIDE} x {LARGE_SIDE} layer at 1% does a forward and backward pass of 64 "
            f"rows in a process of {format_bytes(costs.large_layer_peak_bytes)}."
        )
