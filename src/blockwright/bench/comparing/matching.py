"""Which results of two runs measure the same thing."""

from collections.abc import Callable, Hashable, Sequence

from blockwright.bench.results import Result, device_class, group_by

ResultPair = tuple[Result, Result]

# Another tool names its threads and devices in its own way, or not at all.
_FROM_STRICT_TO_LOOSE: Sequence[Callable[[Result], Hashable]] = (
    lambda r: (r.key, r.unit),
    lambda r: (r.name, r.size, r.unit, r.device),
    lambda r: (r.name, r.size, r.unit, device_class(r.device), r.variant),
    lambda r: (r.name, r.size, r.unit, device_class(r.device)),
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
            is_only_match = not others and len(candidates) == 1
            if is_only_match and id(old) not in partners and id(candidates[0]) not in taken:
                partners[id(old)] = candidates[0]
        if len(partners) == min(len(base), len(new)):
            break
    taken = {id(result) for result in partners.values()}
    return (
        [(result, partners[id(result)]) for result in base if id(result) in partners],
        [result for result in base if id(result) not in partners],
        [result for result in new if id(result) not in taken],
    )
