"""The dense benchmark's results, as data and as tables."""

import os
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import Any

from rich.table import Table

from blockwright.bench.kernel_sampling import with_peers
from blockwright.bench.kernels.gemm import Measured
from blockwright.bench.machine import environment
from blockwright.bench.report.tables import make_table
from blockwright.bench.results import Result
from blockwright.core.units import format_flop_rate, format_seconds


def _summaries(results: Sequence[Measured]) -> list[dict[str, Any]]:
    summaries = []
    for case in dict.fromkeys(result.case for result in results):
        ratios = [r.ratio for r in results if r.case == case and r.ratio is not None]
        if ratios:
            mean, least = geometric_mean(ratios), min(ratios)
            summaries.append(
                {"case": case, "shapes": len(ratios), "geometric_mean": mean, "least": least}
            )
    return summaries


def findings(results: Sequence[Measured]) -> Iterator[Result]:
    for own in results:
        stem = "gemm/{}/{}x{}x{}:{}, {}".format(own.case, *own.shape, own.storage)
        facts = {"error": own.error, "peer_errors": own.peer_errors}
        yield from with_peers(stem, own.seconds, own.peer_seconds, own.shape.flops, facts=facts)


def as_text(results: Sequence[Measured]) -> Iterator[Table | str]:
    headings = "case", "m", "n", "k", "op", "stored as", "time", "rate", "error"
    shapes = make_table("Every shape", *headings, "best peer", "its error", "against it")
    for r in results:
        peer_error = r.peer_errors.get(r.best_peer or "")
        shapes.add_row(
            r.case,
            *map(str, r.shape),
            r.storage,
            format_seconds(r.seconds),
            format_flop_rate(r.shape.flops / r.seconds),
            f"{r.error:.0e}",
            r.best_peer or "-",
            "-" if peer_error is None else f"{peer_error:.0e}",
            "-" if r.ratio is None else f"{r.ratio:.2f}x",
        )
    yield shapes
    means = make_table("Against the best peer", "case", "shapes", "geometric mean", "least")
    for s in _summaries(results):
        means.add_row(
            s["case"], str(s["shapes"]), f"{s['geometric_mean']:.2f}x", f"{s['least']:.2f}x"
        )
    yield means
    yield environment.in_a_line()
    if any(r.best_peer is None for r in results):
        yield "Packed weights were not compared: onnx and onnxruntime are not installed."
    if forced := [name for name in os.environ if name.startswith(("OPENBLAS_", "MKL_"))]:
        yield f"These settings may slow a peer down: {', '.join(sorted(forced))}."
