"""The softmax's exponential, and tanh, in few instructions.

The relative error is about (2 + |x|) roundings, which is what rounding x itself costs.
"""

import functools
import math

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from blockwright.cpu.common.activations import polynomial
from blockwright.jit.scalars import f32, i32, i64
from blockwright.jit.values import Value


@functools.cache
def _fit(degree: int) -> list[float]:
    """P such that 2^r = 1 + r P(r) for |r| <= 1/2."""
    series = Polynomial([math.log(2) ** n / math.factorial(n) for n in range(1, 20)])
    # Only the terms that do not fit are approximated, which keeps the others free of rounding.
    kept = series.cutdeg(degree)
    rest = Chebyshev.interpolate(series - kept, degree, [-0.5, 0.5]).convert(kind=Polynomial)
    return [float(c) for c in np.asarray((kept + rest).coef)]


def _split(x: Value, extra_terms: int = 0) -> tuple[Value, Value, Value]:
    """(power, r, P) such that e^x = power (1 + r P). The power is 0 where it would be subnormal."""
    integer, fraction_bits, bias, degree = (
        (i32, 23, 127, 4) if x.scalar is f32 else (i64, 52, 1023, 10)
    )
    binary = (x * math.log2(math.e)).at_least(-bias)
    # This sum has no bits for a fraction, so it rounds, and its low bits are the biased exponent.
    rounder = 1.5 * 2.0**fraction_bits + bias
    shifted = binary + rounder
    rest = binary - (shifted - rounder)
    power = (shifted.cast("bitcast", integer) << fraction_bits).cast("bitcast", x.scalar)
    return power, rest, polynomial(rest, _fit(degree + extra_terms))


def exp(x: Value) -> Value:
    """e^x for x <= 0, with e^0 exactly 1 and e^-inf exactly 0."""
    power, rest, series = _split(x)
    return (rest * series + 1) * power


def tanh(x: Value) -> Value:
    # Through e^y - 1, which keeps its digits near zero.
    power, rest, series = _split(abs(x) * -2, extra_terms=1)
    less_one = power * (rest * series) + (power - 1)
    magnitude = less_one / (-2 - less_one)
    return (0 - magnitude).where(x < 0, magnitude)
