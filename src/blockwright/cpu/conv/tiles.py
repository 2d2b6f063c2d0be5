"""How the sparse convolution's kernels fill the registers."""

from dataclasses import dataclass

from blockwright.core.integers import ceil_div
from blockwright.jit.scalars import Scalar
from blockwright.jit.target import Target

_MOST_VECTORS = 8


@dataclass(frozen=True)
class PlanesTile:
    """`channels` sums, each of `vectors`."""

    channels: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def _vectors_beside(target: Target, channels: int) -> int:
    # Without FMA, the products need registers too.
    spare = 4 if target.isa == "generic" else 1
    return min((target.registers - spare) // (channels + 1), _MOST_VECTORS)


def pixels_tile(target: Target, real: Scalar, channels: int | None = None) -> PlanesTile:
    """Vectors along the pixels, for a block's `channels` or for as many as fit."""
    most = target.registers // 4
    own = most if channels is None else ceil_div(channels, ceil_div(channels, most))
    return PlanesTile(own, _vectors_beside(target, own), target.lanes(real))


def outputs_tile(target: Target, real: Scalar, outs: int) -> PlanesTile:
    """Vectors along a block's outputs."""
    vectors = min(ceil_div(outs, target.lanes(real)), 4 if target.isa == "neon" else 2)
    channels = min((target.registers - (4 if target.isa == "generic" else 1)) // vectors - 1, 8)
    return PlanesTile(channels, vectors, target.lanes(real))
