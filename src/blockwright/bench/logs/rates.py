"""Checking a log's rates against the sizes and times beside them."""

from collections.abc import Iterator
from typing import NamedTuple

from blockwright.bench.logs.log_text import Log
from blockwright.core.units import scale_of

_SLACK = 0.003


class PrintedNumber(NamedTuple):
    """A figure, and how far rounding may have moved it."""

    value: float
    error: float

    @classmethod
    def read(cls, word: str, scale: float = 1) -> "PrintedNumber":
        digits, _, exponent = word.lower().partition("e")
        step = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
        return cls(float(word) * scale, step * scale / 2)

    def times(self, factor: float) -> "PrintedNumber":
        return PrintedNumber(self.value * factor, self.error * factor)

    def divide_into(self, amount: float) -> "PrintedNumber":
        """`amount` divided by this."""
        if self.value <= self.error:
            return PrintedNumber(0, float("inf"))
        quotient = amount / self.value
        return PrintedNumber(quotient, amount / (self.value - self.error) - quotient)

    def agrees_with(self, other: "PrintedNumber") -> bool:
        return abs(self.value - other.value) <= self.error + other.error + _SLACK * self.value


def _other_base(label: str) -> str:
    """GiB/s for GB/s, and the other way round."""
    return label.replace("iB", "B") if "iB" in label else label.replace("B", "iB").replace("k", "K")


class RateChecker:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._mislabelled: dict[str, int] = {}
        self._unexplained: list[int] = []

    def check(
        self, line: int, word: str, label: str, implied: PrintedNumber, *, meant: str | None = None
    ) -> PrintedNumber:
        """The rate in bytes a second, from whichever of the two figures has more digits.

        `meant` is the unit that the tool is known to use, whatever its label says.
        """
        printed = PrintedNumber.read(word)
        for unit in dict.fromkeys((meant or label, label, _other_base(label))):
            rate = printed.times(scale_of(unit)[0])
            if rate.agrees_with(implied):
                if unit != label:
                    self._mislabelled.setdefault(label, line)
                return min(rate, implied, key=lambda number: number.error)
        self._unexplained.append(line)
        return printed.times(scale_of(meant or label)[0])

    def check_flops(self, line: int, rate: PrintedNumber, implied: PrintedNumber) -> float:
        if not rate.value:
            raise self._log.error(line, "the rate is zero")
        if not rate.agrees_with(implied):
            self._unexplained.append(line)
        return rate.value

    def warnings(self) -> Iterator[str]:
        for label, line in self._mislabelled.items():
            yield (
                f"{self._log.name}, line {line}: the rates are labelled {label}, but they are in "
                f"{_other_base(label)}, and were read so."
            )
        if self._unexplained:
            yield (
                f"{self._log.name}, line {self._unexplained[0]}: the rate does not follow from the "
                f"size and the time. {len(self._unexplained)} such rates were taken as printed."
            )
