"""Old names of what is in each family's `tiles.py`, until their callers have moved."""

from blockwright.gpu.common.tiles import KNOWN_GPUS, GpuTile
from blockwright.gpu.dense.tiles import MAX_GEMM_ROWS, uses_triton_gemm

FEW_ROWS, uses_own_gemm = MAX_GEMM_ROWS, uses_triton_gemm

__all__ = ["FEW_ROWS", "KNOWN_GPUS", "GpuTile", "uses_own_gemm"]
