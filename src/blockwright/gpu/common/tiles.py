"""What the tile rules of all GPU kernels share. It imports neither PyTorch nor Triton.

No constant in these rules has been measured on hardware yet.
"""

from typing import NamedTuple

from blockwright.tuning.choice import Choice
from blockwright.tuning.gpu_info import GpuInfo

MIN_SIDE = 16
"""The shortest side that a matrix unit's operands may have."""

KNOWN_GPUS = {
    gpu.isa: gpu
    for gpu in (
        GpuInfo("sm_80", 163 << 10, 108),
        GpuInfo("sm_89", 99 << 10, 128),
        GpuInfo("sm_90", 227 << 10, 132),
        GpuInfo("sm_100", 227 << 10, 148),
        GpuInfo("gfx942", 64 << 10, 304),
    )
}


class GpuTile(NamedTuple):
    """A program sums `rows` x `cols` in steps of `depth`, with `stages` of them loading."""

    rows: int
    cols: int
    depth: int
    warps: int
    stages: int


def pad_side(size: int, limit: int = 1 << 30) -> int:
    """The next power of two that a matrix unit takes, but no more than `limit`."""
    return min(max(1 << (size - 1).bit_length(), MIN_SIDE), limit)


def scale_side(side: int, choice: Choice) -> int:
    """The rule's `side`, halved or doubled if the tuner chose so."""
    return {"rule": side, "smaller": max(side // 2, MIN_SIDE), "larger": 2 * side}[choice.blocking]


def fit_tile(
    gpu: GpuInfo, rows: int, cols: int, depth: int, itemsize: int, choice: Choice
) -> GpuTile:
    """A matrix product's tile of these sides, with no more stages than fit in shared memory."""
    wanted = max((2 if gpu.is_amd else 3) + {"rule": 0, "less": -1, "more": 1}[choice.unroll], 1)
    fitting = gpu.shared_bytes // ((rows + cols) * depth * itemsize)
    stages = max(min(wanted, fitting if gpu.is_amd else fitting - 1), 1)
    return GpuTile(rows, cols, depth, 8 if rows * cols * itemsize > 16 << 10 else 4, stages)
