"""Activations on vectors, accurate to a few units in the last place and with no library calls."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from blockwright.jit.scalars import f32, i32, i64
from blockwright.jit.values import Value, concatenate

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
LN2_HIGH = 0.693359375
LN2_LOW = -2.1219444005469058e-4


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def exp_of_negative(x: Value) -> Value:
    """e^x for x <= 0. Results too small to be normal numbers are zero."""
    integer, fraction_bits, bias, least, terms = (
        (i32, 23, 127, -87.0, 8) if x.scalar is f32 else (i64, 52, 1023, -708.0, 14)
    )
    clamped = x.at_least(least)
    # This sum has no bits for a fraction, so it rounds, and its low bits are the biased exponent.
    rounder = 1.5 * 2.0**fraction_bits + bias
    shifted = clamped * math.log2(math.e) + rounder
    exponent = shifted - rounder
    rest = clamped - exponent * LN2_HIGH - exponent * LN2_LOW
    power = (shifted.cast("bitcast", integer) << fraction_bits).cast("bitcast", x.scalar)
    result = polynomial(rest, [1 / math.factorial(n) for n in range(terms)]) * power
    return x.like(0).where(x < least, result)


def times_sigmoid(z: Value, argument: Value) -> Value:
    small = exp_of_negative(0 - abs(argument))
    return z * small.where(argument < 0, 1) / (small + 1)


_TAIL_SCALE = 0.25


@functools.cache
def _normal_tail_fit(reach: float, degree: int) -> list[float]:
    """P such that the normal tail beyond a is exp(-a^2 / 2) t P(t - 1/2), t = 1 / (1 + a / 4)."""

    def smooth_part(centred: float) -> float:
        t = centred + 0.5
        z = (1 / t - 1) / _TAIL_SCALE / math.sqrt(2)
        # The exponential would magnify the rounding of z^2 hundreds of times.
        lost = float(Fraction(z) ** 2 - Fraction(z * z))
        return math.erfc(z) / 2 * math.exp(z * z) * (1 + lost) / t

    domain = [1 / (1 + _TAIL_SCALE * reach) - 0.5, 0.5]

    def refine(fit: Polynomial) -> Polynomial:
        error = np.vectorize(lambda centred: smooth_part(centred) - fit(centred))
        return fit + Chebyshev.interpolate(error, degree, domain).convert(kind=Polynomial)

    # The second pass removes the rounding errors of the first.
    return [float(c) for c in refine(refine(Polynomial([0.0]))).coef]


def normal_tail(z: Value) -> Value:
    """The chance that a standard normal number is above |z|."""
    fit = _normal_tail_fit(13.5, 9) if z.scalar is f32 else _normal_tail_fit(37.0, 22)
    t = 1 / (abs(z) * _TAIL_SCALE + 1)
    return exp_of_negative(z * z * -0.5) * t * polynomial(t - 0.5, fit)


def _gelu(z: Value) -> Value:
    tail = normal_tail(z)
    return z * tail.where(z < 0, 1 - tail)


_ROUGH_REACH = 4.25


@functools.cache
def _rough_fit() -> list[float]:
    """P such that the normal distribution function is 1/2 + z P(z^2), within the reach."""
    z = _ROUGH_REACH * np.cos(np.linspace(0, math.pi / 2, 200, endpoint=False))
    exact = np.vectorize(math.erf)(z / math.sqrt(2)) / 2 / z
    return [float(c) for c in Polynomial.fit(z * z, exact, 8, w=z * (z + 1)).convert().coef]


_PIECES = 16  # as many as one AVX-512 permutation picks from


@functools.cache
def _piece_fits() -> list[list[float]]:
    """By power and by piece, quadratics in |z| for gelu(z) - relu(z). The last piece is zero."""
    width, fits = _ROUGH_REACH / (_PIECES - 1), np.zeros((_PIECES, 3))
    gap = np.vectorize(lambda size: -size * math.erfc(size / math.sqrt(2)) / 2)
    for piece in range(1, _PIECES - 1):
        domain = [(piece - 0.5) * width, (piece + 0.5) * width]
        fits[piece] = Chebyshev.interpolate(gap, 2, domain).convert(kind=Polynomial).coef
    fits[0, 1:] = Polynomial.fit(z := np.linspace(1e-3, width / 2), gap(z) / z, 1).convert().coef
    return fits.T.tolist()


def _gelu_in_pieces(z: Value) -> Value:
    """On Zen 4 the look-ups run beside the FMAs, so it takes half the time of one polynomial."""
    k, size = z.k, abs(z).at_most(_ROUGH_REACH)
    # The sum is rounded to a whole number, which lies in its low bits.
    piece = (size * ((_PIECES - 1) / _ROUGH_REACH) + 1.5 * 2**23).cast("bitcast", i32)
    constant, linear, square = (
        k.call("llvm.x86.avx512.permvar.sf.512", k.vector(table, f32), piece, returns=z)
        for table in _piece_fits()
    )
    return (square * size + linear) * size + constant + z.at_least(0)


def rough_gelu(z: Value) -> Value:
    """Within 1e-4, or that share of z if it is above 1, in a third of the instructions."""
    if z.k.target.isa == "avx512" and z.k.target.has("avx512f") and z.lanes % _PIECES == 0:
        vectors = (z.shuffle(range(i, i + _PIECES)) for i in range(0, z.lanes, _PIECES))
        return concatenate(list(map(_gelu_in_pieces, vectors)))
    raised = z.at_least(-_ROUGH_REACH)
    near = raised.at_most(_ROUGH_REACH)
    return raised * (near * polynomial(near * near, _rough_fit()) + 0.5)


def _gelu_tanh(z: Value) -> Value:
    # (1 + tanh u) / 2 is sigmoid(2u).
    scale = 2 * math.sqrt(2 / math.pi)
    return times_sigmoid(z, z * (z * z * (0.044715 * scale) + scale))


ACTIVATIONS: dict[str | None, Callable[[Value], Value]] = {
    None: lambda z: z,
    "relu": lambda z: z.at_least(0),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "fast_gelu": lambda z: times_sigmoid(z, z * 1.702),
    "silu": lambda z: times_sigmoid(z, z),
}
