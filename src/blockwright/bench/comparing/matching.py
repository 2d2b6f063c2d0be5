"""Which results of two runs measure the same thing."""

from collections.abc import Callable, Hashable, Sequence

from blockwright.bench.results import Result, device_class, group_by

ResultPair = tuple[Result, Result]

# Another tool names its threads and devices in its own way, or not at all.
_FROM_STRICT_TO_LOOSE: Sequence[Callable[[Result], Hashable]] = (
    lambda result: (result.key, result.unit),
    lambda result: (result.name, result.size, result.unit, result.device),
    lambda result: (
        result.name,
        result.size,
        result.unit,
        device_class(result.device),
        result.variant,
    ),
    lambda result: (result.name, result.size, result.unit, device_class(result.device)),
)


def match(
    base: Sequence[Result], new: Sequence[Result]
) -> tuple[list[ResultPair], list[Result], list[Result]]:
    """The pairs, and what is left on each side. A loose match must be the only one possible."""
    partners: dict[int, Result] = {}
    for identify in _FROM_STRICT_TO_LOOSE:
        taken = {id(result) for result in partners.values()}
        olds, news = group_by(base, identify), group_by(new, identify)
        for key, (old, *others) in olds.items():
            candidates = news.get(key, [])
            is_free = id(old) not in partners and all(
                id(result) not in taken for result in candidates
            )
            if is_free and not others and len(candidates) == 1:
                partners[id(old)] = candidates[0]
        if len(partners) == min(len(base), len(new)):
            break
    taken = {id(result) for result in partners.values()}
    return (
        [(result, partners[id(result)]) for result in base if id(result) in partners],
        [result for result in base if id(result) not in partners],
        [result for result in new if id(result) not in taken],
    )
