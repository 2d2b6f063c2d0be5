"""A dense product made ready to run. As in `launch`, the caller vouches for every operand."""

import math
import struct
from typing import Any, NamedTuple

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.cpu.common.launch import Machine, lay_out_scratch, pack_call
from blockwright.cpu.dense import tiles
from blockwright.cpu.dense.arguments import DensePlan, GemmSpec
from blockwright.cpu.dense.gemm import Gemm
from blockwright.cpu.dense.gemv import Gemv
from blockwright.jit import scratch
from blockwright.jit.scalars import Scalar
from blockwright.jit.target import Target
from blockwright.tuning.choice import RULE, Choice

_pack_operands = struct.Struct("6Q2d").pack


class View(NamedTuple):
    """An operand without its address: [..., rows, cols], with strides in elements."""

    dtype: Scalar
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def T(self) -> "View":
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in self[1:])
        return View(self.dtype, shape, strides)

    @property
    def by_rows(self) -> bool:
        return self.strides[-1] == 1 or self.shape[-1] <= 1

    @property
    def is_usable(self) -> bool:
        """Whether a kernel can read or write it where it is."""
        return self.by_rows or self.T.by_rows

    def stored(self) -> tuple[bool, int]:
        """Whether it is stored transposed, and the distance between its stored rows."""
        transposed = not self.by_rows or (self.shape[-1] == 1 and self.T.by_rows)
        return transposed, self.strides[-1 if transposed else -2]

    def offsets(self, batch: tuple[int, ...]) -> np.ndarray:
        """Where each matrix begins, once this operand is broadcast to `batch`."""
        offsets = np.zeros(batch, np.int64)
        for axis, (size, stride) in enumerate(
            zip(self.shape[-3::-1], self.strides[-3::-1], strict=True)
        ):
            offsets += (np.arange(size) * stride).reshape(-1, *[1] * axis)
        return offsets.ravel()

    def stacked(self) -> "View | None":
        """The batch as one tall matrix, if its rows are evenly spaced."""
        axes = [axis for axis in zip(self.shape[:-1], self.strides, strict=False) if axis[0] != 1]
        if any(axes[i][1] != size * stride for i, (size, stride) in enumerate(axes[1:])):
            return None
        shape = math.prod(self.shape[:-1]), self.shape[-1]
        view = View(self.dtype, shape, (axes[-1][1] if axes else 0, self.strides[-1]))
        return view if view.is_usable else None


class Epilogue(NamedTuple):
    activation: str | None


class _Stage:
    """One parallel call."""

    def __init__(
        self,
        code: Gemm | Gemv,
        views: tuple[View, View, View],
        items: np.ndarray,
        cuts: tiles.DenseBlocking,
        machine: Machine,
    ) -> None:
        rows, cols = views[2].shape[-2:]
        tasks = len(items) * ceil_div(rows, cuts.task_rows) * ceil_div(cols, cuts.task_cols)
        threads = max(min(cuts.threads, tasks), 1)
        offsets, stride, self.scratch_bytes = lay_out_scratch(
            code.scratch(cuts), code.form.real, threads
        )
        self._items = np.ascontiguousarray(items, np.int64)  # the plan holds its address
        strides = (view.stored()[1] for view in views)
        plan = DensePlan(
            rows,
            cols,
            cuts.task_rows,
            cuts.task_cols,
            cuts.depth_step,
            next(strides),
            next(strides),
            next(strides),
            stride,
            self._items.ctypes.data,
        )
        self.fixed, self._run = (
            pack_call(code, machine, tasks, threads, (*plan, *offsets)),
            machine.pool.run,
        )

    def run(self, *operands: float) -> None:
        self._run(self.fixed + _pack_operands(*operands))


def dense_kernel(form: GemmSpec, cols: int, target: Target, choice: Choice = RULE) -> Gemm | Gemv:
    if cols == 1:
        return Gemv(form, tiles.gemv_tile(target, form.real, choice))
    return Gemm(form, tiles.dense_tile(target, form.real, cols, choice))


def _plan(
    x: View, w: View, result: View, epilogue: Epilogue | None, machine: Machine, choice: Choice
) -> tuple[Gemm | Gemv, tiles.DenseBlocking]:
    turns = x.stored()[0], w.stored()[0], result.stored()[0] and epilogue is None
    form = GemmSpec(
        x.dtype,
        w.dtype,
        result.dtype,
        *turns,
        epilogue is not None,
        epilogue and epilogue.activation,
    )
    *batch, rows, cols = result.shape
    code = dense_kernel(form, cols, machine.target, choice)
    problem = tiles.DenseProblem(
        math.prod(batch),
        rows,
        cols,
        x.shape[-1],
        form.real.size,
        form.x_transposed,
        machine.threads,
    )
    return code, tiles.dense_blocking(problem, code.tile, choice)


def _items(x: View, w: View, result: View) -> np.ndarray:
    offsets = [view.offsets(result.shape[:-2]) for view in (x, w, result)]
    return np.stack([*offsets, np.full_like(offsets[0], x.shape[-1])], axis=1)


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
        if math.prod(b.shape[:-2]) == 1 and (tall_a := a.stacked()) and (tall_c := c.stacked()):
            a, b, c = tall_a, View(b.dtype, b.shape[-2:], b.strides[-2:]), tall_c
        self._swapped = epilogue is None and tiles.streams_b(c.shape[-2], c.shape[-1], choice)
        x, w, result = (b.T, a.T, c.T) if self._swapped else (a, b, c)
        self.kernel, self.cuts = _plan(x, w, result, epilogue, machine, choice)
        self._total: _Stage | None = None
        if self.cuts.depth_parts == 1:
            self._product = _Stage(
                self.kernel, (x, w, result), _items(x, w, result), self.cuts, machine
            )
            self._shared_bytes = 0
        else:
            self._split_depth(x, w, result, epilogue, machine, choice)
        stages = filter(None, (self._product, self._total))
        self.scratch_bytes = self._shared_bytes + max(stage.scratch_bytes for stage in stages)

    def _split_depth(
        self,
        x: View,
        w: View,
        result: View,
        epilogue: Epilogue | None,
        machine: Machine,
        choice: Choice,
    ) -> None:
        """Each part of the depth gets sums of its own. A product with ones then adds them up."""
        parts, real = self.cuts.depth_parts, x.dtype.widened
        # In the result's order, so that each of its stored rows is one item of the second call.
        turned = self.kernel.form.result_transposed
        stored = result.T if turned else result
        size = math.prod(stored.shape)
        strides = tuple(math.prod(stored.shape[i + 1 :]) for i in range(len(stored.shape)))
        partial = View(real, stored.shape, strides)
        own = partial.T if turned else partial

        edges = np.arange(parts + 1) * x.shape[-1] // parts
        items = np.repeat(_items(x, w, own)[:, None], parts, axis=1)
        items[..., 0] += edges[:-1] * x.strides[-1]
        items[..., 1] += edges[:-1] * w.strides[-2]
        items[..., 2] += np.arange(parts) * size
        items[..., 3] = np.diff(edges)
        self.kernel, _ = _plan(x, w, own, None, machine, choice)
        self._product = _Stage(self.kernel, (x, w, own), items.reshape(-1, 4), self.cuts, machine)

        *leading, width = stored.shape
        self._ones = np.ones(parts, f"f{real.size}")
        ones = View(real, (1, parts), (parts, 1))
        sums = View(real, (*leading, parts, width), (*strides[:-1], size, 1))
        lines = View(result.dtype, (*leading, 1, width), (*stored.strides[:-1], 1, 1))
        code, cuts = _plan(ones, sums, lines, epilogue, machine._replace(threads=1), RULE)
        self._total = _Stage(code, (ones, sums, lines), _items(ones, sums, lines), cuts, machine)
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
        room = scratch.borrow(self.scratch_bytes)
        for stage, operands in self.calls(room.address, a, b, c, alpha, beta, bias, scales):
            stage.run(*operands)

    def calls(
        self, room: Any, a: Any, b: Any, c: Any, alpha: float, beta: float, bias: int, scales: int
    ) -> list[tuple[_Stage, tuple[Any, ...]]]:
        """Each call with its operands. An address is anything that bytes can be added to."""
        x, w = (b, a) if self._swapped else (a, b)
        if self._total is None:
            return [(self._product, (room, x, w, c, bias, scales, alpha, beta))]
        own = room + self._shared_bytes
        return [
            (self._product, (own, x, w, room, 0, 0, 1.0, 0.0)),
            (self._total, (own, self._ones.ctypes.data, room, c, bias, scales, alpha, beta)),
        ]
