"""Which results of two runs measure the same thing."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from blockwright.bench.results import Result, kind_of

Pair = tuple[Result, Result]

# Another tool names its threads and devices in its own way, or not at all.
_FROM_STRICT_TO_LOOSE: Sequence[Callable[[Result], Hashable]] = (
    lambda own: (own.key, own.unit),
    lambda own: (own.name, own.size, own.unit, own.device),
    lambda own: (own.name, own.size, own.unit, kind_of(own.device), own.variant),
    lambda own: (own.name, own.size, own.unit, kind_of(own.device)),
)


def grouped(
    results: Iterable[Result], by: Callable[[Result], Hashable]
) -> dict[Hashable, list[Result]]:
    groups: dict[Hashable, list[Result]] = {}
    for own in results:
        groups.setdefault(by(own), []).append(own)
    return groups


def match(
    base: Sequence[Result], new: Sequence[Result]
) -> tuple[list[Pair], list[Result], list[Result]]:
    """The pairs, and what is left on each side. A loose match must be the only one possible."""
    partners: dict[int, Result] = {}
    for by in _FROM_STRICT_TO_LOOSE:
        taken = {id(own) for own in partners.values()}
        olds, news = grouped(base, by), grouped(new, by)
        for key, (old, *others) in olds.items():
            candidates = news.get(key, [])
            is_free = id(old) not in partners and all(id(own) not in taken for own in candidates)
            if is_free and not others and len(candidates) == 1:
                partners[id(old)] = candidates[0]
        if len(partners) == min(len(base), len(new)):
            break
    taken = {id(own) for own in partners.values()}
    return (
        [(own, partners[id(own)]) for own in base if id(own) in partners],
        [own for own in base if id(own) not in partners],
        [own for own in new if id(own) not in taken],
    )
