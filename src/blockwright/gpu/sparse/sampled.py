"""The present blocks of a @ b.T, each times its gate: also the weight gradient.

A program sums part of one tile's depth over the whole batch. Padding gets zeros.
"""

import triton
import triton.language as tl
from torch import Tensor

from blockwright.gpu.common import launch
from blockwright.gpu.sparse import schedule, tiles
from blockwright.gpu.sparse.segments import locate_columns
from blockwright.layout import Layout
from blockwright.tuning.choice import Choice


@triton.jit
def sampled(
    a,
    b,
    gate,
    values,
    tasks,
    cols,
    blocks,
    depth,
    ins,
    outs,
    a_row,
    a_col,
    b_row,
    b_col,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIPS: tl.constexpr,
    OUTS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    GATHERS: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    SUM: tl.constexpr,
):
    task = tasks + tl.program_id(0).to(INDEX) * 3
    lanes = tl.arange(0, OUTS)
    outputs = tl.load(task) * (HEIGHT * STRIPS) + lanes
    is_in_tile = lanes < HEIGHT * STRIPS
    is_output = is_in_tile & (outputs < outs)
    first_col, end_col = tl.load(task + 1), tl.load(task + 2)
    inputs, col_in_block, is_input, block, is_present, factor = locate_columns(
        cols, blocks, gate, first_col, end_col, ins, HEIGHT, WIDTH, STRIPS, OUTS, COLS, GATHERS
    )
    is_wanted = is_present & is_input[:, None] & is_output[None, :]
    steps = depth
    if gate is not None:
        is_wanted = is_wanted & (factor != 0)
        steps = depth * tl.max(is_wanted.to(tl.int32))
    b_rows = b + inputs.to(INDEX)[:, None] * b_row
    a_rows = a + outputs.to(INDEX)[None, :] * a_row
    sums = tl.zeros((COLS, OUTS), SUM)
    for first in range(0, steps, STEP):
        batch = first + tl.arange(0, STEP).to(INDEX)
        b_tile = tl.load(
            b_rows + batch[None, :] * b_col, is_input[:, None] & (batch < depth)[None, :], 0.0
        )
        a_tile = tl.load(
            a_rows + batch[:, None] * a_col, is_output[None, :] & (batch < depth)[:, None], 0.0
        )
        sums = tl.dot(b_tile, a_tile, sums, input_precision=PRECISION, out_dtype=SUM)
    row_in_block = lanes if STRIPS == 1 else lanes % HEIGHT
    offsets = (block.to(INDEX) * WIDTH + col_in_block[:, None]) * HEIGHT + row_in_block[None, :]
    result = tl.where(is_wanted, sums * factor, 0.0).to(values.dtype.element_ty)
    tl.store(values + offsets, result, is_present & is_in_tile[None, :])


def launch_sampled(
    a: Tensor, b: Tensor, layout: Layout, gate: Tensor | None, choice: Choice
) -> Tensor:
    (height, width), (outs, ins) = layout.block, layout.shape
    tiling = schedule.tile_layout(layout, a.device, transposed=False)
    tile = tiles.sampled_tile(launch.gpu_of(a), layout.block, a.itemsize, choice)
    tasks, count = schedule.plan_sampled(layout, a.device, tile.cols)
    values = a.new_empty_strided((layout.nnz, height, width), (height * width, 1, height))
    launch.start(
        sampled,
        count,
        tile,
        *(a, b, gate, values, tasks, tiling.cols, tiling.blocks),
        *(a.shape[1], ins, outs, *a.stride(), *b.stride()),
        HEIGHT=height,
        WIDTH=width,
        STRIPS=tiling.strips_per_tile,
        OUTS=tile.rows,
        COLS=tile.cols,
        STEP=tile.depth,
        GATHERS=tiles.is_gathered(width),
        PRECISION=launch.precision(a),
        INDEX=launch.index_type(a, b, values),
        SUM=launch.sum_type(a),
    )
    return values
