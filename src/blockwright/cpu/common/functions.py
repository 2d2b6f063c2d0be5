"""Elementary functions of fp32 vectors, with IEEE's special cases and no library calls.

Those that models seldom spend time in work in fp64, which makes their rounding a non-issue.
"""

import math

from blockwright.cpu.common.activations import (
    LN2_HIGH,
    LN2_LOW,
    exp_of_negative,
    normal_tail,
    polynomial,
)
from blockwright.jit.scalars import Scalar, boolean, f32, f64, i32, i64, u8
from blockwright.jit.values import Value

_SIGN = -(2**31)
# pi / 2 in pieces of about 20 bits, whose products with a count of quarter turns are exact.
_HALF_PI = 1.570796012878418, 3.139164164167596e-07, 6.223371969669989e-14, 2.0222662487959506e-21


def _widen(x: Value) -> Value:
    return x.cast("fpext", f64)


def _narrow(x: Value) -> Value:
    return x.cast("fptrunc", f32)


def negate(x: Value) -> Value:
    return (x.cast("bitcast", i32) ^ _SIGN).cast("bitcast", f32) if x.scalar is f32 else 0 - x


def _with_sign_of(magnitude: Value, x: Value) -> Value:
    return x.k.call(f"llvm.copysign.{x.suffix}", magnitude, x, returns=x)


def sqrt(x: Value) -> Value:
    return x.k.call(f"llvm.sqrt.{x.suffix}", x, returns=x)


def nearest(x: Value) -> Value:
    """Ties go to the even neighbour."""
    return _with_sign_of((abs(x) + 2.0**23 - 2.0**23).where(abs(x) < 2.0**23, x), x)


def floor(x: Value) -> Value:
    near = nearest(x)
    return (near - 1).where(near > x, near)


def ceil(x: Value) -> Value:
    return negate(floor(negate(x)))


def trunc(x: Value) -> Value:
    return _with_sign_of(floor(abs(x)), x)


def exp(x: Value) -> Value:
    clamped, rounder = x.at_least(-104).at_most(89), 1.5 * 2.0**23 + 254
    shifted = clamped * math.log2(math.e) + rounder
    exponent = shifted - rounder
    rest = clamped - exponent * LN2_HIGH - exponent * LN2_LOW
    # The power of two comes in halves, since the whole may be subnormal or infinite.
    both = shifted.cast("bitcast", i32) & 0x1FF
    first, second = ((half << 23).cast("bitcast", f32) for half in (both >> 1, both - (both >> 1)))
    return polynomial(rest, [1 / math.factorial(n) for n in range(8)]) * first * second


def _wide_exp(x: Value) -> Value:
    small = exp_of_negative(0 - abs(x))
    return small.where(x < 0, 1 / small)


def expm1(x: Value) -> Value:
    return x.where(abs(x) < 1e-7, _narrow(_wide_exp(_widen(x)) - 1))


def sigmoid(x: Value) -> Value:
    small = exp(0 - abs(x))
    return small.where(x < 0, 1) / (small + 1)


def _wide_log(x: Value) -> Value:
    """For fp64 that is not subnormal."""
    from_root_half = x.cast("bitcast", i64) + (0x3FF0000000000000 - 0x3FE6A09E667F3BCD)
    exponent = (from_root_half >> 52).cast("trunc", i32).cast("sitofp", f64) - 1023
    fraction = ((from_root_half & (2**52 - 1)) + 0x3FE6A09E667F3BCD).cast("bitcast", f64)
    ratio = (fraction - 1) / (fraction + 1)
    series = polynomial(ratio * ratio, [2 / n for n in range(1, 18, 2)])
    finite = (exponent * math.log(2) + ratio * series).where(x < math.inf, x)
    return finite.where(x > 0, x.like(-math.inf).where(x.equals(0), math.nan))


def log(x: Value) -> Value:
    return _narrow(_wide_log(_widen(x)))


def log1p(x: Value) -> Value:
    return x.where(abs(x) < 1e-7, _narrow(_wide_log(_widen(x) + 1)))


def power(x: Value, y: Value) -> Value:
    magnitude = _narrow(_wide_exp(_widen(y) * _wide_log(_widen(abs(x)))))
    magnitude = x.like(1).where(abs(x).equals(1) & (abs(y) > 0), magnitude)
    is_whole = nearest(y).equals(y)
    signed = _with_sign_of(magnitude, x)
    signed = signed.where(is_whole & ~nearest(y * 0.5).equals(y * 0.5), magnitude)
    signed = x.like(math.nan).where((x < 0) & (x > -math.inf) & ~is_whole, signed)
    return x.like(1).where(y.equals(0) | x.equals(1), signed)


def erf(x: Value) -> Value:
    wide = _widen(x)
    magnitude = _narrow(1 - 2 * normal_tail(abs(wide).at_most(9) * math.sqrt(2)))
    return (x * (2 / math.sqrt(math.pi))).where(abs(x) < 1e-4, _with_sign_of(magnitude, x))


def _sine(x: Value, quarter_turns: int) -> Value:
    """Beyond 2^32 the pieces of pi run out, and the result is only somewhere in [-1, 1]."""
    rest, rounder = _widen(x), 1.5 * 2.0**52
    shifted = rest * (2 / math.pi) + rounder
    for piece in _HALF_PI:
        rest = rest - (shifted - rounder) * piece
    rest = rest.at_least(-1).at_most(1)
    sine, cosine = (
        polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + odd) for n in range(7)])
        for odd in (1, 0)
    )
    quadrant = shifted.cast("bitcast", i64) + quarter_turns
    magnitude = (sine * rest).where((quadrant & 1).equals(0), cosine)
    return _narrow(magnitude.where((quadrant & 2).equals(0), 0 - magnitude))


def sin(x: Value) -> Value:
    return _sine(x, 0)


def cos(x: Value) -> Value:
    return _sine(x, 1)


def maximum(a: Value, b: Value) -> Value:
    """A NaN in either stays."""
    return a.at_least(b).where(b.equals(b), b)


def minimum(a: Value, b: Value) -> Value:
    return a.at_most(b).where(b.equals(b), b)


def quotient(a: Value, b: Value) -> Value:
    """Of integers, rounded towards zero. No divisor traps, though zero gives nonsense."""
    safe = b.where(~(b.equals(0) | b.equals(-1)), 1)
    return (0 - a).where(b.equals(-1), a.k.value(a.scalar, a.lanes, f"sdiv {a.typed}, {safe.ref}"))


def floor_quotient(a: Value, b: Value) -> Value:
    near = quotient(a, b)
    return (near - 1).where(~(near * b).equals(a) & ((a ^ b) < 0), near)


def convert(x: Value, to: Scalar) -> Value:
    if x.scalar is to:
        return x
    if to is boolean:
        return ~x.equals(0)
    if x.scalar is f32:
        # Frozen, because LLVM may do anything with a result that is out of range.
        return convert(x.cast("fptosi", i64).freeze(), to)
    is_unsigned = x.scalar in (boolean, u8)
    if to is f32:
        return x.cast("uitofp" if is_unsigned else "sitofp", to)
    if x.scalar is boolean or to.size > x.scalar.size:
        return x.cast("zext" if is_unsigned else "sext", to)
    return x.cast("trunc" if to.size < x.scalar.size else "bitcast", to)


def truncated_remainder(a: Value, b: Value) -> Value:
    """C's `fmod`, exactly. Each turn takes off 27 bits of the quotient, which fp64 has room for."""
    is_defined = (abs(a) < math.inf) & (abs(b) > 0)
    divisor = _widen(abs(b)).where(is_defined, 1)
    rest = a.k.variable(_widen(abs(a)).where(is_defined, 0))
    more = a.k.variable((rest >= divisor).any())
    with a.k.repeat(more):
        bits, divisor_bits = (x.cast("bitcast", i64) for x in (rest, divisor))
        excess = ((bits >> 52) - (divisor_bits >> 52) - 27).at_least(0)
        step = (divisor_bits + (excess << 52)).cast("bitcast", f64)
        left = rest - (rest / step + 2.0**52 - 2.0**52) * step
        rest.set((left + step).where(left < 0, left).where(rest >= divisor, rest))
        more.set((rest >= divisor).any())
    return _with_sign_of(_narrow(rest.get()), a).where(is_defined, math.nan)
