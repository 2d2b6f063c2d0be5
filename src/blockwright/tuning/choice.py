"""The ways in which a tuned kernel may depart from the rule."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

from blockwright.jit.target import Core

Variants = Mapping[str, tuple[str, ...]]
"""The values that a search tries for each knob."""


class Choice(NamedTuple):
    """The defaults are the rule. Only these few values are ever accepted from a file."""

    tile: Literal["rule", "other"] = "rule"
    unroll: Literal["rule", "less", "more"] = "rule"
    blocking: Literal["rule", "smaller", "larger"] = "rule"
    """How much of L2 the resident operand takes."""
    packing: Literal["rule", "other", "all"] = "rule"
    """Which activations or operand each thread copies. "all" copies both dense operands."""
    prefetch: Literal["on", "off"] = "on"
    threads: Literal["rule", "half", "all"] = "rule"
    core: Literal["rule", Core] = "rule"
    """Whose tile rules to follow, if not those that the CPU's name suggests."""
    keeps_order: bool = False
    """The knobs give way wherever they would reorder a sum. This is no knob, and is not stored."""

    def knobs(self) -> dict[str, str]:
        return {knob: getattr(self, knob) for knob in SETTINGS}

    @property
    def cache_scale(self) -> float:
        return {"rule": 1.0, "smaller": 0.6, "larger": 1.7}[self.blocking]

    def unroll_factor(self, rule: int) -> int:
        return {"rule": rule, "less": max(rule // 2, 1), "more": rule * 2}[self.unroll]

    def thread_count(self, rule: int, available: int) -> int:
        return {"rule": rule, "half": max(rule // 2, 1), "all": available}[self.threads]

    def __str__(self) -> str:
        changes = [
            f"{knob}={value}"
            for knob, value in self.knobs().items()
            if value != getattr(RULE, knob)
        ]
        return " ".join(changes) or "the rule"


RULE = Choice()
SETTINGS: dict[str, tuple[str, ...]] = {
    knob: values for knob, hint in Choice.__annotations__.items() if (values := get_args(hint))
}
CORES: tuple[str, ...] = get_args(Core)
SHAPE_CLASS_VARIANTS: Variants = {
    knob: values[1:] for knob, values in SETTINGS.items() if knob != "core"
}
