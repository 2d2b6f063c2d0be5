"""alpha a @ b for few rows. The depth is split, since there are too few tiles to fill the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockwright.core.integers import ceil_div
from blockwright.gpu.common import aligning, device
from blockwright.gpu.common.launch import Launch
from blockwright.gpu.common.specialising import Varying
from blockwright.gpu.common.splitting import PartBuffers, add_parts
from blockwright.gpu.common.tiles import split_depth
from blockwright.gpu.dense.tiles import gemm_tile
from blockwright.tuning.choice import Choice


@triton.jit
def gemm(
    a,
    b,
    result,
    parts,
    counters,
    alpha,
    row_count,
    col_count,
    part_count,
    part_depth,
    a_layout,
    b_layout,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
):
    tiles = tl.cdiv(col_count, COLS)
    number, part = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    rows, cols = tl.arange(0, ROWS).to(INDEX), number.to(INDEX) * COLS + tl.arange(0, COLS)
    sums = tl.zeros((ROWS, COLS), tl.float32)
    for first in range(0, part_depth, STEP):
        inner = part.to(INDEX) * part_depth + first + tl.arange(0, STEP)
        a_tile = aligning.load_tile(a, a_layout, rows, inner)
        b_tile = aligning.load_tile(b, b_layout, inner, cols)
        sums = tl.dot(a_tile, b_tile, sums, input_precision=PRECISION)
    is_row, is_finished = (rows < row_count)[:, None], True
    if parts is not None:
        first_slot = number * part_count
        is_finished, sums = add_parts(sums, is_row, parts, counters, first_slot, part, part_count)
    if is_finished:
        pointers = result + rows[:, None] * col_count + cols[None, :]
        product = (sums * alpha).to(result.dtype.element_ty)
        tl.store(pointers, product, is_row & (cols < col_count)[None, :])


class DenseProduct:
    """For matrices like these, in fp32 or narrower. `a` has at most `MAX_GEMM_ROWS` rows."""

    def __init__(self, a: Tensor, b: Tensor, alpha: float, choice: Choice) -> None:
        (rows, depth), cols, gpu = a.shape, b.shape[1], device.gpu_of(a)
        tile = gemm_tile(gpu, rows, a.itemsize, choice)
        tiles = ceil_div(cols, tile.cols) * (rows > 0)
        part_count, part_depth = split_depth(gpu, tile, tiles, depth)
        # Copying `b` would take longer than the product.
        self._a, b_layout = aligning.align(a, 1), aligning.as_it_is(b)
        self._result = (rows, cols), a.dtype, a.device
        slots = tiles * part_count * (part_count > 1)
        self._buffers = PartBuffers(a, slots, tile.rows * tile.cols)
        self._launch = Launch(
            gemm,
            tiles * part_count,
            tile,
            *(float(alpha), Varying(rows), cols, Varying(part_count), part_depth),
            *(self._a.bounds_and_strides, b_layout.bounds_and_strides),
            ROWS=tile.rows,
            COLS=tile.cols,
            STEP=tile.depth,
            PRECISION=device.precision(a),
            INDEX=device.index_type(self._a.elements, b_layout.elements, rows * cols),
        )

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        shape, dtype, place = self._result
        result = torch.empty(shape, dtype=dtype, device=place)
        self._launch(self._a.arrange(a), b, result, *self._buffers())
        return result
