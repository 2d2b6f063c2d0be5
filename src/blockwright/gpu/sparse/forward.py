"""outputs = activation(inputs @ W.T + bias), for any layout. On the transpose, the input gradient.

A program sums one task (`schedule.ForwardTasks`) for a run of rows and `OUTS` of its outputs.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockwright.core.integers import ceil_div
from blockwright.gpu.common import aligning, device
from blockwright.gpu.common.activations import apply_activation
from blockwright.gpu.common.launch import Launch
from blockwright.gpu.common.specialising import Varying, generalise
from blockwright.gpu.common.splitting import PartBuffers, add_parts
from blockwright.gpu.common.tables import tables_of
from blockwright.gpu.common.tiles import ALIGNMENT
from blockwright.gpu.sparse import schedule, tiles
from blockwright.gpu.sparse.segments import locate_columns
from blockwright.layout import Layout
from blockwright.tuning.choice import Choice


@triton.jit
def _locate_program(across, row_tiles, group):
    """A group of row tiles stays in L2 while all block rows pass it, each read from memory once."""
    first = tl.program_id(0) // (group * across) * group
    within, size = tl.program_id(0) % (group * across), tl.minimum(row_tiles - first, group)
    return first + within % size, within // size


@triton.jit
def forward(
    x,
    values,
    gate,
    bias,
    y,
    parts,
    counters,
    tasks,
    cols,
    blocks,
    task_count,
    slots,
    group,
    row_count,
    ins,
    outs,
    x_layout,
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
    CLEARS_PADDING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    SUM: tl.constexpr,
):
    x_rows, x_cols, x_row, x_col = x_layout
    PIECES: tl.constexpr = (HEIGHT * STRIPS + OUTS - 1) // OUTS
    row_tile, unit = _locate_program(task_count * PIECES, tl.cdiv(row_count, ROWS), group)
    task, piece = tasks + unit // PIECES * 6, unit % PIECES
    rows = row_tile.to(INDEX) * ROWS + tl.arange(0, ROWS)
    lanes = piece * OUTS + tl.arange(0, OUTS)
    is_lane = lanes < HEIGHT * STRIPS
    row_in_block = lanes if STRIPS == 1 else lanes % HEIGHT
    end = tl.load(task + 2) * WIDTH
    sums = tl.zeros((ROWS, OUTS), SUM)
    for first in range(tl.load(task + 1) * WIDTH, end, STEP):
        inputs, col_in_block, block, is_present, factor = locate_columns(
            cols, blocks, gate, first, end, lanes, HEIGHT, WIDTH, STRIPS, STEP, GATHERS
        )
        # A closed gate passes nothing, not even a NaN among its inputs.
        if gate is None:
            is_input = inputs < x_cols
        elif STRIPS == 1 and not GATHERS:  # as a bound, it leaves the loads their width
            is_input = inputs < tl.where(factor != 0, x_cols, 0)
        else:
            is_present = is_present & (factor != 0)
            is_input = (inputs < x_cols) & (tl.max(is_present.to(tl.int32), 1) > 0)
        offsets = (
            block.to(INDEX) * w_block
            + col_in_block.to(INDEX)[:, None] * w_in
            + row_in_block.to(INDEX)[None, :] * w_out
        )
        is_weight = is_input if CLEARS_PADDING else is_input & (inputs < ins)
        weights = tl.load(values + offsets, is_present & is_weight[:, None] & is_lane[None, :], 0.0)
        if CLEARS_PADDING:
            weights = tl.where((inputs < ins)[:, None], weights, 0.0).to(weights.dtype)
        if gate is not None:
            weights = (weights * factor).to(weights.dtype)
        pointers = x + rows[:, None] * x_row + inputs.to(INDEX)[None, :] * x_col
        x_tile = tl.load(pointers, (rows < x_rows)[:, None] & is_input[None, :], 0.0)
        sums = tl.dot(x_tile, weights, sums, input_precision=PRECISION, out_dtype=SUM)
    is_row, is_finished = (rows < row_count)[:, None], True
    if parts is not None:
        part_count = tl.load(task + 5)
        is_finished = part_count == 1
        if part_count > 1:
            first_slot = (row_tile * PIECES + piece) * slots + tl.load(task + 3)
            is_finished, sums = add_parts(
                sums, is_row, parts, counters, first_slot, tl.load(task + 4), part_count
            )
    if is_finished:
        outputs = tl.load(task) * (HEIGHT * STRIPS) + lanes
        is_output = is_lane & (outputs < outs)
        if bias is not None:
            sums += tl.load(bias + outputs, is_output, 0.0).to(SUM)[None, :]
        result = apply_activation(sums, ACTIVATION).to(y.dtype.element_ty)
        tl.store(y + rows[:, None] * outs + outputs[None, :], result, is_row & is_output[None, :])


class SparseProduct:
    """x @ W.T, or x @ W if `transposed`, for operands with the shapes and strides of these.

    `bias` and `gate` are contiguous, and `gate` has the sums' type.
    """

    def __init__(
        self,
        x: Tensor,
        values: Tensor,
        layout: Layout,
        activation: str | None,
        choice: Choice,
        *,
        transposed: bool,
    ) -> None:
        gpu, self._tables = device.gpu_of(x), tables_of(layout, x.device)
        rows, ins, outs = math.prod(x.shape[:-1]), x.shape[-1], layout.shape[transposed]
        tiling = schedule.tile_layout(layout, self._tables, transposed=transposed)
        (height, width), weights = tiling.block, values.mT if transposed else values
        tile = tiles.forward_tile(gpu, tiling.block, outs, rows, x.itemsize, choice)
        copies = ceil_div(rows, tile.rows) * ceil_div(height * tiling.strips_per_tile, tile.cols)
        sizes = int(tiling.starts[-1]), len(tiling.starts) - 1, copies, width
        longest = tiles.max_task_length(gpu, *sizes)
        tasks = schedule.plan_forward(layout, self._tables, longest, transposed=transposed)

        matrix, gathers = x.reshape(rows, ins), tiles.is_gathered(width)
        is_tiny = tiles.is_tiny(values.numel())
        if is_tiny or (gathers and rows <= tiles.FEW_ROWS):
            self._x = aligning.as_it_is(matrix)
        else:  # An input that is picked out alone is a wide load only along the rows.
            self._x = aligning.align(matrix, 0 if gathers else 1)
        self._matrix_shape = rows, ins
        self._is_read_in_place = not self._x.is_copy and (x.dim() == 2 or x.is_contiguous())
        self._result = (*x.shape[:-1], outs), x.dtype, x.device
        self._buffers = PartBuffers(x, copies * tasks.slots, tile.rows * tile.cols)
        group = min(
            tiles.count_grouped_rows(gpu, tile, ins * x.itemsize), ceil_div(rows, tile.rows)
        )
        sizes_and_strides = ins, outs, self._x.bounds_and_strides, *weights.stride()
        self._launch = Launch(
            forward,
            tasks.task_count * copies,
            tile,
            *(tasks.table, tiling.cols, tiling.blocks),
            *map(Varying, (tasks.task_count, tasks.slots, group, rows)),
            *(generalise(sizes_and_strides) if is_tiny else sizes_and_strides),
            HEIGHT=height,
            WIDTH=width,
            STRIPS=tiling.strips_per_tile,
            ROWS=tile.rows,
            OUTS=tile.cols,
            STEP=tile.depth,
            GATHERS=gathers,
            # An exact bound along the contiguous axis would narrow every load of the weights.
            CLEARS_PADDING=not (gathers or is_tiny)
            and weights.stride(2) == 1
            and ins % ALIGNMENT > 0,
            ACTIVATION=activation,
            PRECISION=device.precision(x),
            INDEX=device.index_type(self._x.elements, device.span(values), rows * outs),
            SUM=device.sum_type(x),
        )

    def __call__(
        self, x: Tensor, values: Tensor, gate: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        if not self._is_read_in_place:
            x = self._x.arrange(x.reshape(self._matrix_shape))
        shape, dtype, place = self._result
        y = torch.empty(shape, dtype=dtype, device=place)
        self._tables.hold()
        self._launch(x, values, gate, bias, y, *self._buffers())
        return y
