"""The kinds of product that the machine search settles, and the variants that it may try.

No variant changes the order of any sum, so results have the same bits before and after the search.
"""

from blockwright.tuning.choice import CORES, RULE, SETTINGS, Choice, Variants


def _variants(*knobs: str, **some: tuple[str, ...]) -> Variants:
    return {"core": CORES} | {knob: SETTINGS[knob][1:] for knob in knobs} | some


_ANY_BLOCKING = _variants("tile", "unroll", "blocking", "prefetch")

KINDS: dict[str, Variants] = {
    "thin forward": _ANY_BLOCKING,
    "square forward": _ANY_BLOCKING,
    "thin integer": _variants(),
    "square integer": _variants(),
    # Its rule fixes the orientation and, for a choice that `keeps_order`, the steps of the depth.
    "small dense": _variants("tile", "unroll", "blocking", "prefetch", packing=("all",)),
    "input gradient": _ANY_BLOCKING,
    # It rounds once for each panel, so its blocking stays.
    "weight gradient": _variants("tile", "prefetch", packing=("other",)),
}


def is_variant(kind: str, choice: Choice) -> bool:
    return all(
        value == getattr(RULE, knob) or value in KINDS[kind].get(knob, ())
        for knob, value in choice.knobs().items()
    )
