"""The ways in which a tuned kernel may depart from the rule."""

from typing import Literal, NamedTuple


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
            for knob, value in self._asdict().items()
            if value != getattr(RULE, knob)
        ]
        return " ".join(changes) or "the rule"


RULE = Choice()
SETTINGS: dict[str, tuple[str, ...]] = {
    knob: literal.__args__ for knob, literal in Choice.__annotations__.items()
}
