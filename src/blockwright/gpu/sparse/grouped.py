"""Grouped products, in which each run of rows has its own weight: dense, or in a stacked layout.

The host never learns the groups' sizes. The grid has room for the most tiles that there can be, and
each program finds its own from the offsets, which are kept within the rows whatever they hold.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockwright.core.integers import ceil_div, next_power_of_two
from blockwright.gpu.common import device
from blockwright.gpu.common.launch import Launcher
from blockwright.gpu.common.specialising import Varying
from blockwright.gpu.common.tables import tables_of
from blockwright.gpu.common.tiles import pad_side
from blockwright.gpu.sparse import schedule, tiles
from blockwright.gpu.sparse.sampled import empty_values
from blockwright.gpu.sparse.segments import locate_columns
from blockwright.layout import Layout
from blockwright.tuning.choice import RULE

_DENSE_SIDE = 128  # a dense weight is tiled as if it had such blocks


@triton.jit
def _within_rows(offset, row_count):
    return tl.minimum(tl.maximum(offset, 0), row_count).to(tl.int32)


@triton.jit
def _locate_rows(offsets, groups, row_count, number, ROWS: tl.constexpr, GROUPS: tl.constexpr):
    """The group, first row and end of this tile of rows. Past the last tile, all are 0."""
    each = tl.arange(0, GROUPS)
    firsts = _within_rows(tl.load(offsets + each, each < groups, 0), row_count)
    ends = _within_rows(tl.load(offsets + each + 1, each < groups, 0), row_count)
    counts = (tl.maximum(ends - firsts, 0) + (ROWS - 1)) // ROWS
    within = number - (tl.cumsum(counts, 0) - counts)
    is_own = (within >= 0) & (within < counts)
    first = tl.sum(tl.where(is_own, firsts + within * ROWS, 0))
    return tl.sum(tl.where(is_own, each, 0)), first, tl.sum(tl.where(is_own, ends, 0))


@triton.jit
def grouped_forward(
    x,
    weight,
    offsets,
    y,
    starts,
    cols,
    blocks,
    groups,
    row_count,
    group_tiles,
    ins,
    outs,
    x_row,
    w_first,
    w_out,
    w_in,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIPS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTS: tl.constexpr,
    STEP: tl.constexpr,
    GATHERS: tl.constexpr,
    GROUPS: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    SUM: tl.constexpr,
):
    """Without tables, `weight` is [group, out, in]. With them, it is [block, out, in]."""
    PIECES: tl.constexpr = (HEIGHT * STRIPS + OUTS - 1) // OUTS
    number, unit = (
        tl.program_id(0) // (group_tiles * PIECES),
        tl.program_id(0) % (group_tiles * PIECES),
    )
    group, first_row, end_row = _locate_rows(offsets, groups, row_count, number, ROWS, GROUPS)
    if first_row < end_row:
        rows = first_row.to(INDEX) + tl.arange(0, ROWS)
        lanes = unit % PIECES * OUTS + tl.arange(0, OUTS)
        outputs = unit // PIECES * (HEIGHT * STRIPS) + lanes
        is_row, is_output = (rows < end_row)[:, None], (lanes < HEIGHT * STRIPS) & (outputs < outs)
        start, end = 0, ins
        if starts is not None:
            tile = starts + group * group_tiles + unit // PIECES
            start, end = tl.load(tile) * WIDTH, tl.load(tile + 1) * WIDTH
        sums = tl.zeros((ROWS, OUTS), SUM)
        for first in range(start, end, STEP):
            if starts is None:
                inputs = first + tl.arange(0, STEP)
                matrix, col, row, is_present = group, inputs, outputs, is_output[None, :]
            else:
                inputs, col, matrix, is_present, _ = locate_columns(
                    cols, blocks, None, first, end, lanes, HEIGHT, WIDTH, STRIPS, STEP, GATHERS
                )
                row, is_present = lanes % HEIGHT, is_present & is_output[None, :]
            places = (
                matrix.to(INDEX) * w_first
                + col.to(INDEX)[:, None] * w_in
                + row.to(INDEX)[None, :] * w_out
            )
            weights = tl.load(weight + places, is_present & (inputs < ins)[:, None], 0.0)
            pointers = x + rows[:, None] * x_row + inputs.to(INDEX)[None, :]
            x_tile = tl.load(pointers, is_row & (inputs < ins)[None, :], 0.0)
            sums = tl.dot(x_tile, weights, sums, input_precision=PRECISION, out_dtype=SUM)
        result = sums.to(y.dtype.element_ty)
        tl.store(y + rows[:, None] * outs + outputs[None, :], result, is_row & is_output[None, :])


@triton.jit
def grouped_sampled(
    dy,
    x,
    offsets,
    result,
    tasks,
    cols,
    blocks,
    row_count,
    group_tiles,
    ins,
    outs,
    dy_row,
    x_row,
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
    """Without tables, `result` is a contiguous [group, out, in]."""
    lanes = tl.arange(0, OUTS)
    if tasks is None:
        tile = tl.program_id(0) // tl.cdiv(ins, COLS)
        inputs = tl.program_id(0) % tl.cdiv(ins, COLS) * COLS + tl.arange(0, COLS)
    else:
        task = tasks + tl.program_id(0).to(INDEX) * 3
        tile, first_col, end_col = tl.load(task), tl.load(task + 1), tl.load(task + 2)
        inputs, col, block, is_present, _ = locate_columns(
            cols, blocks, None, first_col, end_col, lanes, HEIGHT, WIDTH, STRIPS, COLS, GATHERS
        )
    group, outputs = tile // group_tiles, tile % group_tiles * (HEIGHT * STRIPS) + lanes
    is_input, is_output = (inputs < ins)[:, None], (outputs < outs)[None, :]
    end = _within_rows(tl.load(offsets + group + 1), row_count)
    sums = tl.zeros((COLS, OUTS), SUM)
    for first in range(_within_rows(tl.load(offsets + group), row_count), end, STEP):
        rows = (first + tl.arange(0, STEP)).to(INDEX)
        x_pointers = x + rows[None, :] * x_row + inputs.to(INDEX)[:, None]
        x_tile = tl.load(x_pointers, is_input & (rows < end)[None, :], 0.0)
        dy_pointers = dy + rows[:, None] * dy_row + outputs[None, :]
        dy_tile = tl.load(dy_pointers, is_output & (rows < end)[:, None], 0.0)
        sums = tl.dot(x_tile, dy_tile, sums, input_precision=PRECISION, out_dtype=SUM)
    is_inside = is_input & is_output
    found = tl.where(is_inside, sums, 0.0).to(result.dtype.element_ty)
    if tasks is None:
        places = (group.to(INDEX) * outs + outputs[None, :]) * ins + inputs[:, None]
        tl.store(result + places, found, is_inside)
    else:
        places = (block.to(INDEX) * WIDTH + col[:, None]) * HEIGHT + (lanes % HEIGHT)[None, :]
        tl.store(result + places, found, is_present & (lanes < HEIGHT * STRIPS)[None, :])


def _describe_tiles(
    block: tuple[int, int], strips: int, like: Tensor, *elements: int
) -> dict[str, object]:
    return {
        "HEIGHT": block[0],
        "WIDTH": block[1],
        "STRIPS": strips,
        "GATHERS": tiles.is_gathered(block[1]),
        "PRECISION": device.precision(like),
        "INDEX": device.index_type(*elements),
        "SUM": device.sum_type(like),
    }


def _dense_block(outs: int, ins: int, itemsize: int) -> tuple[int, int]:
    side = _DENSE_SIDE if itemsize == 2 else _DENSE_SIDE // 2
    return pad_side(outs, side), pad_side(ins, side)


def multiply(
    x: Tensor, weight: Tensor, offsets: Tensor, layout: Layout | None, outs: int, transposed: bool
) -> Tensor:
    """`x` has contiguous rows. Those that are in no group give zeros."""
    (rows, ins), groups = x.shape, len(offsets) - 1
    block, strips = _dense_block(outs, ins, x.itemsize), 1
    lookups: list[Tensor | None] = [None] * 3
    if layout is not None:
        tables = tables_of(layout, x.device)
        tiling = schedule.tile_layout(layout, tables, transposed=transposed, groups=groups)
        key = multiply, transposed, groups
        starts = tables.get_or_make(key, lambda: tables.upload(tiling.starts)[0])
        block, strips = tiling.block, tiling.strips_per_tile
        lookups = [starts, tiling.cols, tiling.blocks]
        tables.hold()
    usual_rows, group_tiles = ceil_div(rows, groups), ceil_div(outs, block[0] * strips)
    tile = tiles.forward_tile(device.gpu_of(x), block, outs, usual_rows, x.itemsize, RULE)
    row_tiles = rows // tile.rows + min(groups, rows)
    y, weight = x.new_zeros(rows, outs), weight.mT if transposed else weight
    constants = _describe_tiles(block, strips, x, device.span(x), device.span(weight), y.numel())
    sides = {"ROWS": tile.rows, "OUTS": tile.cols, "STEP": tile.depth}
    launcher = Launcher(
        grouped_forward, tile, **constants, **sides, GROUPS=max(next_power_of_two(groups), 2)
    )
    sizes = *map(Varying, (groups, rows, group_tiles)), ins, outs, x.stride(0), *weight.stride()
    programs = row_tiles * group_tiles * ceil_div(block[0] * strips, tile.cols)
    launcher.start(programs, (x, weight, offsets, y, *lookups, *sizes))
    return y


def sample(dy: Tensor, x: Tensor, offsets: Tensor, layout: Layout | None) -> Tensor:
    """Each group's dy.T @ x, or its present blocks. Both have contiguous rows."""
    (rows, outs), ins, groups = dy.shape, x.shape[1], len(offsets) - 1
    block = _dense_block(outs, ins, x.itemsize) if layout is None else layout.block
    tile, strips = (
        tiles.sampled_tile(device.gpu_of(x), block, x.itemsize, RULE),
        tiles.strips_per_tile(block[0]),
    )
    group_tiles = ceil_div(outs, block[0] * strips)
    lookups: list[Tensor | None] = [None] * 3
    if layout is None:
        result = torch.empty(groups, outs, ins, dtype=x.dtype, device=x.device)
        programs = groups * group_tiles * ceil_div(ins, tile.cols)
    else:
        tables, result = tables_of(layout, x.device), empty_values(x, layout.nnz, *block)
        tiling = schedule.tile_layout(layout, tables, transposed=False, groups=groups)
        tasks, programs = schedule.plan_sampled(layout, tables, tile.cols, groups)
        lookups = [tasks, tiling.cols, tiling.blocks]
        tables.hold()
    constants = _describe_tiles(block, strips, x, device.span(dy), device.span(x), result.numel())
    sides = {"OUTS": tile.rows, "COLS": tile.cols, "STEP": tile.depth}
    sizes = Varying(rows), Varying(group_tiles), ins, outs, dy.stride(0), x.stride(0)
    launcher = Launcher(grouped_sampled, tile, **constants, **sides)
    launcher.start(programs, (dy, x, offsets, result, *lookups, *sizes))
    return result
