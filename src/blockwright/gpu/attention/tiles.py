"""The tile rule of the attention kernels. It imports neither PyTorch nor Triton."""

from blockwright.gpu.common.tiles import MIN_SIDE, GpuTile, count_stages, pad_side, scale_side
from blockwright.layout.geometry import Pair
from blockwright.tuning.choice import Choice
from blockwright.tuning.gpu_info import GpuInfo

FEW_QUERIES = MIN_SIDE
"""Up to here a call is a step of decoding, which takes as long as reading the keys does."""

_MIN_KEYS_IN_A_PART = 256
_MAX_PARTS = 64

# A program's own tokens and those of a step, for 16 bits, by the padded head size.
_SIDES = {
    "attend": {64: (128, 64), 128: (128, 64), 256: (64, 32)},
    "query_gradient": {64: (128, 64), 128: (128, 64), 256: (16, 16)},
    "key_gradients": {64: (128, 32), 128: (128, 32), 256: (16, 16)},
}


def attention_tile(
    gpu: GpuInfo,
    kernel: str,
    block: Pair,
    is_few: bool,
    head_dim: int,
    itemsize: int,
    choice: Choice,
) -> GpuTile:
    """A program's own tokens by those of a step, with the padded head size as the depth.

    `block` has its sides in the same order. `is_few` says if all the own tokens are `FEW_QUERIES`.
    """
    depth = pad_side(head_dim)
    rows, cols = _SIDES[kernel][max(depth, 64)]
    if itemsize > 2:  # Exact fp32 holds both operands in registers.
        rows, cols = 32 if kernel == "attend" and depth <= 128 else 16, 16
    elif gpu.isa != "sm_90":
        rows, cols = min(rows, 64 if kernel == "attend" or depth <= 64 else 32), min(cols, 32)
    elif kernel != "attend" and depth == 128 and block[0] <= 64:
        cols //= 2  # With half the warps, each has twice the loads in flight, and would spill.
    if choice.tile == "other":
        rows = max(rows // 2, MIN_SIDE)
    rows = pad_side(block[0], MIN_SIDE if is_few else rows)
    cols = pad_side(block[1], scale_side(cols, choice))
    is_wide = depth * itemsize >= 256 and kernel != "attend" and rows < 64
    stages = count_stages(gpu, 2 * cols * depth * itemsize, choice, 2 * rows * depth * itemsize)
    stages = 1 if gpu.is_amd or depth * itemsize > 256 else stages
    return GpuTile(rows, cols, depth, 8 if rows > 64 or is_wide else 4, stages)


def count_key_parts(gpu: GpuInfo, programs: int, keys: int) -> int:
    """How many programs share the keys of each tile of few queries, so as to fill the GPU."""
    return max(min(2 * gpu.processors // programs, keys // _MIN_KEYS_IN_A_PART, _MAX_PARTS), 1)


def steps_tile(block: Pair, head_dim: int, itemsize: int) -> GpuTile:
    """For the separate steps. The depth is how many of a head's features are taken at once."""
    side = 64 if itemsize == 2 else 32 if itemsize == 4 else 16
    rows, cols, depth = (pad_side(size, side) for size in (*block, head_dim))
    return GpuTile(rows, cols, depth, 4, 2)
