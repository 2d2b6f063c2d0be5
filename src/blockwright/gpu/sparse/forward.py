"""outputs = activation(inputs @ W.T + bias), for any layout. On the transpose, the input gradient.

A program sums one task for a run of rows. The parts of a split tile leave their sums in fp32, and
a second kernel adds them in order, so there are no atomics and results repeat.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockwright.core.integers import ceil_div
from blockwright.gpu.common import launch
from blockwright.gpu.common.activations import apply_activation
from blockwright.gpu.common.tiles import MIN_SIDE
from blockwright.gpu.sparse import schedule, tiles
from blockwright.gpu.sparse.segments import locate_columns
from blockwright.layout import Layout
from blockwright.tuning.choice import Choice


@triton.jit
def _store_output(
    sums, y, bias, rows, row_count, outputs, is_output, outs, ACTIVATION: tl.constexpr
):
    if bias is not None:
        sums += tl.load(bias + outputs, is_output, 0.0).to(sums.dtype)[None, :]
    result = apply_activation(sums, ACTIVATION).to(y.dtype.element_ty)
    is_inside = (rows < row_count)[:, None] & is_output[None, :]
    tl.store(y + rows[:, None] * outs + outputs[None, :], result, is_inside)


@triton.jit
def forward(
    x,
    values,
    gate,
    bias,
    y,
    parts,
    tasks,
    cols,
    blocks,
    task_count,
    row_count,
    ins,
    outs,
    x_row,
    x_col,
    w_block,
    w_out,
    w_in,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIPS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTS: tl.constexpr,
    STEP: tl.constexpr,
    GATHERS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    SUM: tl.constexpr,
):
    # Neighbouring programs share their rows, so those stay in L2.
    task = tasks + tl.program_id(0) % task_count * 4
    rows = (tl.program_id(0) // task_count).to(INDEX) * ROWS + tl.arange(0, ROWS)
    lanes = tl.arange(0, OUTS)
    outputs = tl.load(task) * (HEIGHT * STRIPS) + lanes
    is_output = (lanes < HEIGHT * STRIPS) & (outputs < outs)
    row_in_block = lanes if STRIPS == 1 else lanes % HEIGHT
    end = tl.load(task + 2) * WIDTH
    sums = tl.zeros((ROWS, OUTS), SUM)
    for first in range(tl.load(task + 1) * WIDTH, end, STEP):
        inputs, col_in_block, is_input, block, is_present, factor = locate_columns(
            cols, blocks, gate, first, end, ins, HEIGHT, WIDTH, STRIPS, OUTS, STEP, GATHERS
        )
        is_weight = is_present & is_input[:, None] & is_output[None, :]
        if gate is not None:  # a closed gate passes nothing, not even a NaN among its inputs
            is_weight = is_weight & (factor != 0)
            is_input = tl.max(is_weight.to(tl.int32), 1) > 0
        offsets = (
            block.to(INDEX) * w_block
            + col_in_block.to(INDEX)[:, None] * w_in
            + row_in_block.to(INDEX)[None, :] * w_out
        )
        weights = tl.load(values + offsets, is_weight, 0.0)
        if gate is not None:
            weights = (weights * factor).to(weights.dtype)
        is_x = (rows < row_count)[:, None] & is_input[None, :]
        pointers = x + rows[:, None] * x_row + inputs.to(INDEX)[None, :] * x_col
        x_tile = tl.load(pointers, is_x, 0.0)
        sums = tl.dot(x_tile, weights, sums, input_precision=PRECISION, out_dtype=SUM)
    if parts is None:
        _store_output(sums, y, bias, rows, row_count, outputs, is_output, outs, ACTIVATION)
    else:
        slot = tl.load(task + 3).to(INDEX)
        if slot < 0:
            _store_output(sums, y, bias, rows, row_count, outputs, is_output, outs, ACTIVATION)
        else:
            part_offsets = (slot * row_count + rows[:, None]) * OUTS + lanes[None, :]
            tl.store(parts + part_offsets, sums, (rows < row_count)[:, None])


@triton.jit
def add_parts(
    parts,
    bias,
    y,
    split_table,
    tile_count,
    row_count,
    outs,
    TILE_OUTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INDEX: tl.constexpr,
):
    tile = split_table + tl.program_id(0) % tile_count * 3
    rows = (tl.program_id(0) // tile_count).to(INDEX) * ROWS + tl.arange(0, ROWS)
    lanes = tl.arange(0, OUTS)
    outputs = tl.load(tile) * TILE_OUTS + lanes
    sums = tl.zeros((ROWS, OUTS), parts.dtype.element_ty)
    for slot in range(tl.load(tile + 1), tl.load(tile + 2)):
        part_offsets = (tl.cast(slot, INDEX) * row_count + rows[:, None]) * OUTS + lanes[None, :]
        sums += tl.load(parts + part_offsets, (rows < row_count)[:, None], 0.0)
    is_output = (lanes < TILE_OUTS) & (outputs < outs)
    _store_output(sums, y, bias, rows, row_count, outputs, is_output, outs, ACTIVATION)


def launch_forward(
    x: Tensor,
    values: Tensor,
    y: Tensor,
    layout: Layout,
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
    choice: Choice,
    *,
    transposed: bool,
) -> None:
    """`x` is a matrix. `y`, `bias` and `gate` are contiguous, and `gate` has the sums' type."""
    rows, ins, outs = len(x), x.shape[1], layout.shape[transposed]
    tiling = schedule.tile_layout(layout, x.device, transposed=transposed)
    tasks = schedule.plan_forward(layout, x.device, transposed=transposed)
    (height, width), weights = tiling.block, values.mT if transposed else values
    tile = tiles.forward_tile(launch.gpu_of(x), tiling.block, rows, x.itemsize, choice)
    sum_dtype = torch.promote_types(x.dtype, torch.float32)
    parts = x.new_empty(tasks.slots, rows, tile.cols, dtype=sum_dtype) if tasks.slots else None
    constants = {
        "ACTIVATION": activation,
        "OUTS": tile.cols,
        "INDEX": launch.index_type(x, values, y, parts),
    }
    launch.start(
        forward,
        tasks.task_count * ceil_div(rows, tile.rows),
        tile,
        *(x, weights, gate, bias, y, parts, tasks.table, tiling.cols, tiling.blocks),
        *(tasks.task_count, rows, ins, outs, *x.stride(), *weights.stride()),
        HEIGHT=height,
        WIDTH=width,
        STRIPS=tiling.strips_per_tile,
        ROWS=tile.rows,
        STEP=tile.depth,
        GATHERS=tiles.is_gathered(width),
        PRECISION=launch.precision(x),
        SUM=launch.sum_type(x),
        **constants,
    )
    if parts is not None:
        launch.start(
            add_parts,
            tasks.split_tiles * ceil_div(rows, MIN_SIDE),
            tile._replace(warps=4),
            *(parts, bias, y, tasks.split_table, tasks.split_tiles, rows, outs),
            TILE_OUTS=height * tiling.strips_per_tile,
            ROWS=MIN_SIDE,
            **constants,
        )
