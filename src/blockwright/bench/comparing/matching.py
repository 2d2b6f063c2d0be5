"""Which results of two runs measure the same thing."""

import re
from collections.abc import Callable, Hashable, Sequence

from blockwright.bench.results import Result, device_class, group_by

ResultPair = tuple[Result, Result]

# Only the newer logs of rocSHMEM name its back end, and one is often compared with another.
_BACK_END = re.compile(r"^B=\S+ ")
_SHAPE = re.compile(r"\d+x\d+x\d+|batch \d+|head size \d+|causal")


def _describe_work(result: Result) -> Hashable:
    """Products or attention of other shapes are other work, however loosely they are matched."""
    has_shape = result.name.startswith(("compute/", "hipblaslt/", "dense_attention/"))
    return result.name, result.unit, *_SHAPE.findall(result.variant * has_shape)


def _without_back_end(result: Result) -> str:
    return _BACK_END.sub("", result.variant)


# Another tool names its threads and devices in its own way, or not at all.
_FROM_STRICT_TO_LOOSE: Sequence[Callable[[Result], Hashable]] = (
    lambda r: (r.name, r.unit, r.device, r.variant),
    lambda r: (r.name, r.unit, r.device, _without_back_end(r)),
    lambda r: (_describe_work(r), r.device),
    lambda r: (r.name, r.unit, device_class(r.device), r.variant),
    lambda r: (_describe_work(r), device_class(r.device)),
)


def _index_lone_series(
    results: Sequence[Result], identify: Callable[[Result], Hashable]
) -> dict[Hashable, Result]:
    """A variant must stand alone at every size, or two sweeps would meet where a third ends."""
    return {
        (identity, result.size): result
        for identity, group in group_by(results, identify).items()
        if len({(member.variant, member.device) for member in group}) == 1
        for result in group
    }


def match(
    base: Sequence[Result], new: Sequence[Result]
) -> tuple[list[ResultPair], list[Result], list[Result]]:
    """The pairs, and what is left on each side. A loose match must be the only one possible."""
    partners: dict[int, Result] = {}
    for identify in _FROM_STRICT_TO_LOOSE:
        taken = {id(result) for result in partners.values()}
        news = _index_lone_series(new, identify)
        for key, old in _index_lone_series(base, identify).items():
            if key in news and id(old) not in partners and id(news[key]) not in taken:
                partners[id(old)] = news[key]
        if len(partners) == min(len(base), len(new)):
            break
    taken = {id(result) for result in partners.values()}
    return (
        [(result, partners[id(result)]) for result in base if id(result) in partners],
        [result for result in base if id(result) not in partners],
        [result for result in new if id(result) not in taken],
    )
