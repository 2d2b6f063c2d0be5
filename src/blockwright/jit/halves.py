"""Converting between fp32 and the 16-bit floats, to nearest with ties to even.

Where the CPU has no instruction for it, LLVM would call a runtime library that is not there to
link with, so those conversions are written out on integers.
"""

from blockwright.jit.scalars import Scalar, bf16, f32, i32
from blockwright.jit.values import Value

_HALF = Scalar("half", "half", 2)
_INFINITY = 0x7F800000
_REBIAS = (127 - 15) << 23  # from fp16's exponent bias to fp32's


def _converts_fp16(value: Value) -> bool:
    return value.k.target.is_arm or value.k.target.has("f16c")


def widen(stored: Value) -> Value:
    if stored.scalar is bf16:
        return (stored.cast("zext", i32) << 16).cast("bitcast", f32)
    if _converts_fp16(stored):
        return stored.cast("bitcast", _HALF).cast("fpext", f32)
    bits = stored.cast("zext", i32)
    magnitude = bits & 0x7FFF
    subnormal = (magnitude.cast("sitofp", f32) * 2.0**-24).cast("bitcast", i32)
    finite = subnormal.where(magnitude < 0x0400, (magnitude << 13) + _REBIAS)
    unsigned = finite.where(magnitude < 0x7C00, (magnitude << 13) | _INFINITY)
    return (unsigned | ((bits & 0x8000) << 16)).cast("bitcast", f32)


def narrow(value: Value, to: Scalar) -> Value:
    if to is not bf16 and _converts_fp16(value):
        return value.cast("fptrunc", _HALF).cast("bitcast", to)
    bits = value.cast("bitcast", i32)
    if to is bf16:
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return rounded.where(value.equals(value), 0x7FC0).cast("trunc", to)
    magnitude = bits & 0x7FFFFFFF
    # Beside 0.5, an fp32's last bit weighs 2^-24, so this sum rounds as an fp16 subnormal does.
    subnormal = (magnitude.cast("bitcast", f32) + 0.5).cast("bitcast", i32) - 0x3F000000
    normal = (magnitude - _REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    unsigned = subnormal.where(magnitude < _REBIAS + (1 << 23), normal.at_most(0x7C00))
    unsigned = unsigned.where(magnitude <= _INFINITY, 0x7E00)
    return (unsigned | ((bits >> 16) & 0x8000)).cast("trunc", to)
