"""What the tile rules of all GPU kernels share. It imports neither PyTorch nor Triton.

No constant in these rules has been measured on hardware yet.
"""

from typing import NamedTuple

from blockwright.core.integers import ceil_div, next_power_of_two, round_up
from blockwright.tuning.choice import Choice
from blockwright.tuning.gpu_info import GpuInfo

MIN_SIDE = 16
"""The shortest side that a matrix unit's operands may have."""

ALIGNMENT = 8
"""Sizes and strides that are multiples of this allow loads of 16 bytes."""

TOLERANCE = 0.03
"""How far two tiles' results may differ, as a share of the largest. Attention rounds repeatedly."""

_MIN_STEPS_IN_A_PART = 4
_MAX_PARTS = 32

KNOWN_GPUS = {
    gpu.isa: gpu
    for gpu in (
        GpuInfo("sm_80", 163 << 10, 108, 40 << 20),
        GpuInfo("sm_89", 99 << 10, 128, 72 << 20),
        GpuInfo("sm_90", 227 << 10, 132, 50 << 20),
        GpuInfo("sm_100", 227 << 10, 148, 126 << 20),
        GpuInfo("gfx942", 64 << 10, 304, 4 << 20),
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
    return min(max(next_power_of_two(size), MIN_SIDE), limit)


def scale_side(side: int, choice: Choice) -> int:
    """The rule's `side`, halved or doubled if the tuner chose so."""
    return {"rule": side, "smaller": max(side // 2, MIN_SIDE), "larger": 2 * side}[choice.blocking]


def count_stages(gpu: GpuInfo, stage_bytes: int, choice: Choice, other_bytes: int = 0) -> int:
    """No more than fit in shared memory, beside the `other_bytes`."""
    wanted = max((2 if gpu.is_amd else 3) + {"rule": 0, "less": -1, "more": 1}[choice.unroll], 1)
    fitting = (gpu.shared_bytes - other_bytes) // stage_bytes
    return max(min(wanted, fitting if gpu.is_amd else fitting - 1), 1)


def fit_tile(
    gpu: GpuInfo, rows: int, cols: int, depth: int, itemsize: int, choice: Choice
) -> GpuTile:
    """A matrix product's tile of these sides."""
    stages = count_stages(gpu, (rows + cols) * depth * itemsize, choice)
    return GpuTile(rows, cols, depth, 8 if rows * cols * itemsize > 16 << 10 else 4, stages)


def split_depth(gpu: GpuInfo, tile: GpuTile, tiles: int, depth: int) -> tuple[int, int]:
    """How many programs share each of these tiles so as to fill the GPU, and the depth of each."""
    wanted = 2 * gpu.processors // max(tiles, 1)
    parts = max(min(wanted, depth // (_MIN_STEPS_IN_A_PART * tile.depth), _MAX_PARTS), 1)
    part_depth = round_up(max(ceil_div(depth, parts), 1), tile.depth)
    return max(ceil_div(depth, part_depth), 1), part_depth
