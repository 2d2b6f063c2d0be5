"""Describing a floating-point format."""

import math
import re
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

from blockwright.core.arguments import as_int

_SPECIALS = "ieee", "fn", "fnuz", "none"
_NAME = re.compile(r"float(\d+)_e(\d+)m(\d+)(?:b(\d+))?(fnuz|fn)?")
_ALIASES = {"float16": "float16_e5m10", "bfloat16": "float16_e8m7", "float32": "float32_e8m23"}
MOST_EXPONENT = 1023
"""Of float64, in which the rounding is done."""


@dataclass(frozen=True)
class Format:
    """A sign, an exponent and a fraction. `specials` says which codes are not numbers.

    "ieee": the top exponent. "fn": the top code. "fnuz": minus zero. "none": all are numbers.
    `max_exponent` moves the range, and is by default the usual one. Without `saturate`, what is too
    large becomes infinite, or NaN if the format has that alone.
    """

    exponent_bits: int
    fraction_bits: int
    _: KW_ONLY
    specials: Literal["ieee", "fn", "fnuz", "none"] = "ieee"
    max_exponent: int | None = None
    subnormals: bool = True
    stochastic: bool = False
    saturate: bool = True

    def __post_init__(self) -> None:
        if self.specials not in _SPECIALS:
            raise ValueError(f"specials must be one of {_SPECIALS}, got {self.specials!r}")
        least, why = (
            1 + (self.specials == "ieee"),
            f"for {self.specials!r} specials, within float64",
        )
        as_int(self.exponent_bits, "exponent_bits", least, 10 + (self.specials == "ieee"), why)
        as_int(self.fraction_bits, "fraction_bits", int(self.specials == "fn"), 52, why)
        if self.max_exponent is not None:
            as_int(self.max_exponent, "max_exponent", self._lowest_top, MOST_EXPONENT, why)

    @classmethod
    def named(cls, name: object, **options: Any) -> Self:
        """The format of a dtype of PyTorch or `ml_dtypes`, such as "float8_e4m3fn"."""
        text = str(getattr(name, "__name__", name)).removeprefix("torch.")
        found = _NAME.fullmatch(_ALIASES.get(text, text))
        if found is None or int(found[1]) != 1 + int(found[2]) + int(found[3]):
            raise ValueError(f"{name!r} is not a signed floating-point format, such as float8_e5m2")
        bits, exponent, fraction = map(int, found.groups()[:3])
        # The formats under 8 bits are called "fn", though they have no NaN.
        settings: dict[str, Any] = {
            "specials": "none" if bits < 8 and found[5] == "fn" else found[5] or "ieee"
        }
        if found[4]:
            settings["max_exponent"] = 2**exponent - 1 - (not found[5]) - int(found[4])
        return cls(exponent, fraction, **settings | options)

    @property
    def _binades(self) -> int:
        return (1 << self.exponent_bits) - 1 - (self.specials == "ieee")

    @property
    def _lowest_top(self) -> int:
        return -1022 + self._binades - 1

    @property
    def _top(self) -> int:
        usual = (1 << self.exponent_bits - 1) - (self.specials in ("ieee", "fnuz"))
        return usual if self.max_exponent is None else self.max_exponent

    @property
    def largest(self) -> float:
        return math.ldexp(2 - (1 + (self.specials == "fn")) * 2.0**-self.fraction_bits, self._top)

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, self._top - self._binades + 1)

    @property
    def smallest(self) -> float:
        """Above zero."""
        return math.ldexp(self.smallest_normal, -self.fraction_bits * self.subnormals)
