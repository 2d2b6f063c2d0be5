"""Describing a floating-point format."""

import math
import re
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

from blockwright.core.arguments import as_int

_SPECIALS = "ieee", "fn", "fnuz", "none"
_NAME = re.compile(r"float(\d+)_e(\d+)m(\d+)(?:b(\d+))?(fnuz|fn)?")
_ALIASES = {"float16": "float16_e5m10", "bfloat16": "float16_e8m7", "float32": "float32_e8m23"}
MAX_EXPONENT = 1023
"""Of float64, in which the rounding is done."""


@dataclass(frozen=True)
class Format:
    """A signed floating-point format to round to. It may be any that fits in float64.

    Args:
        exponent_bits: The width of the exponent: from 2 to 11 with `"ieee"` specials, and
            otherwise from 1 to 10.
        fraction_bits: The width of the fraction (the mantissa), up to 52. It may be 0, except with
            `"fn"` specials.
        specials: Which bit patterns are not numbers. With `"ieee"`, the top exponent holds
            infinity and NaN. With `"fn"`, the top pattern alone is NaN. With `"fnuz"`, minus zero
            is NaN. With `"none"`, every pattern is a number.
        max_exponent: The exponent of the largest number. Setting it moves the whole range. None
            gives the format's usual bias.
        subnormals: Without them, what rounds to less than `smallest_normal` becomes zero.
        stochastic: Round up or down at random, so that the mean is right. Otherwise rounding is to
            the nearest number, with ties to even.
        saturate: Turn what is too large into `largest`. Otherwise it becomes infinity with
            `"ieee"` specials, and NaN with `"fn"` or `"fnuz"`. `"none"` always saturates.

    Attributes:
        exponent_bits, fraction_bits, specials, max_exponent, subnormals, stochastic, saturate: As
            given. A format is immutable.

    Raises:
        TypeError: A width or `max_exponent` is not an int.
        ValueError: `specials` is unknown, or a width or `max_exponent` is out of range.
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
        is_ieee, why = self.specials == "ieee", f"for {self.specials!r} specials, within float64"
        as_int(self.exponent_bits, "exponent_bits", 1 + is_ieee, 10 + is_ieee, why)
        as_int(self.fraction_bits, "fraction_bits", int(self.specials == "fn"), 52, why)
        if self.max_exponent is not None:
            as_int(self.max_exponent, "max_exponent", self._min_top_exponent, MAX_EXPONENT, why)

    @classmethod
    def named(cls, name: object, **options: Any) -> Self:
        """Get the format of a signed floating-point dtype of PyTorch or `ml_dtypes`.

        With `saturate=False`, it rounds as `ml_dtypes` does, except that NaN always stays NaN.

        Args:
            name: The dtype, or its name, such as `"float8_e4m3fn"` or `"bfloat16"`.
            **options: Keyword arguments of `Format`.

        Returns:
            The format.

        Raises:
            ValueError: `name` is not such a format. float64 is `Format(11, 52)`.
        """
        text = str(getattr(name, "__name__", name)).removeprefix("torch.")
        match = _NAME.fullmatch(_ALIASES.get(text, text))
        if match is None or int(match[1]) != 1 + int(match[2]) + int(match[3]):
            raise ValueError(f"{name!r} is not a signed floating-point format, such as float8_e5m2")
        bits, exponent, fraction = map(int, match.groups()[:3])
        # The formats under 8 bits are called "fn", though they have no NaN.
        settings: dict[str, Any] = {
            "specials": "none" if bits < 8 and match[5] == "fn" else match[5] or "ieee"
        }
        if match[4]:
            settings["max_exponent"] = 2**exponent - 1 - (not match[5]) - int(match[4])
        return cls(exponent, fraction, **settings | options)

    @property
    def _binades(self) -> int:
        return (1 << self.exponent_bits) - 1 - (self.specials == "ieee")

    @property
    def _min_top_exponent(self) -> int:
        return -1022 + self._binades - 1

    @property
    def _top_exponent(self) -> int:
        usual = (1 << self.exponent_bits - 1) - (self.specials in ("ieee", "fnuz"))
        return usual if self.max_exponent is None else self.max_exponent

    @property
    def largest(self) -> float:
        """The largest finite number."""
        return math.ldexp(
            2 - (1 + (self.specials == "fn")) * 2.0**-self.fraction_bits, self._top_exponent
        )

    @property
    def smallest_normal(self) -> float:
        """The smallest positive number with full precision."""
        return math.ldexp(1, self._top_exponent - self._binades + 1)

    @property
    def smallest(self) -> float:
        """The smallest positive number."""
        return math.ldexp(self.smallest_normal, -self.fraction_bits * self.subnormals)
