"""Dot products of bfloat16 pairs, for a target whose `bfloat16_dot` is not None.

A *word* is an int32 lane that holds two neighbouring steps of a sum, the earlier in its low half.
The instructions add both products to a float32 sum, and take subnormal numbers as zero. A step
that does not exist must be zero in both operands, or else it could bring in a NaN.
"""

from blockwright.jit.scalars import Scalar, bf16, f32, i16, i32
from blockwright.jit.values import Value, concatenate

PAIR = 2
_BFLOAT = Scalar("bf16", "bfloat", 2)


def dot(sums: Value, a: Value, b: Value) -> Value:
    """`sums` plus both products in each word. `sums` is one vector, and `b` may be one word."""
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    if sums.k.target.bfloat16_dot == "bfdot":
        name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
    operands = (words.reinterpret(_BFLOAT) for words in (a, a.like(b)))
    return sums.k.call(name, sums, *operands, returns=sums)


def narrow(x: Value) -> Value:
    """As int16, the bits of the nearest bfloat16. `x` is float32, or already such bits."""
    if x.scalar is not f32:
        return x.reinterpret(i16) if x.scalar is bf16 else x
    lanes = x.k.target.lanes(f32)
    if x.k.target.is_arm or x.lanes != PAIR * lanes:
        return x.cast("fptrunc", _BFLOAT).reinterpret(i16)
    low, high = (x.shuffle(range(first, first + lanes)) for first in (0, lanes))
    like = x.k.constant(0, _BFLOAT, x.lanes)
    both = x.k.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", high, low, returns=like)
    return both.reinterpret(i16)


def interleave(halves: Value) -> Value:
    """Words from a vector that holds one step's lanes, and then the next step's."""
    lanes = halves.lanes // PAIR
    picks = [lane + step * lanes for lane in range(lanes) for step in range(PAIR)]
    return narrow(halves).shuffle(picks).reinterpret(i32)


def pair(earlier: Value, later: Value) -> Value:
    """Words from the lanes of two steps."""
    return interleave(concatenate([earlier, later]))
