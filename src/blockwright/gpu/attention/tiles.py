"""The tile rule of the attention kernels. It imports neither PyTorch nor Triton."""

from blockwright.gpu.common.tiles import GpuTile, pad_side
from blockwright.layout.geometry import Pair
from blockwright.tuning.gpu_info import GpuInfo


def attention_tile(
    gpu: GpuInfo, block: Pair, queries: int, head_dim: int, itemsize: int, *, is_backward: bool
) -> GpuTile:
    """Queries by keys, with the padded head dimension as the depth."""
    row_bytes = pad_side(head_dim) * itemsize
    rows, cols = (64, 64) if row_bytes <= 128 else (64, 32) if row_bytes <= 256 else (32, 16)
    if is_backward:
        rows, cols = (64, 32) if row_bytes <= 128 else (32, 32) if row_bytes <= 256 else (16, 16)
    rows, cols = pad_side(min(block[0], queries), rows), pad_side(block[1], cols)
    if itemsize > 2:  # Exact fp32 holds both operands in registers.
        rows, cols = min(rows, 16 if is_backward else 32), 16
    elif gpu.isa.startswith("sm_8"):
        cols = min(cols, 32)
    warps = 8 if row_bytes >= 256 and is_backward else 4
    stages = 1 if gpu.is_amd or row_bytes > 256 else 2
    return GpuTile(rows, cols, pad_side(head_dim), warps, stages)
