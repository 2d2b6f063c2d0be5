"""A `RowChain` kernel made ready to run. The caller vouches that its operands broadcast."""

import math
from collections.abc import Sequence

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.common.view import View
from blockwright.cpu.fused.rows import Access, Instruction, Reduction, RowChain, RowsPlan
from blockwright.jit.call import Address, Call
from blockwright.jit.streams import STEP

LONG_ROW = 1 << 13
_SHORT_ROW = 8
_COST_OF_A_STEP = 2  # in products, for each element of each operand and instruction

Axis = tuple[int, list[int]]
"""A size, and each operand's stride."""


def _broadcast_axes(operands: Sequence[View]) -> list[Axis]:
    """From the last to the first."""
    axes = []
    for axis in range(1, max(1, *(len(view.shape) for view in operands)) + 1):
        sizes = [view.shape[-axis] if axis <= len(view.shape) else 1 for view in operands]
        strides = [
            0 if n == 1 else view.strides[-axis] for n, view in zip(sizes, operands, strict=True)
        ]
        axes.append((next((n for n in sizes if n != 1), 1), strides))
    return axes


def _merge_axes(axes: list[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for size, strides in axes:
        if merged and strides == [merged[-1][0] * inner for inner in merged[-1][1]]:
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        elif size != 1:
            merged.append((size, strides))
    return merged or [(1, [0] * len(axes[0][1]))]


def prepare(
    instructions: tuple[Instruction, ...],
    operands: Sequence[View],
    addresses: Sequence[Address],
    machine: Machine,
    *,
    keeps_rows: bool = False,
) -> tuple[Call, int]:
    """The call, and its cost in multiplications. The result comes last, and has elements.

    Unless it reduces or `keeps_rows`, the vectors run along whichever axis suits them.
    """
    axes = _broadcast_axes(operands)
    reduces = any(isinstance(instruction.action, Reduction) for instruction in instructions)
    if reduces or keeps_rows:
        cols, col_strides = axes.pop(0)
        are_single = [view.shape[-1:] in ((), (1,)) for view in operands]
    else:
        axes = _merge_axes(axes)
        longest = max(range(len(axes)), key=lambda axis: axes[axis][0])
        cols, col_strides = axes.pop(longest if axes[0][0] < _SHORT_ROW else 0)
        are_single = [stride == 0 for stride in col_strides]
    axes = _merge_axes(axes or [(1, [0] * len(operands))])
    accesses = tuple(
        Access(view.dtype, "single" if is_single else "contiguous" if stride == 1 else "strided")
        for view, stride, is_single in zip(operands, col_strides, are_single, strict=True)
    )

    rows = math.prod(size for size, _ in axes)
    cost = rows * max(cols, 16) * (len(operands) + len(instructions)) * _COST_OF_A_STEP
    threads = threads_for(cost, machine.threads)
    task_rows, task_cols = ceil_div(rows, threads), max(cols, 1)
    if not reduces and rows < 2 * threads and cols > _SHORT_ROW * rows:
        task_rows, task_cols = rows, round_up(ceil_div(cols, threads), 64)
    col_parts = ceil_div(max(cols, 1), task_cols)
    tasks = col_parts * ceil_div(rows, task_rows)
    fields = [*RowsPlan(cols, rows, task_cols, task_rows, col_parts, len(axes)), *col_strides]
    fields += [number for size, strides in axes for number in (size, *strides)]
    kernel = RowChain(accesses, instructions, reduces and cols > LONG_ROW)
    return Call(machine.load_kernel(kernel, tasks, threads), [*fields, STEP, *addresses]), cost
