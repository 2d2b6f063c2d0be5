"""The tile rules of the sparse products. It imports neither PyTorch nor Triton."""

from blockwright.core.integers import ceil_div
from blockwright.gpu.common.tiles import MIN_SIDE, GpuTile, fit_tile, pad_side, scale_side
from blockwright.layout.geometry import Pair
from blockwright.tuning.choice import Choice
from blockwright.tuning.gpu_info import GpuInfo

_MIN_SPLIT_DEPTH = 512
_LONG_STRIP = 3  # times the mean


def strips_per_tile(height: int) -> int:
    """Strips too thin for a matrix unit share a tile, with zeros where only others have a block."""
    return max(MIN_SIDE // height, 1)


def is_gathered(width: int) -> bool:
    """Whether a step takes inputs from several blocks, rather than a run from one."""
    return width != pad_side(width)


def max_task_length(mean_entries: float, width: int) -> int:
    """In blocks. A longer strip is split, so that a hub does not hold up the whole grid."""
    return max(int(_LONG_STRIP * mean_entries), ceil_div(_MIN_SPLIT_DEPTH, width))


def forward_tile(gpu: GpuInfo, block: Pair, rows: int, itemsize: int, choice: Choice) -> GpuTile:
    """`block` is (outputs, inputs), as the kernel sees it."""
    is_thin = is_gathered(block[1]) or block[0] < MIN_SIDE
    depth = 16 if itemsize > 2 else 32 if is_thin else 64
    depth = depth if is_gathered(block[1]) else min(depth, block[1])
    max_rows = scale_side(64 if is_thin or itemsize > 2 else 128, choice)
    tile = fit_tile(gpu, pad_side(rows, max_rows), pad_side(block[0]), depth, itemsize, choice)
    # Each load waits for its index, so as many buffers take twice the stages.
    return tile if gpu.is_amd else tile._replace(stages=2 * tile.stages - 1)


def sampled_tile(gpu: GpuInfo, block: Pair, itemsize: int, choice: Choice) -> GpuTile:
    cols = 64 if is_gathered(block[1]) else min(block[1], 128 if itemsize == 2 else 64)
    depth = scale_side(16 if itemsize > 2 else 32 if is_gathered(block[1]) else 64, choice)
    return fit_tile(gpu, pad_side(block[0]), cols, depth, itemsize, choice)
