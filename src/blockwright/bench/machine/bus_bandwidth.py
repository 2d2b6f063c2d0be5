"""How a collective's time becomes a bandwidth, as nccl-tests defines it."""

from collections.abc import Sequence
from typing import Any

from blockwright.bench.results import Result, format_count

# Each rank keeps one share of the data, which crosses no link.
_SPLIT = "all_gather", "reduce_scatter", "all_to_all", "gather", "scatter", "gather_or_scatter"


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth."""
    if collective == "all_reduce":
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
    **details: Any,
) -> Result:
    """Its value is the bus bandwidth. One rank has no bus, and gets its algorithm bandwidth."""
    return Result(
        f"collectives/{collective}/{'in_place' if in_place else 'out_of_place'}",
        "B/s",
        seconds,
        size * (bus_factor(collective, ranks) or 1),
        variant=", ".join([format_count(ranks, "rank"), *settings]),
        size=size,
        facts={"algorithm_bytes": size},
        **details,
    )
