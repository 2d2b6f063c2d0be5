"""How a collective's time becomes a bandwidth, as nccl-tests defines it."""

from collections.abc import Mapping, Sequence
from typing import Any

from blockwright.bench.results import Result, format_count

# Each rank keeps one share of the data, which crosses no link.
_SPLIT = {
    *("all_gather", "reduce_scatter", "all_to_all", "alltoallv", "hypercube"),
    *("gather", "scatter", "gather_or_scatter"),
}


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over size / time."""
    if collective in ("all_reduce", "all_reduce_bias"):
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if collective in _SPLIT else 1


def collective_result(
    collective: str,
    seconds: Sequence[float],
    *,
    in_place: bool,
    size: int,
    ranks: int,
    settings: Sequence[str] = (),
    facts: Mapping[str, Any] | None = None,
    **details: Any,
) -> Result:
    """Its value is the bus bandwidth. One rank has no bus, and gets its algorithm bandwidth."""
    work = size * (bus_factor(collective, ranks) or 1)
    # The hypercube test leaves a rank's own share out of its algorithm bandwidth too.
    algorithm_bytes = work if collective == "hypercube" else size
    return Result(
        f"collectives/{collective}/{'in_place' if in_place else 'out_of_place'}",
        "B/s",
        seconds,
        work,
        variant=", ".join([format_count(ranks, "rank"), *settings]),
        size=size,
        facts={"algorithm_bytes": algorithm_bytes, **(facts or {})},
        **details,
    )
