"""Random bits from a counter, for dropout and for stochastic rounding."""

from blockwright.jit.values import Value


def scramble(bits: Value) -> Value:
    """MurmurHash3's finaliser: each bit of the input flips each of the output half the time."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * (factor - 2**32)
    return bits ^ (bits >> 16)
