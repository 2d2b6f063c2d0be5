"""The present blocks of a @ b.T, each times its gate: also the weight gradient.

A program sums `COLS` columns of one tile's blocks over its part of the batch. Padding gets zeros.
"""

import triton
import triton.language as tl
from torch import Tensor

from blockwright.gpu.common import aligning, device
from blockwright.gpu.common.launch import Launch
from blockwright.gpu.common.specialising import Varying, generalise
from blockwright.gpu.common.splitting import PartBuffers, add_parts
from blockwright.gpu.common.tables import tables_of
from blockwright.gpu.common.tiles import split_depth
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
    parts,
    counters,
    tasks,
    cols,
    blocks,
    task_count,
    part_count,
    part_depth,
    ins,
    outs,
    a_layout,
    b_layout,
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
    number, part = tl.program_id(0) % task_count, tl.program_id(0) // task_count
    task = tasks + number.to(INDEX) * 3
    lanes = tl.arange(0, OUTS)
    outputs = tl.load(task) * (HEIGHT * STRIPS) + lanes
    first_col, end_col = tl.load(task + 1), tl.load(task + 2)
    inputs, col_in_block, block, is_present, factor = locate_columns(
        cols, blocks, gate, first_col, end_col, lanes, HEIGHT, WIDTH, STRIPS, COLS, GATHERS
    )
    steps = part_depth
    if gate is not None:
        factor += tl.zeros((1, 1), factor.dtype)
        steps = part_depth * tl.max((factor != 0).to(tl.int32))
    sums = tl.zeros((COLS, OUTS), SUM)
    for first in range(0, steps, STEP):
        batch = part.to(INDEX) * part_depth + first + tl.arange(0, STEP)
        b_tile = aligning.load_tile(b, b_layout, inputs.to(INDEX), batch)
        a_tile = aligning.load_tile(a, a_layout, outputs.to(INDEX), batch)
        sums = tl.dot(b_tile, tl.trans(a_tile), sums, input_precision=PRECISION, out_dtype=SUM)
    is_stored, is_finished = is_present & (lanes < HEIGHT * STRIPS)[None, :], True
    if parts is not None:
        first_slot = number * part_count
        is_finished, sums = add_parts(
            sums, is_stored, parts, counters, first_slot, part, part_count
        )
    if is_finished:
        is_wanted = (inputs < ins)[:, None] & (outputs < outs)[None, :]
        if gate is not None:
            sums, is_wanted = sums * factor, is_wanted & (factor != 0)
        row_in_block = lanes if STRIPS == 1 else lanes % HEIGHT
        offsets = (block.to(INDEX) * WIDTH + col_in_block[:, None]) * HEIGHT + row_in_block[None, :]
        result = tl.where(is_wanted, sums, 0.0).to(values.dtype.element_ty)
        tl.store(values + offsets, result, is_stored)


def empty_values(like: Tensor, count: int, height: int, width: int) -> Tensor:
    return like.new_empty_strided((count, height, width), (height * width, 1, height))


class SampledProduct:
    """For operands with the shapes and strides of these. `gate` is as for `SparseProduct`."""

    def __init__(self, a: Tensor, b: Tensor, layout: Layout, choice: Choice) -> None:
        gpu, self._tables = device.gpu_of(a), tables_of(layout, a.device)
        self._shape = layout.nnz, *layout.block
        (height, width), (outs, ins) = layout.block, layout.shape
        tiling = schedule.tile_layout(layout, self._tables, transposed=False)
        tile = tiles.sampled_tile(gpu, layout.block, a.itemsize, choice)
        tasks, count = schedule.plan_sampled(layout, self._tables, tile.cols)
        part_count, part_depth = split_depth(gpu, tile, count, a.shape[1])
        if is_tiny := tiles.is_tiny(layout.nnz * height * width):
            self._a, self._b = aligning.as_it_is(a), aligning.as_it_is(b)
        else:  # Features that start anywhere are a wide load only along the batch.
            runs = height * tiling.strips_per_tile, width
            axes = [1 if tiles.is_gathered(run) else None for run in runs]
            self._a, self._b = map(aligning.align, (a, b), axes)
        layouts = self._a.bounds_and_strides, self._b.bounds_and_strides
        slots = count * part_count * (part_count > 1)
        self._buffers = PartBuffers(a, slots, tile.rows * tile.cols)
        elements = self._a.elements, self._b.elements, layout.nnz * height * width
        self._launch = Launch(
            sampled,
            count * part_count,
            tile,
            *(tasks, tiling.cols, tiling.blocks, Varying(count), Varying(part_count), part_depth),
            *(Varying(ins), Varying(outs), *(generalise(layouts) if is_tiny else layouts)),
            HEIGHT=height,
            WIDTH=width,
            STRIPS=tiling.strips_per_tile,
            OUTS=tile.rows,
            COLS=tile.cols,
            STEP=tile.depth,
            GATHERS=tiles.is_gathered(width),
            PRECISION=device.precision(a),
            INDEX=device.index_type(*elements),
            SUM=device.sum_type(a),
        )

    def __call__(self, a: Tensor, b: Tensor, gate: Tensor | None, _: None = None) -> Tensor:
        values = empty_values(a, *self._shape)
        self._tables.hold()
        self._launch(self._a.arrange(a), self._b.arrange(b), gate, values, *self._buffers())
        return values
