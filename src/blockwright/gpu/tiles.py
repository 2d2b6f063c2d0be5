"""The GPU kernels' tiles, chosen by rule. No constant here has been measured on hardware yet."""

from typing import NamedTuple

from blockwright.core.integers import ceil_div
from blockwright.layout.geometry import Pair
from blockwright.tuning.choice import RULE, Choice
from blockwright.tuning.gpu_info import GpuInfo

LEAST_SIDE = 16
"""Of a matrix unit's operands."""
FEW_ROWS = 64
"""The most that the dense kernel takes."""

_LEAST_SPLIT_DEPTH = 512
_LONG_STRIP = 3  # times the mean


KNOWN_GPUS = {
    card.isa: card
    for card in (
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


def padded_side(size: int, most: int = 1 << 30) -> int:
    return min(max(1 << (size - 1).bit_length(), LEAST_SIDE), most)


def strips_in_a_tile(height: int) -> int:
    """Strips too thin for a matrix unit share a tile, with zeros where only others have a block."""
    return max(LEAST_SIDE // height, 1)


def is_gathered(width: int) -> bool:
    """Whether a step takes inputs from several blocks, rather than a run from one."""
    return width != padded_side(width)


def longest_part(mean_entries: float, width: int) -> int:
    """In blocks. A longer strip is split, so that a hub does not hold up the whole grid."""
    return max(int(_LONG_STRIP * mean_entries), ceil_div(_LEAST_SPLIT_DEPTH, width))


def _scaled(side: int, choice: Choice) -> int:
    return {"rule": side, "smaller": max(side // 2, LEAST_SIDE), "larger": 2 * side}[
        choice.blocking
    ]


def _tile(card: GpuInfo, rows: int, cols: int, depth: int, element: int, choice: Choice) -> GpuTile:
    wanted = max((2 if card.is_amd else 3) + {"rule": 0, "less": -1, "more": 1}[choice.unroll], 1)
    room = card.shared_bytes // ((rows + cols) * depth * element)
    stages = max(min(wanted, room if card.is_amd else room - 1), 1)
    return GpuTile(rows, cols, depth, 8 if rows * cols * element > 16 << 10 else 4, stages)


def product_tile(
    card: GpuInfo, block: Pair, rows: int, element: int, choice: Choice = RULE
) -> GpuTile:
    """`block` is (outputs, inputs), as the kernel sees it."""
    is_thin = is_gathered(block[1]) or block[0] < LEAST_SIDE
    depth = 16 if element > 2 else 32 if is_thin else 64
    depth = depth if is_gathered(block[1]) else min(depth, block[1])
    most = _scaled(64 if is_thin or element > 2 else 128, choice)
    tile = _tile(card, padded_side(rows, most), padded_side(block[0]), depth, element, choice)
    # Each load waits for its index, so as many buffers take twice the stages.
    return tile if card.is_amd else tile._replace(stages=2 * tile.stages - 1)


def sampled_tile(card: GpuInfo, block: Pair, element: int, choice: Choice = RULE) -> GpuTile:
    cols = 64 if is_gathered(block[1]) else min(block[1], 128 if element == 2 else 64)
    depth = _scaled(16 if element > 2 else 32 if is_gathered(block[1]) else 64, choice)
    return _tile(card, padded_side(block[0]), cols, depth, element, choice)


def uses_own_gemm(choice: Choice) -> bool:
    """The rule is the vendor's library. Only the tuner, having timed both, departs from it."""
    return choice.tile == "other"


def gemm_tile(card: GpuInfo, rows: int, element: int, choice: Choice = RULE) -> GpuTile:
    return _tile(
        card,
        padded_side(rows, FEW_ROWS),
        _scaled(64, choice),
        64 if element == 2 else 16,
        element,
        choice,
    )


def gemm_parts(card: GpuInfo, tile: GpuTile, cols: int, depth: int) -> int:
    """With few rows there are too few tiles to fill the card, so the depth is split too."""
    wanted = 2 * card.processors // max(ceil_div(cols, tile.cols), 1)
    return max(min(wanted, depth // (4 * tile.depth), 32), 1)


def attention_tile(
    card: GpuInfo, block: Pair, queries: int, head: int, element: int, *, is_backward: bool
) -> GpuTile:
    """Queries by keys, with the padded head as the depth."""
    size = padded_side(head) * element
    rows, cols = (64, 64) if size <= 128 else (64, 32) if size <= 256 else (32, 16)
    if is_backward:
        rows, cols = (64, 32) if size <= 128 else (32, 32) if size <= 256 else (16, 16)
    rows, cols = padded_side(min(block[0], queries), rows), padded_side(block[1], cols)
    if element > 2:  # Exact fp32 holds both operands in registers.
        rows, cols = min(rows, 16 if is_backward else 32), 16
    elif card.isa.startswith("sm_8"):
        cols = min(cols, 32)
    warps = 8 if size >= 256 and is_backward else 4
    return GpuTile(rows, cols, padded_side(head), warps, 1 if card.is_amd or size > 256 else 2)
