"""Grouped products, in which each run of rows has a weight of its own, as each expert does.

The weights are stacked as one layout, so a group's weight is a range of its strips. The usual
kernels multiply them, from a table of tasks that `GroupTasks` writes anew for each call.
"""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.core.integers import ceil_div
from blockwright.cpu.common.blocking import useful_threads
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.sparse.arguments import SparseTask
from blockwright.jit.builder import Builder
from blockwright.jit.call import Argument, Call, Field, Ptr, add_task_parameters, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import i64
from blockwright.jit.values import Value
from blockwright.layout import Layout

TASK_WORDS = len(SparseTask._fields)
_TASKS_FOR_A_THREAD = 4


class Groups(NamedTuple):
    """How a grouped product is cut into tasks, before the sizes of its groups are known."""

    weights: int
    """How many are stacked."""
    strips: int
    """In each of them."""
    usual_rows: int
    """Few groups have more. Kernels are chosen for this many."""
    task_rows: int
    parts: int
    """How many tasks share a group's strips."""
    most_tasks: int
    threads: int


def plan_groups(
    layout: Layout,
    weights: int,
    rows: int,
    threads: int,
    *,
    most_rows: int | None = None,
    most_used: int | None = None,
    splits_rows: bool = True,
    splits_strips: bool = True,
) -> Groups:
    """`most_rows` is what the caller expects of the largest group. Any number is safe.

    `most_used` must be no less than the number of groups that have rows.
    """
    strips, active = layout.grid[0] // weights, max(min(weights, most_used or weights, rows), 1)
    mean = ceil_div(max(rows, 1), active)
    usual = max(min(mean + mean // 2 + 3, most_rows or rows), 1)
    size = layout.nnz * math.prod(layout.block) * active // weights
    threads = useful_threads(size, mean, rows * layout.shape[1], threads)
    wanted = _TASKS_FOR_A_THREAD * threads
    task_rows = max(usual, ceil_div(rows, wanted) if splits_rows else rows)
    parts = threads // math.gcd(threads, active) if splits_strips and active < wanted else 1
    parts = max(min(parts, strips), 1)
    most_tasks = (active + (rows - active) // task_rows) * parts if rows else 0
    return Groups(weights, strips, usual, task_rows, parts, most_tasks, threads)


class _GroupTasksArguments(NamedTuple, Generic[Field]):
    weights: Field
    strips: Field
    task_rows: Field
    parts: Field
    most_tasks: Field
    spans: Field
    offsets: Ptr[Field]
    """int64: where each group's rows begin, and one more. They do not fall."""
    tasks: Ptr[Field]


@dataclass(frozen=True)
class GroupTasks:
    """The tasks that are left over have no rows."""

    name = "group_tasks"

    def emit(self, k: Builder) -> None:
        given = read_record(_GroupTasksArguments[Value], add_task_parameters(k)[0])
        offsets, table, used = Pointer(given.offsets, i64), Pointer(given.tasks, i64), k.variable(0)
        with (
            k.loop(given.weights, name="group") as group,
            k.loop(offsets[group + 1], start=offsets[group], step=given.task_rows) as first,
            k.loop(given.parts, name="part") as part,
        ):
            end = (first + given.task_rows).at_most(offsets[group + 1])
            first_strip, end_strip = (
                group * given.strips + given.strips * (part + i) // given.parts for i in (0, 1)
            )
            task = SparseTask(first, end, first_strip, end_strip, k.index(0), given.spans)
            for field, word in enumerate(task):
                table[used + field] = word
            used += TASK_WORDS
        with k.loop(given.most_tasks * TASK_WORDS, start=used.get(), name="rest") as word_number:
            table[word_number] = 0


def write_tasks(
    groups: Groups, spans: int, offsets: Argument, tasks: Argument, machine: Machine
) -> Call:
    """`tasks` has room for `most_tasks`."""
    sizes = groups.weights, groups.strips, groups.task_rows, groups.parts, groups.most_tasks
    return Call(machine.load_kernel(GroupTasks()), (*sizes, spans, offsets, tasks))
