"""Holding a log's rates against its own sizes and times."""

from collections.abc import Iterator
from typing import NamedTuple

from blockwright.bench.logs.cleaning import Log
from blockwright.core.units import scale_of

_SLACK = 0.003


class Printed(NamedTuple):
    """A figure, and how far rounding may have moved it."""

    value: float
    error: float

    @classmethod
    def read(cls, word: str, scale: float = 1) -> "Printed":
        digits, _, exponent = word.lower().partition("e")
        step = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
        return cls(float(word) * scale, step * scale / 2)

    def times(self, factor: float) -> "Printed":
        return Printed(self.value * factor, self.error * factor)

    def under(self, amount: float) -> "Printed":
        """`amount` divided by this."""
        if self.value <= self.error:
            return Printed(0, float("inf"))
        return Printed(
            amount / self.value, amount / (self.value - self.error) - amount / self.value
        )

    def agrees_with(self, other: "Printed") -> bool:
        return abs(self.value - other.value) <= self.error + other.error + _SLACK * self.value


def _twin(label: str) -> str:
    """GiB/s for GB/s, and the other way round."""
    return label.replace("iB", "B") if "iB" in label else label.replace("B", "iB").replace("k", "K")


class Rates:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._mislabelled: dict[str, int] = {}
        self._unexplained: list[int] = []

    def checked(
        self, line: int, word: str, label: str, implied: Printed, *, meant: str | None = None
    ) -> Printed:
        """The rate in bytes a second, from whichever of the two figures has more digits.

        `meant` is the unit that the tool is known to use, whatever its label says.
        """
        printed = Printed.read(word)
        for unit in dict.fromkeys((meant or label, label, _twin(label))):
            rate = printed.times(scale_of(unit)[0])
            if rate.agrees_with(implied):
                if unit != label:
                    self._mislabelled.setdefault(label, line)
                return min(rate, implied, key=lambda own: own.error)
        self._unexplained.append(line)
        return printed.times(scale_of(meant or label)[0])

    def warnings(self) -> Iterator[str]:
        for label, line in self._mislabelled.items():
            yield (
                f"{self._log.name}, line {line}: the rates are labelled {label}, but they are in "
                f"{_twin(label)}, and were read so."
            )
        if self._unexplained:
            yield (
                f"{self._log.name}, line {self._unexplained[0]}: the rate does not follow from the "
                f"size and the time. {len(self._unexplained)} such rates were taken as printed."
            )
