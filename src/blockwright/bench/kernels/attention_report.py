"""The attention benchmark's results, as data and as a table."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.table import Table

from blockwright.bench.kernel_sampling import with_peers
from blockwright.bench.kernels.attention import Measured, Setup
from blockwright.bench.machine import environment
from blockwright.bench.report.tables import make_table
from blockwright.bench.results import Finding
from blockwright.bench.sampling import as_result
from blockwright.core.units import format_bytes, format_seconds


def _is_peer(name: str) -> bool:
    return "SDPA" in name or "Flex" in name


def findings(setup: Setup, results: Sequence[Measured]) -> Iterator[Finding]:
    for own in results:
        stem = f"attention/{setup.title}/{own.name}"
        size: Any = {"size": setup.length, "size_unit": "tokens"}
        if all(map(_is_peer, own.others)):
            facts = {"error": own.error, "of_peak": own.share_of_peak}
            yield from with_peers(stem, own.value, own.others, own.flops, facts=facts, **size)
        else:
            for name, value in {"ours": own.value, **own.others}.items():
                if value > 0:
                    yield as_result(f"{stem}/{name}", value, unit=own.unit, **size)
        yield from filter(None, [own.note])


def _comparison(ours: float, name: str, other: float) -> str:
    if not (ours > 0 and other > 0):
        return "-"
    if _is_peer(name):
        return f"{other / ours:.2f}x as fast"
    return f"{ours / other:.1%} of it" if ours < other else f"{ours / other:.1f}x as much"


def as_text(setup: Setup, results: Sequence[Measured]) -> Iterator[Table | str]:
    title = (
        f"Batch {setup.batch}, {setup.heads} heads of {setup.head_dim}, {setup.length} tokens, "
        f"{setup.dtype}, blocks of {setup.block}"
    )
    rows = make_table(
        title, "measure", "ours", "of peak", "error", "beside", "its figure", "ours is"
    )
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
