"""Sizes that are known only when a program is called: polynomials in its named sizes.

Equal polynomials have equal text, so `==` finds them. A named size is at least 1.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

_MAX_TEXT = 500

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "min": min,
    "max": max,
    "div": operator.floordiv,
}


@dataclass(frozen=True, order=True)
class _Factor:
    """A name, or one of the functions with its arguments."""

    text: str
    function: str | None = field(default=None, compare=False)
    arguments: tuple[Size, ...] = field(default=(), compare=False)

    def value(self, sizes: Mapping[str, int]) -> int:
        if self.function is None:
            return sizes[self.text]
        arguments = (evaluate(argument, sizes) for argument in self.arguments)
        return call(self.function, *arguments)  # type: ignore[return-value]


Terms = Mapping[tuple[_Factor, ...], int]


@dataclass(frozen=True)
class Expression:
    text: str
    terms: Terms = field(compare=False)

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Size) -> Size:
        total = Counter(self.terms)
        total.update(_terms(other))
        return _from_terms(total)

    def __mul__(self, other: Size) -> Size:
        total: Counter[tuple[_Factor, ...]] = Counter()
        for factors, coeff in self.terms.items():
            for others, other_coeff in _terms(other).items():
                total[tuple(sorted(factors + others))] += coeff * other_coeff
        return _from_terms(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return call("div", self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return call("div", other, self)


Size = int | Expression
Shape = tuple[Size, ...]


def _terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Expression) else {(): size}


def _from_terms(terms: Terms) -> Size:
    terms = {factors: terms[factors] for factors in sorted(terms, reverse=True) if terms[factors]}
    if not any(terms):
        return terms.get((), 0)
    text = ""
    for factors, coeff in terms.items():
        parts = [str(abs(coeff))] * (abs(coeff) != 1 or not factors) + [f.text for f in factors]
        text += (" - " if coeff < 0 else " + ") + " * ".join(parts)
    if len(text) > _MAX_TEXT:
        raise ValueError(f"a size is too intricate: the limit is {_MAX_TEXT} characters")
    return Expression(text[3:] if text[1] == "+" else "-" + text[3:], terms)


def size_named(name: str) -> Size:
    return _from_terms({(_Factor(name),): 1})


def is_never_negative(size: Size) -> bool:
    """True only where the coefficients prove it."""
    terms = _terms(size)
    rises = all(coeff > 0 for factors, coeff in terms.items() if factors)
    return rises and sum(terms.values()) >= 0 and not any(f.function for fs in terms for f in fs)


def _divide_exactly(a: Size, b: Size) -> Size | None:
    """None unless they are equal, or `b` is one term that divides each of `a`'s."""
    if a == b or len(_terms(b)) > 1:
        return 1 if a == b else None
    ((divisors, divisor),), terms = _terms(b).items(), {}
    for factors, coeff in _terms(a).items():
        if coeff % divisor or not Counter(divisors) <= Counter(factors):
            return None
        terms[tuple((Counter(factors) - Counter(divisors)).elements())] = coeff // divisor
    return _from_terms(terms)


def _as_quotient(size: Size) -> tuple[Size, int] | None:
    """A quotient plus a number as one quotient, which keeps a deep network's sizes short."""
    terms = dict(_terms(size))
    offset = terms.pop((), 0)
    match list(terms.items()):
        case [((_Factor(function="div", arguments=(above, int(below))),), 1)] if below > 0:
            return above + offset * below, below
    return None


def call(function: str, a: Size, b: Size) -> Size:
    """min, max, or div, which rounds down."""
    if function not in _FUNCTIONS:
        raise ValueError(f"a size can use {', '.join(_FUNCTIONS)}, but not {function!r}")
    if function == "div" and b == 0:
        raise ValueError("a size is divided by zero")
    if isinstance(a, int) and isinstance(b, int):
        return _FUNCTIONS[function](a, b)
    if function != "div":
        for high, low in ((a, b), (b, a)):
            if is_never_negative(high - low):
                return low if function == "min" else high
    elif isinstance(b, int) and all(n % b == 0 for factors, n in _terms(a).items() if factors):
        return _from_terms({factors: coeff // b for factors, coeff in _terms(a).items()})
    elif (quotient := _divide_exactly(a, b)) is not None:
        return quotient
    elif isinstance(b, int) and b > 0 and (inner := _as_quotient(a)):
        return call("div", inner[0], inner[1] * b)
    return _from_terms({(_Factor(f"{function}({a}, {b})", function, (a, b)),): 1})


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    total = 0
    for factors, coeff in size.terms.items():
        for factor in factors:
            coeff *= factor.value(sizes)
        total += coeff
    return total


def names_in(size: Size) -> set[str]:
    factors = [factor for factors in _terms(size) for factor in factors]
    nested = (names_in(argument) for factor in factors for argument in factor.arguments)
    return {factor.text for factor in factors if factor.function is None}.union(*nested)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def may_equal(a: Size, b: Size) -> bool:
    """What cannot be decided yet passes, and is checked again once the sizes are known."""
    return a == b or not (isinstance(a, int) and isinstance(b, int))


def may_be_ascending(*sizes: Size) -> bool:
    """Whether the sizes may be in ascending order. As in `may_equal`, symbolic ones pass."""
    known = [size for size in sizes if isinstance(size, int)]
    return known == sorted(known)


def may_match(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(may_equal, a, b))


def broadcast(*shapes: Shape) -> Shape:
    result: list[Size] = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        lengths = [shape[axis] for shape in shapes if -axis <= len(shape) and shape[axis] != 1]
        size = min(lengths, key=lambda length: isinstance(length, Expression), default=1)
        if not all(may_equal(size, other) for other in lengths):
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise ValueError(f"the shapes {listed} do not broadcast")
        result.append(size)
    return tuple(result)
