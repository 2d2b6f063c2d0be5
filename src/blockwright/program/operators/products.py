"""Products with a stored weight: activation(product + bias + residual)."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu import tuned
from blockwright.cpu.common.blocking import threads_for, work_of
from blockwright.cpu.common.checks import check_activation
from blockwright.cpu.conv.dense import STRIP, ConvCall, Convolve
from blockwright.cpu.dense.tiles import conv_tile
from blockwright.cpu.sparse.arguments import SparseOperands
from blockwright.cpu.sparse.launch import SparseCall, SparseLaunch
from blockwright.jit.scalars import Scalar, f32, q8
from blockwright.layout import Layout
from blockwright.layout.geometry import MAX_SIDE
from blockwright.program.graph import Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import SCALARS, Region
from blockwright.program.lower.steps import Own, Word
from blockwright.program.operators import weights
from blockwright.program.operators.elementwise import FUNCTIONS
from blockwright.program.sizes import may_equal, may_match, may_rise

_CONV_TASKS_PER_THREAD = 8

Optional = np.ndarray | None


def _checked(
    result: Type, activation: str | None, bias: Type | None, residual: Type | None
) -> Type:
    check_activation(activation)
    require(result.dtype == "float32", "it takes float32")
    require(bias in (None, Type("float32", result.shape[-1:])), "each output needs one bias")
    if residual is not None:
        fits = residual.dtype == "float32" and may_match(residual.shape, result.shape)
        require(fits, f"the residual must be {result}")
    return result


def _finished(total: np.ndarray, activation: str | None, *terms: Optional) -> np.ndarray:
    total = sum((term for term in terms if term is not None), total)
    return (FUNCTIONS[activation].reference(total) if activation else total).astype(np.float32)


def _stored(values: Region) -> Scalar:
    return q8 if values.dtype == "int8" else SCALARS[values.dtype]


@dataclass(frozen=True)
class Linear(Operator):
    """Along the last axis. Without a layout, the weight is dense."""

    name = "linear"
    outs: int
    layout: Layout | None = None
    activation: str | None = None

    def infer(
        self, x: Type, values: Type, scales: Type | None, bias: Type | None, residual: Type | None
    ) -> Type:
        if self.layout is None:
            weights.check_dense(values, self.outs, scales)
        else:
            weights.check_storage(values, self.outs, scales)
            wanted = self.layout.nnz, *self.layout.block[::-1]
            require(values.shape == wanted, f"the layout needs values of {list(wanted)}")
            require(self.layout.shape[0] == self.outs, "the layout has other outputs")
        ins = values.shape[1] if self.layout is None else self.layout.shape[1]
        require(x.rank and ins and may_equal(x.shape[-1], ins), f"the weight takes {ins} inputs")
        return _checked(x.with_shape([*x.shape[:-1], self.outs]), self.activation, bias, residual)

    def reference(
        self,
        x: np.ndarray,
        values: np.ndarray,
        scales: Optional,
        bias: Optional,
        residual: Optional,
    ) -> np.ndarray:
        weight, wide = (
            weights.unpack_matrix(values, self.outs, self.layout, scales),
            x.astype(float),
        )
        with np.errstate(all="ignore"):
            total = wide @ weight.T
            if self.layout is not None and not np.isfinite(wide).all():
                # An absent block adds nothing, not even 0 x NaN.
                present = self.layout.unpack(np.ones(values.mT.shape, bool))
                columns = [
                    wide[..., own] @ row[own] for row, own in zip(weight, present, strict=True)
                ]
                total = np.stack(columns, -1)
            return _finished(total, self.activation, bias, residual)

    def lower(
        self, plan: Lowering, result: Type, x: Region, values: Region, *rest: Region | None
    ) -> Region:
        scales, bias, residual = (own and plan.contiguous(own) for own in rest)
        ins, to = x.shape[-1], plan.empty(result)
        rows = plan.with_contiguous_rows(plan.reshaped(x, (x.size // ins, ins)))
        layout = self.layout or weights.full_layout(self.outs, ins)
        storage = None if values.dtype == "float32" else _stored(values)
        call = SparseCall(layout, f32, rows.shape[0], rows.strides[0], self.outs)
        call = call._replace(storage=storage, residual=residual is not None)
        launch, further = self._launch(plan, call, values)
        plan.kept.append(launch)
        words = SparseOperands[Word | None](
            Own.SCRATCH, rows, plan.contiguous(values), to, bias, None, scales, residual
        )
        cost = work_of(values.size, call.rows, x.size + to.size)
        plan.call(launch.fixed, [*words, *further], [to], cost, scratch_bytes=launch.scratch_bytes)
        return to

    def _launch(
        self, plan: Lowering, call: SparseCall, values: Region
    ) -> tuple[SparseLaunch, list[Word]]:
        """With any arguments that follow the usual ones."""
        return tuned.forward(call, self.activation, plan.machine), []


@dataclass(frozen=True)
class Conv(Operator):
    """On [image, row, column, channel], with no padding. The weight's inputs are in that order."""

    name = "conv"
    outs: int
    window: tuple[int, ...]
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    activation: str | None = None

    @property
    def _reach(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.window, self.dilation, strict=True)]

    def infer(
        self, x: Type, values: Type, scales: Type | None, bias: Type | None, residual: Type | None
    ) -> Type:
        weights.check_dense(values, self.outs, scales)
        for pair in (self.window, self.stride, self.dilation):
            require(len(pair) == 2 and 0 < min(pair) <= max(pair) <= MAX_SIDE, f"{pair} is no step")
        fits = x.rank == 4 and may_equal(x.shape[3] * math.prod(self.window), values.shape[1])
        require(fits, "the weight does not fit the channels")
        require(
            all(map(may_rise, self._reach, x.shape[1:3])), "the image is smaller than the window"
        )
        axes = zip(x.shape[1:3], self._reach, self.stride, strict=True)
        sizes = [(size - reach) // stride + 1 for size, reach, stride in axes]
        return _checked(
            x.with_shape([x.shape[0], *sizes, self.outs]), self.activation, bias, residual
        )

    def reference(
        self,
        x: np.ndarray,
        values: np.ndarray,
        scales: Optional,
        bias: Optional,
        residual: Optional,
    ) -> np.ndarray:
        (down, across), (gap_down, gap_across) = self.stride, self.dilation
        windows = sliding_window_view(x.astype(float), self._reach, (1, 2))
        windows = windows[:, ::down, ::across, :, ::gap_down, ::gap_across]
        weight = weights.unpack_matrix(values, self.outs, None, scales).reshape(
            self.outs, *self.window, -1
        )
        with np.errstate(all="ignore"):
            total = np.tensordot(windows, weight, ((4, 5, 3), (1, 2, 3)))
            return _finished(total, self.activation, bias, residual)

    def lower(
        self, plan: Lowering, result: Type, x: Region, values: Region, *rest: Region | None
    ) -> Region:
        x, to, pixels = plan.contiguous(x), plan.empty(result), math.prod(result.dims[:3])
        _, height, width, channels = x.shape
        together = self.window[1] if self.dilation[1] == 1 else 1
        tile = conv_tile(plan.machine.target, f32, pixels)
        cost = work_of(values.size, pixels, x.size + to.size)
        threads, strips = threads_for(cost, plan.machine.threads), ceil_div(self.outs, STRIP)
        parts = ceil_div(_CONV_TASKS_PER_THREAD * threads, strips) if threads > 1 else 1
        share = round_up(ceil_div(pixels, parts), tile.height)
        call = ConvCall[Word | None](
            pixels,
            share,
            *result.dims[1:],
            height * width * channels,
            min(self.stride[0], height) * width * channels,
            min(self.stride[1], width) * channels,
            self.window[0],
            min(self.dilation[0], height) * width * channels,
            self.window[1] // together,
            min(self.dilation[1], width) * channels,
            together * channels,
            x,
            *(own and plan.contiguous(own) for own in (values, *rest)),
            to,
        )  # type: ignore[call-arg]
        code = Convolve(_stored(values), self.activation, tile)
        plan.call(plan.header(code, strips * ceil_div(pixels, share), threads), call, [to], cost)
        return to
