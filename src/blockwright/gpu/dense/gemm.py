"""alpha a @ b for few rows, with the depth split among programs whose sums are added in order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockwright.core.integers import ceil_div, round_up
from blockwright.gpu.common import launch
from blockwright.gpu.dense.tiles import count_depth_splits, gemm_tile
from blockwright.tuning.choice import Choice

_ADDED_AT_ONCE = 1024


@triton.jit
def gemm(
    a,
    b,
    result,
    alpha,
    row_count,
    col_count,
    depth,
    part_depth,
    a_row,
    a_col,
    b_row,
    b_col,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
):
    """`result` is [part, row, column]."""
    tiles = tl.cdiv(col_count, COLS)
    part = (tl.program_id(0) // tiles).to(INDEX)
    rows = tl.arange(0, ROWS).to(INDEX)[:, None]
    cols = (tl.program_id(0) % tiles).to(INDEX) * COLS + tl.arange(0, COLS)[None, :]
    sums = tl.zeros((ROWS, COLS), tl.float32)
    for first in range(0, part_depth, STEP):
        inner = part * part_depth + first + tl.arange(0, STEP)
        a_tile = tl.load(
            a + rows * a_row + inner[None, :] * a_col,
            (rows < row_count) & (inner < depth)[None, :],
            0.0,
        )
        b_tile = tl.load(
            b + inner[:, None] * b_row + cols * b_col,
            (cols < col_count) & (inner < depth)[:, None],
            0.0,
        )
        sums = tl.dot(a_tile, b_tile, sums, input_precision=PRECISION)
    pointers = result + (part * row_count + rows) * col_count + cols
    sums = (sums * alpha).to(result.dtype.element_ty)
    tl.store(pointers, sums, (rows < row_count) & (cols < col_count))


@triton.jit
def add_parts(parts, result, part_count, size, WIDTH: tl.constexpr, INDEX: tl.constexpr):
    offsets = tl.program_id(0).to(INDEX) * WIDTH + tl.arange(0, WIDTH)
    sums = tl.zeros((WIDTH,), tl.float32)
    for part in range(part_count):
        sums += tl.load(parts + tl.cast(part, INDEX) * size + offsets, offsets < size, 0.0)
    tl.store(result + offsets, sums.to(result.dtype.element_ty), offsets < size)


def launch_gemm(a: Tensor, b: Tensor, result: Tensor, alpha: float, choice: Choice) -> None:
    """In fp32 or narrower. `a` has at most `MAX_GEMM_ROWS` rows, and `result` is contiguous."""
    (rows, depth), cols, gpu = a.shape, b.shape[1], launch.gpu_of(a)
    tile = gemm_tile(gpu, rows, a.itemsize, choice)
    splits = count_depth_splits(gpu, tile, cols, depth)
    parts = a.new_empty(splits, rows, cols, dtype=torch.float32) if splits > 1 else result
    part_depth = round_up(ceil_div(depth, splits), tile.depth)
    index = launch.index_type(a, b, parts)
    launch.start(
        gemm,
        splits * ceil_div(cols, tile.cols) * (rows > 0),
        tile,
        *(a, b, parts, float(alpha), rows, cols, depth, part_depth, *a.stride(), *b.stride()),
        ROWS=tile.rows,
        COLS=tile.cols,
        STEP=tile.depth,
        PRECISION=launch.precision(a),
        INDEX=index,
    )
    if splits > 1:
        programs = ceil_div(rows * cols, _ADDED_AT_ONCE)
        arguments = parts, result, splits, rows * cols
        launch.start(add_parts, programs, tile, *arguments, WIDTH=_ADDED_AT_ONCE, INDEX=index)
