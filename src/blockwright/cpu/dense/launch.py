"""A dense product made ready to run. The caller vouches for every operand."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.cpu.common.launch import Machine, lay_out_scratch
from blockwright.cpu.common.view import View
from blockwright.cpu.dense import tiles
from blockwright.cpu.dense.arguments import DenseOperands, DensePlan, GemmSpec
from blockwright.cpu.dense.gemm import Gemm
from blockwright.cpu.dense.gemv import Gemv
from blockwright.jit import scratch
from blockwright.jit.call import Argument, Call, runtime_arguments
from blockwright.jit.scalars import bf16
from blockwright.jit.target import Target
from blockwright.tuning.choice import RULE, Choice

Views = tuple[View, View, View]
"""x, w and the result, in the kernel's orientation."""


class Epilogue(NamedTuple):
    activation: str | None


class _DenseStage:
    """One parallel call, whose `DenseOperands` come at run time."""

    def __init__(
        self,
        kernel: Gemm | Gemv,
        views: Views,
        blocking: tiles.DenseBlocking,
        machine: Machine,
        items: np.ndarray | None = None,
    ) -> None:
        items = _batch_items(*views) if items is None else items.reshape(-1, items.shape[-1])
        rows, cols = views[2].shape[-2:]
        tasks = len(items) * ceil_div(rows, blocking.task_rows) * ceil_div(cols, blocking.task_cols)
        threads = max(min(blocking.threads, tasks), 1)
        offsets, stride, size = lay_out_scratch(kernel.scratch(blocking), kernel.spec.real, threads)
        x_stride, w_stride, result_stride = (view.storage_order()[1] for view in views)
        steps = blocking.task_rows, blocking.task_cols, blocking.depth_step
        strides = x_stride, w_stride, result_stride, stride
        table = np.ascontiguousarray(items, np.int64)
        plan = DensePlan[Argument](rows, cols, *steps, *strides, table)
        arguments = *plan, *offsets, *runtime_arguments(DenseOperands)
        self.call = Call(machine.load_kernel(kernel, tasks, threads), arguments, size)
        self.pack = self.call.packer()


def dense_kernel(spec: GemmSpec, cols: int, target: Target, choice: Choice = RULE) -> Gemm | Gemv:
    if cols == 1:
        return Gemv(spec, tiles.gemv_tile(target, spec.real, choice))
    spec = replace(spec, dots=spec.x_type is spec.w_type is bf16 and bool(target.bfloat16_dot))
    return Gemm(spec, tiles.dense_tile(target, spec.real, cols, choice, dots=spec.dots))


def _choose_kernel(
    x: View, w: View, result: View, epilogue: Epilogue | None, machine: Machine, choice: Choice
) -> tuple[Gemm | Gemv, tiles.DenseBlocking]:
    x_transposed, w_transposed, transposed = (view.storage_order()[0] for view in (x, w, result))
    transposes = x_transposed, w_transposed, transposed and epilogue is None
    activation = None if epilogue is None else epilogue.activation
    spec = GemmSpec(x.dtype, w.dtype, result.dtype, *transposes, epilogue is not None, activation)
    *batch, rows, cols = result.shape
    kernel = dense_kernel(spec, cols, machine.target, choice)
    sizes = math.prod(batch), rows, cols, x.shape[-1]
    problem = tiles.DenseProblem(*sizes, spec.real.size, spec.x_transposed, machine.threads)
    return kernel, tiles.dense_blocking(problem, kernel.tile, choice)


def _batch_items(x: View, w: View, result: View) -> np.ndarray:
    offsets = [view.offsets(result.shape[:-2]) for view in (x, w, result)]
    return np.stack([*offsets, np.full_like(offsets[0], x.shape[-1])], axis=1)


@functools.cache
def _ones(count: int, size: int) -> np.ndarray:
    """Never freed, so that any call may hold its address. `count` is at most the threads."""
    return np.ones(count, f"f{size}")


class DenseLaunch:
    """c = alpha a @ b + beta c at one size, for usable views whose batches broadcast to c's.

    With an `epilogue`, c has at least two columns and is stored by rows.
    """

    def __init__(
        self,
        a: View,
        b: View,
        c: View,
        machine: Machine,
        choice: Choice = RULE,
        epilogue: Epilogue | None = None,
    ) -> None:
        if (
            math.prod(b.shape[:-2]) == 1
            and (tall_a := a.as_one_matrix())
            and (tall_c := c.as_one_matrix())
        ):
            a, b, c = tall_a, View(b.dtype, b.shape[-2:], b.strides[-2:]), tall_c
        self._swapped = epilogue is None and tiles.streams_b(c.shape[-2], c.shape[-1], choice)
        x, w, result = (b.T, a.T, c.T) if self._swapped else (a, b, c)
        self.kernel, self.blocking = _choose_kernel(x, w, result, epilogue, machine, choice)
        self._total: _DenseStage | None = None
        if self.blocking.depth_parts == 1:
            self._product = _DenseStage(self.kernel, (x, w, result), self.blocking, machine)
            self._shared_bytes = self._ones_address = 0
        else:
            self._split_depth((x, w, result), epilogue, machine, choice)
        stages = filter(None, (self._product, self._total))
        self.scratch_bytes = self._shared_bytes + max(stage.call.scratch_bytes for stage in stages)
        self._run = machine.pool.run

    def _split_depth(
        self, views: Views, epilogue: Epilogue | None, machine: Machine, choice: Choice
    ) -> None:
        """Each part of the depth gets sums of its own. A product with ones then adds them up."""
        x, w, result = views
        parts, real = self.blocking.depth_parts, x.dtype.widened
        # In the result's order, so that each of its stored rows is one item of the second call.
        transposed = self.kernel.spec.result_transposed
        stored = result.T if transposed else result
        size = math.prod(stored.shape)
        strides = tuple(math.prod(stored.shape[i + 1 :]) for i in range(len(stored.shape)))
        partial = View(real, stored.shape, strides)
        part_sums = partial.T if transposed else partial

        edges = np.arange(parts + 1) * x.shape[-1] // parts
        items = np.repeat(_batch_items(x, w, part_sums)[:, None], parts, axis=1)
        items[..., 0] += edges[:-1] * x.strides[-1]
        items[..., 1] += edges[:-1] * w.strides[-2]
        items[..., 2] += np.arange(parts) * size
        items[..., 3] = np.diff(edges)
        self.kernel, _ = _choose_kernel(x, w, part_sums, None, machine, choice)
        self._product = _DenseStage(self.kernel, (x, w, part_sums), self.blocking, machine, items)

        *leading, width = stored.shape
        self._ones = _ones(parts, real.size)
        self._ones_address = self._ones.ctypes.data
        ones = View(real, (1, parts), (parts, 1))
        sums = View(real, (*leading, parts, width), (*strides[:-1], size, 1))
        lines = View(result.dtype, (*leading, 1, width), (*stored.strides[:-1], 1, 1))
        one_thread = machine._replace(threads=1)
        kernel, blocking = _choose_kernel(ones, sums, lines, epilogue, one_thread, RULE)
        self._total = _DenseStage(kernel, (ones, sums, lines), blocking, machine)
        self._shared_bytes = ceil_div(parts * size * real.size, 256) * 256

    def run(
        self,
        a: int,
        b: int,
        c: int,
        alpha: float = 1.0,
        beta: float = 0.0,
        bias: int = 0,
        scales: int = 0,
    ) -> None:
        memory = scratch.borrow(self.scratch_bytes)
        for stage, operands in self._stages(memory.address, a, b, c, alpha, beta, bias, scales):
            self._run(stage.pack(*operands))

    def bind(
        self, memory: Argument, a: Argument, b: Argument, c: Argument, alpha: Argument = 1.0
    ) -> list[Call]:
        """The calls that compute c = alpha a @ b, in order, for a program.

        Two calls hand sums on through `memory`, which must then be `scratch_bytes` that outlast
        the first. One call takes `SCRATCH`.
        """
        stages = self._stages(memory, a, b, c, alpha, 0.0, 0, 0)
        calls = [stage.call.bind(**DenseOperands._make(words)._asdict()) for stage, words in stages]
        if self._total is None:
            return calls
        # As an array and not as its address, so that a C library can take it along.
        operands = DenseOperands._make(stages[1][1])._asdict() | {"x": self._ones}
        calls[1] = self._total.call.bind(**operands)
        return [replace(call, scratch_bytes=0) for call in calls]

    def _stages(
        self, memory: Any, a: Any, b: Any, c: Any, alpha: Any, beta: float, bias: int, scales: int
    ) -> list[tuple[_DenseStage, tuple[Any, ...]]]:
        """Each call with its operands. An address is anything that bytes can be added to."""
        x, w = (b, a) if self._swapped else (a, b)
        if self._total is None:
            return [(self._product, (memory, x, w, c, bias, scales, alpha, beta))]
        private = memory + self._shared_bytes
        return [
            (self._product, (private, x, w, memory, 0, 0, 1.0, 0.0)),
            (self._total, (private, self._ones_address, memory, c, bias, scales, alpha, beta)),
        ]


def multiply_groups(
    views: Views, addresses: tuple[int, int, int], items: np.ndarray, machine: Machine
) -> None:
    """c = a @ b for products of different sizes, in one call. The views are of the largest.

    Each row of `items` has a product's offsets in a, b and c, its inner size, and c's two sizes.
    """
    (a, b, c), (a_at, b_at, c_at) = views, addresses
    if tiles.streams_b(c.shape[0], c.shape[1]):
        a, b, c, a_at, b_at, items = b.T, a.T, c.T, b_at, a_at, items[:, [1, 0, 2, 3, 5, 4]]
    c = View(c.dtype, (len(items), *c.shape), (0, *c.strides))
    kernel, blocking = _choose_kernel(a, b, c, None, machine, RULE)
    kernel = replace(kernel, spec=replace(kernel.spec, grouped=True))
    stage = _DenseStage(kernel, (a, b, c), blocking, machine, items)
    memory = scratch.borrow(stage.call.scratch_bytes)
    machine.pool.run(stage.pack(memory.address, a_at, b_at, c_at, 0, 0, 1.0, 0.0))
