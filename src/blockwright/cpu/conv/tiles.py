"""How the convolution kernels fill the registers and the caches."""

from dataclasses import dataclass

from blockwright.core.integers import ceil_div
from blockwright.cpu.common.tiles import DenseTile
from blockwright.jit.scalars import Scalar
from blockwright.jit.target import Target, cache_bytes_per_thread

_MOST_VECTORS = 8
_LEAST_BAND = 48  # places, over which the reading of the weights is spread
_BAND_SHARE_OF_L2 = 0.625  # for the inputs' planes
_LEAST_BAND_BYTES = 384 << 10
_SHEAF_BYTES = 18 << 10  # of sixteen outputs' planes, which stay in L1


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
    tile_channels = most if channels is None else ceil_div(channels, ceil_div(channels, most))
    return PlanesTile(tile_channels, _vectors_beside(target, tile_channels), target.lanes(real))


def outputs_tile(target: Target, real: Scalar, outs: int) -> PlanesTile:
    """Vectors along a block's outputs."""
    vectors = min(ceil_div(outs, target.lanes(real)), 4 if target.isa == "neon" else 2)
    channels = min((target.registers - (4 if target.isa == "generic" else 1)) // vectors - 1, 8)
    return PlanesTile(channels, vectors, target.lanes(real))


def band_places(real: Scalar, planes: int, halo: int, threads: int) -> int:
    """The most places in a band, whose inputs have so many `planes`. Its halo is copied twice."""
    l2_bytes = cache_bytes_per_thread(2, threads)
    band_bytes = max(int(l2_bytes * _BAND_SHARE_OF_L2), _LEAST_BAND_BYTES)
    return max(min(band_bytes // planes, _SHEAF_BYTES // 16) // real.size, 2 * halo, _LEAST_BAND)


def conv_tile(target: Target, real: Scalar, pixels: int) -> DenseTile:
    """Images of 224 pixels a side shrink to multiples of 7, which tiles of 8 would pad."""
    heights = {"avx512": (8, 7), "avx2": (6, 5), "neon": (6, 5), "generic": (5,)}[target.isa]
    height = min(heights, key=lambda rows: ceil_div(pixels, rows) * (rows + 0.25))
    return DenseTile(height, 4 if target.isa == "neon" else 2, target.lanes(real), 4)
