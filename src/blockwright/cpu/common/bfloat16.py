"""Dot products of bfloat16 pairs, for a target whose `bfloat16_dot` is not None.

A *word* is an int32 lane that holds two neighbouring steps of a sum, the earlier in its low half.
The instructions add both products to a float32 sum, and take subnormal numbers as zero. A step
that does not exist must be zero in both operands, or else it could bring in a NaN.
"""

from blockwright.core.integers import next_power_of_two
from blockwright.cpu.common.matrix import Matrix
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, bf16, f32, i16, i32
from blockwright.jit.values import Index, Value, concatenate

PAIR = 2
_BFLOAT = Scalar("bf16", "bfloat", 2)
_DOTS = {
    "vdpbf16ps": "llvm.x86.avx512bf16.dpbf16ps.512",
    "bfdot": "llvm.aarch64.neon.bfdot.v4f32.v8bf16",
}


def dot(sums: Value, a: Value, b: Value) -> Value:
    """`sums` plus both products in each word. `sums` is whole vectors, and `b` may be one word."""
    k, b = sums.k, a.like(b)
    name, lanes = _DOTS[k.target.bfloat16_dot or ""], k.target.lanes(f32)
    parts = []
    for first in range(0, sums.lanes, lanes):
        total, *words = (x.shuffle(range(first, first + lanes)) for x in (sums, a, b))
        parts.append(k.call(name, total, *(x.reinterpret(_BFLOAT) for x in words), returns=total))
    return concatenate(parts)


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


def as_stored(at: Pointer) -> Pointer:
    """The same address, from which bfloat16 loads as its bits."""
    return at.to(i16) if at.element is bf16 else at


def load_words(steps: Matrix, count: int, lanes: int) -> Value:
    """From the first `count` rows, which is 1 or 2, of float32 or bfloat16."""
    start = as_stored(steps.start)
    if count == 1:
        return pair(only := start.load_here(lanes), only.like(0))
    if isinstance(steps.stride, int) and steps.stride == lanes:
        return interleave(start.load_here(PAIR * lanes))
    return pair(start.load_here(lanes), (start + steps.stride).load_here(lanes))


def pair_rows(steps: Matrix, count: Index) -> Matrix:
    """Turn `count` rows of float32 into half as many rows of words, in place.

    Up to a vector may be read past the last row.
    """
    k, width = steps.start.k, steps.stride
    assert isinstance(width, int)
    words = Matrix(steps.start.to(i32), width)
    lanes = min(k.target.lanes(f32), next_power_of_two(width))

    def convert(word: Value, rows: int) -> None:
        for col in range(0, width, lanes):
            paired = load_words(steps.from_(word * PAIR, col), rows, lanes)
            words.at(word, col).store_first(width - col, paired)

    whole = k.index(count // PAIR)
    with k.loop(whole, name="pair") as word:
        convert(word, PAIR)
    with k.when(whole * PAIR < count):
        convert(whole, 1)
    return words
