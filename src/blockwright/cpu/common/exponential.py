"""The softmax's exponential, and tanh, in few instructions.

The relative error is about (2 + |x|) roundings, which is what rounding x itself costs.
"""

import functools
import math

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from blockwright.cpu.common.activations import polynomial
from blockwright.jit.scalars import f32, i16, i32, i64
from blockwright.jit.values import Value

_COARSE_DEGREE = 2  # within 1.8e-3, which is half of a bfloat16's rounding; 3 gives 8e-5
_FRACTION_ABOVE_FLOOR, _CURRENT_ROUNDING = 9, 4  # operands of AVX-512's instructions


@functools.cache
def _fit(degree: int) -> list[float]:
    """P such that 2^r = 1 + r P(r) for |r| <= 1/2."""
    series = Polynomial([math.log(2) ** n / math.factorial(n) for n in range(1, 20)])
    # Only the terms that do not fit are approximated, which keeps the others free of rounding.
    kept = series.cutdeg(degree)
    rest = Chebyshev.interpolate(series - kept, degree, [-0.5, 0.5]).convert(kind=Polynomial)
    return [float(c) for c in np.asarray((kept + rest).coef)]


@functools.cache
def _coarse_fit(least: float) -> list[float]:
    """2^r for r from `least` to `least` + 1, with nearly the least relative error."""
    r = least + (Chebyshev.basis(64).roots().real + 1) / 2
    return [float(c) for c in np.polyfit(r, 2**r, _COARSE_DEGREE, w=2**-r)[::-1]]


def _split_binary(x: Value) -> tuple[Value, Value]:
    """(power, r) such that 2^x = power 2^r. The power is 0 where it would be subnormal."""
    integer, fraction_bits, bias = (i32, 23, 127) if x.scalar is f32 else (i64, 52, 1023)
    binary = x.at_least(-bias)
    # This sum has no bits for a fraction, so it rounds, and its low bits are the biased exponent.
    rounder = 1.5 * 2.0**fraction_bits + bias
    shifted = binary + rounder
    rest = binary - (shifted - rounder)
    return (shifted.cast("bitcast", integer) << fraction_bits).cast("bitcast", x.scalar), rest


def _split(x: Value, extra_terms: int = 0) -> tuple[Value, Value, Value]:
    """(power, r, P) such that e^x = power (1 + r P)."""
    power, rest = _split_binary(x * math.log2(math.e))
    degree = 4 if x.scalar is f32 else 10
    return power, rest, polynomial(rest, _fit(degree + extra_terms))


def exp(x: Value) -> Value:
    """e^x for x <= 0, with e^0 exactly 1 and e^-inf exactly 0."""
    power, rest, series = _split(x)
    return (rest * series + 1) * power


def coarse_exp2(x: Value, gain: float) -> Value:
    """`gain` 2^x for one float32 vector of x <= 0, as exact as a bfloat16 needs. 2^-inf is 0."""
    k = x.k
    if not (k.target.isa == "avx512" and k.target.has("avx512dq")):
        power, rest = _split_binary(x)
        return polynomial(rest, [gain * c for c in _coarse_fit(-0.5)]) * power
    unmasked = x, k.constant(-1, i16), k.constant(_CURRENT_ROUNDING, i32)
    mode = k.constant(_FRACTION_ABOVE_FLOOR, i32)
    rest = k.call("llvm.x86.avx512.mask.reduce.ps.512", x, mode, *unmasked, returns=x)
    series = polynomial(rest, [gain * c for c in _coarse_fit(0.0)])
    return k.call("llvm.x86.avx512.mask.scalef.ps.512", series, x, *unmasked, returns=x)


def tanh(x: Value) -> Value:
    # Through e^y - 1, which keeps its digits near zero.
    power, rest, series = _split(abs(x) * -2, extra_terms=1)
    less_one = power * (rest * series) + (power - 1)
    magnitude = less_one / (-2 - less_one)
    return (0 - magnitude).where(x < 0, magnitude)
