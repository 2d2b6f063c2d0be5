"""The attention benchmark's results, as data and as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich.table import Table

from blockwright.bench import environment
from blockwright.bench.attention import Measured, Setup
from blockwright.bench.tables import table
from blockwright.core.units import format_bytes, format_seconds

FORMAT_VERSION = 1


def as_data(setup: Setup, results: Sequence[Measured]) -> dict[str, Any]:
    return {
        "benchmark": "attention",
        "format_version": FORMAT_VERSION,
        "environment": environment.describe(),
        "setup": setup._asdict(),
        "results": [asdict(result) for result in results],
    }


def _comparison(ours: float, name: str, other: float) -> str:
    if not (ours > 0 and other > 0):
        return "-"
    if "SDPA" in name or "Flex" in name:
        return f"{other / ours:.2f}x as fast"
    return f"{ours / other:.1%} of it" if ours < other else f"{ours / other:.1f}x as much"


def as_text(setup: Setup, results: Sequence[Measured]) -> Iterator[Table | str]:
    title = (
        f"Batch {setup.batch}, {setup.heads} heads of {setup.head_size}, {setup.length} tokens, "
        f"{setup.dtype}, blocks of {setup.block}"
    )
    rows = table(title, "measure", "ours", "of peak", "error", "beside", "its figure", "ours is")
    for r in results:
        show = format_seconds if r.unit == "s" else format_bytes
        own = [
            r.name,
            show(r.value),
            "" if r.share_of_peak is None else f"{r.share_of_peak:.0%}",
            "" if r.error is None else f"{r.error:.0e}",
        ]
        for name, other in r.others.items():
            rows.add_row(*own, name, show(other), _comparison(r.value, name, other))
            own = [""] * len(own)
        if not r.others:
            rows.add_row(*own)
    yield rows
    yield from dict.fromkeys(r.note for r in results if r.note)
    yield environment.in_a_line()
