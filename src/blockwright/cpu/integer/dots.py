"""Adding the dot product of four pairs of bytes to each 32-bit lane, exactly, on each target.

Weights and inputs lie within [-127, 127]. So every target gets the same sums.
"""

from collections.abc import Callable

from blockwright.jit import amx
from blockwright.jit.scalars import Scalar, i8, i16, i32
from blockwright.jit.target import Target
from blockwright.jit.values import Value

Dot = Callable[[Value, Value], Value]
"""From the sums and a vector of inputs to the new sums."""


def input_offset(target: Target) -> int:
    """What must be added to each input. VNNI's are unsigned."""
    return 128 * (target.dot_product == "vnni")


def dot_lanes(target: Target) -> int:
    """The sums in the widest vector that has the dot product."""
    dot_product = target.dot_product
    if dot_product == "avx512" or (dot_product == "vnni" and target.has("avx512vnni")):
        return target.lanes(i32)
    return 8 if dot_product in ("vnni", "avx2") else 4


def matrix_instruction(target: Target) -> str | None:
    """Its instruction that multiplies several rows at once. It takes the dot product's bytes."""
    if target.dot_product == "sdot" and target.has("i8mm"):
        return "smmla"
    return "tdpbusd" if target.dot_product == "vnni" and amx.is_usable(target, "amx-int8") else None


def smmla(sums: Value, inputs: Value, weights: Value) -> Value:
    """`sums` of two rows by two outputs, plus the products of two words of each."""
    operands = inputs.reinterpret(i8), weights.reinterpret(i8)
    return sums.k.call("llvm.aarch64.neon.smmla.v4i32.v16i8", sums, *operands, returns=sums)


def _vnni(weights: Value) -> Dot:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * weights.lanes}"
    return lambda sums, x: sums.k.call(
        name, sums, x.reinterpret(i8), weights.reinterpret(i8), returns=sums
    )


def _sdot(weights: Value) -> Dot:
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return lambda sums, x: sums.k.call(
        name, sums, weights.reinterpret(i8), x.reinterpret(i8), returns=sums
    )


def _avx2(weights: Value) -> Dot:
    """The first multiply-add saturates at 16 bits, which two products of 255 x 127 would pass.

    With the weight's sign moved to the input, they are at most 127 x 127.
    """
    k, signed = weights.k, weights.reinterpret(i8)
    sizes = k.call("llvm.x86.avx2.psign.b", signed, signed, returns=signed)
    ones = k.constant(1, i16, 16)

    def dot(sums: Value, x: Value) -> Value:
        flipped = k.call("llvm.x86.avx2.psign.b", x.reinterpret(i8), signed, returns=signed)
        pairs = k.call("llvm.x86.avx2.pmadd.ub.sw", sizes, flipped, returns=ones)
        return sums + k.call("llvm.x86.avx2.pmadd.wd", pairs, ones, returns=sums)

    return dot


def _avx512(weights: Value) -> Dot:
    """As `_avx2`. No instruction moves signs in 512 bits, so a masked subtraction does."""
    k, signed = weights.k, weights.reinterpret(i8)
    is_negative, ones = signed < 0, k.constant(1, i16, 32)
    sizes = (0 - signed).where(is_negative, signed)

    def dot(sums: Value, x: Value) -> Value:
        flipped = (0 - x.reinterpret(i8)).where(is_negative, x.reinterpret(i8))
        pairs = k.call("llvm.x86.avx512.pmaddubs.w.512", sizes, flipped, returns=ones)
        return sums + k.call("llvm.x86.avx512.pmaddw.d.512", pairs, ones, returns=sums)

    return dot


def _signed_halves(value: Value, half: Scalar) -> list[Value]:
    """The low and the high half of each lane, each widened to the whole lane."""
    bits = value.like(8 * half.size).ref
    raised = value << 8 * half.size, value
    return [
        value.k.value(value.scalar, value.lanes, f"ashr {part.typed}, {bits}") for part in raised
    ]


def _portable(weights: Value) -> Dot:
    even, odd = _signed_halves(weights.reinterpret(i16), i8)

    def dot(sums: Value, x: Value) -> Value:
        first, second = _signed_halves(x.reinterpret(i16), i8)
        low, high = _signed_halves((first * even + second * odd).reinterpret(i32), i16)
        return sums + (low + high)

    return dot


def dot_with(weights: Value) -> Dot:
    """Each lane of `weights` holds one output's four."""
    dots = {"vnni": _vnni, "sdot": _sdot, "avx512": _avx512, "avx2": _avx2, "portable": _portable}
    return dots[weights.k.target.dot_product](weights)
