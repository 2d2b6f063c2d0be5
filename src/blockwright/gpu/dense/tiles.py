"""The tile rule of the dense product. It imports neither PyTorch nor Triton."""

from blockwright.gpu.common.tiles import GpuTile, fit_tile, pad_side, scale_side
from blockwright.tuning.choice import Choice
from blockwright.tuning.gpu_info import GpuInfo

MAX_GEMM_ROWS = 64
"""The most rows that the dense kernel takes."""


def uses_triton_gemm(choice: Choice) -> bool:
    """The rule is the vendor's library. Only the tuner, having timed both, departs from it."""
    return choice.tile == "other"


def gemm_tile(gpu: GpuInfo, rows: int, itemsize: int, choice: Choice) -> GpuTile:
    cols, depth = scale_side(64, choice), 64 if itemsize == 2 else 16
    return fit_tile(gpu, pad_side(rows, MAX_GEMM_ROWS), cols, depth, itemsize, choice)
