"""The GPU benchmarks' results, as data and as a table."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from blockwright.bench.kernel_sampling import sparse_facts, with_peers
from blockwright.bench.kernels.gpu_benchmarks import Measured
from blockwright.bench.report.tables import make_table
from blockwright.bench.results import Finding
from blockwright.core.units import format_flop_rate, format_seconds
from blockwright.tuning.gpu_info import GpuInfo


def break_even_densities(results: Sequence[Measured]) -> dict[str, float | None]:
    """Where a line through our times meets the dense time. None with only one density."""
    series: dict[str, list[Measured]] = defaultdict(list)
    for own in results:
        if own.density is not None and "dense" in own.peer_seconds:
            series[own.name].append(own)
    found: dict[str, float | None] = dict.fromkeys(series)
    for name, points in series.items():
        densities = [own.density or 0 for own in points]
        if len(set(densities)) > 1:
            slope, start = np.polyfit(
                densities, [own.seconds / own.peer_seconds["dense"] for own in points], 1
            )
            found[name] = float(np.clip((1 - start) / slope, 0, 1)) if slope > 0 else None
    return found


def findings(benchmark: str, like: Tensor, results: Iterable[Measured]) -> Iterator[Finding]:
    dtype = str(like.dtype).removeprefix("torch.")
    for own in results:
        stem, facts = f"{benchmark}/{dtype}/{own.name}", {"bytes": own.bytes} if own.bytes else {}
        if own.density is not None:
            stem += f", {100 * own.density:g}%"
            if dense := own.peer_seconds.get("dense"):
                facts |= sparse_facts(own.name, own.density, own.seconds, dense)
        about: Any = {"facts": facts, "device": str(like.device)}
        yield from with_peers(stem, own.seconds, own.peer_seconds, own.flops, **about)
        yield from own.notes


def as_text(card: GpuInfo, dtype: str, results: Sequence[Measured]) -> Iterator[object]:
    rows = make_table(
        f"{card.name} ({card.isa}), {dtype}", "", "density", "ours", "rate", "against"
    )
    for own in results:
        gains = (
            f"{name} {seconds / own.seconds:.2f}x" for name, seconds in own.peer_seconds.items()
        )
        density = "" if own.density is None else f"{100 * own.density:g}%"
        rows.add_row(
            own.name,
            density,
            format_seconds(own.seconds),
            format_flop_rate(own.flops / own.seconds),
            ", ".join(gains),
        )
    yield rows
    for name, even in break_even_densities(results).items():
        if even is not None:
            yield f"{name} breaks even with dense at a density of about {even:.0%}."
    yield from dict.fromkeys(note for own in results for note in own.notes)
