"""The tile rules of the sparse products. It imports neither PyTorch nor Triton."""

from blockwright.core.integers import ceil_div
from blockwright.gpu.common.tiles import MIN_SIDE, GpuTile, fit_tile, pad_side, scale_side
from blockwright.layout.geometry import Pair
from blockwright.tuning.choice import Choice
from blockwright.tuning.gpu_info import GpuInfo

FEW_ROWS = MIN_SIDE
"""Up to here a product takes as long as reading its weights does."""

_MIN_SPLIT_DEPTH = 512
_LONG_STRIP = 3  # times the mean
# A tile with 16 outputs does 16 FLOPs for each byte from L2, which feeds a tenth of the peak.
_THIN_BREAK_EVEN = 0.08
_MIN_DENSITY_TO_UNPACK = 0.01


def strips_per_tile(height: int) -> int:
    """Strips too thin for a matrix unit share a tile, with zeros where only others have a block."""
    return max(MIN_SIDE // height, 1)


def is_gathered(width: int) -> bool:
    """Whether a step takes inputs from several blocks, rather than a run from one."""
    return width != pad_side(width)


def is_thin(block: Pair) -> bool:
    return any(map(is_gathered, block))


def is_tiny(weights: int) -> bool:
    """Such a product takes no longer than its launch, so is worth no copy and no variant."""
    return weights < 2048


def prefers_vendor(block: Pair, density: float, rows: int, choice: Choice) -> bool:
    """Whether to unpack the blocks for a dense product. `block` is as the kernel would see it."""
    if not is_thin(block) or density < _MIN_DENSITY_TO_UNPACK:
        return False
    # Each tile multiplies every column in which any of its strips has a block.
    work = 1 - (1 - density) ** strips_per_tile(block[0])
    return (rows > FEW_ROWS and work > _THIN_BREAK_EVEN) != (choice.tile == "other")


def max_task_length(gpu: GpuInfo, entries: int, tiles: int, copies: int, width: int) -> int:
    """In blocks, where `copies` programs run each task.

    A longer strip is split, so that a hub does not hold up the grid, and few tiles still fill it.
    """
    mean = entries / max(tiles, 1)
    is_full = tiles * copies >= gpu.processors
    longest = _LONG_STRIP * mean if is_full else entries * copies / (2 * gpu.processors)
    return max(int(longest), ceil_div(_MIN_SPLIT_DEPTH, width))


def forward_tile(
    gpu: GpuInfo, block: Pair, outs: int, rows: int, itemsize: int, choice: Choice
) -> GpuTile:
    """`block` is (outputs, inputs), as the kernel sees it."""
    depth = 16 if itemsize > 2 else 32 if is_gathered(block[1]) or block[0] < MIN_SIDE else 64
    max_rows, cols = 128 if itemsize == 2 else 64, pad_side(block[0])
    if rows <= FEW_ROWS:
        # Narrower tiles give every processor a share of the weights, with no sums to add after.
        narrowest = min(cols, scale_side(32, choice))
        while cols > narrowest and ceil_div(outs, cols) < 2 * gpu.processors:
            cols //= 2
        depth = 128 if itemsize == 2 and not is_thin(block) and cols <= 64 else depth
    depth = depth if is_gathered(block[1]) else min(depth, block[1])
    sides = pad_side(rows, scale_side(max_rows, choice)), cols, depth
    tile = fit_tile(gpu, *sides, itemsize, choice)
    # Each load waits for its index, so as many buffers take twice the stages.
    return tile if gpu.is_amd else tile._replace(stages=2 * tile.stages - 1)


def count_grouped_rows(gpu: GpuInfo, tile: GpuTile, row_bytes: int) -> int:
    """How many tiles of rows go through the weights together, from a third of L2."""
    return max(gpu.l2_bytes // 3 // max(tile.rows * row_bytes, 1), 1)


def sampled_tile(gpu: GpuInfo, block: Pair, itemsize: int, choice: Choice) -> GpuTile:
    cols = 64 if is_gathered(block[1]) else min(block[1], 128 if itemsize == 2 else 64)
    depth = scale_side(16 if itemsize > 2 else 32 if is_gathered(block[1]) else 64, choice)
    return fit_tile(gpu, pad_side(block[0]), cols, depth, itemsize, choice)
