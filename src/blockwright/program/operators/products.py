"""Products with a stored weight: activation(product + bias + residual)."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu import tuned
from blockwright.cpu.common.blocking import threads_for, work_of
from blockwright.cpu.common.checks import check_activation
from blockwright.cpu.common.dtypes import narrow_scalar_of, scalar_of
from blockwright.cpu.conv.dense import ConvCall, Convolve
from blockwright.cpu.conv.tiles import conv_tile
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit.call import Argument, Call
from blockwright.jit.scalars import f32
from blockwright.layout import Layout
from blockwright.layout.geometry import MAX_SIDE
from blockwright.program.graph import Type, Value, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.operators.elementwise import FUNCTIONS
from blockwright.program.operators.weights import WeightOperands, WeightOperator
from blockwright.program.sizes import may_be_ascending, may_equal, may_match
from blockwright.weights.base import WeightFormat
from blockwright.weights.blocks import STRIP, join_blocks, strip_layout
from blockwright.weights.table import stored_format

_CONV_TASKS_PER_THREAD = 8

OptionalArray = np.ndarray | None


class WeightProduct(WeightOperator):
    """Its operands are x, the weight's values and scales, a bias and a residual."""

    activations: ClassVar[str] = "float32"
    """The type in which it multiplies `x`."""
    if TYPE_CHECKING:  # subclasses declare these, each in its own order
        outs: int
        layout: Layout | None
        activation: str | None

    def weight_format(self, dtype: str) -> WeightFormat:
        return stored_format(dtype, self.activations)

    def weight(self, x: Value, values: Value, scales: Value | None, *_: Any) -> WeightOperands:
        weight_format = self.weight_format(values.dtype)
        return WeightOperands(values, scales, weight_format, self.outs, self.layout)

    def _verify_weight(self, values: Type, scales: Type | None) -> int:
        return self.weight_format(values.dtype).verify(values, scales, self.outs, self.layout)

    def _unpack_matrix(self, values: np.ndarray, scales: OptionalArray) -> np.ndarray:
        blocks = self.weight_format(values.dtype.name).unpack(values, scales, self.layout, float)
        return join_blocks(blocks, self.outs, self.layout)

    def _check_epilogue(self, result: Type, bias: Type | None, residual: Type | None) -> Type:
        check_activation(self.activation)
        require(result.dtype == "float32", "it takes float32")
        require(bias in (None, Type("float32", result.shape[-1:])), "each output needs one bias")
        if residual is not None:
            fits = residual.dtype == "float32" and may_match(residual.shape, result.shape)
            require(fits, f"the residual must be {result}")
        return result

    def _apply_epilogue(self, total: np.ndarray, *addends: OptionalArray) -> np.ndarray:
        total = sum((addend for addend in addends if addend is not None), total)
        total = FUNCTIONS[self.activation].reference(total) if self.activation else total
        return total.astype(np.float32)


@dataclass(frozen=True)
class Linear(WeightProduct):
    """Along the last axis. Without a layout, the weight is dense."""

    name = "linear"
    outs: int
    layout: Layout | None = None
    activation: str | None = None

    def infer(
        self, x: Type, values: Type, scales: Type | None, bias: Type | None, residual: Type | None
    ) -> Type:
        ins = self._verify_weight(values, scales)
        require(x.rank and ins and may_equal(x.shape[-1], ins), f"the weight takes {ins} inputs")
        return self._check_epilogue(x.with_shape([*x.shape[:-1], self.outs]), bias, residual)

    def reference(self, x: np.ndarray, values: np.ndarray, *others: OptionalArray) -> np.ndarray:
        scales, bias, residual = others
        weight, x = self._unpack_matrix(values, scales), x.astype(float)
        with np.errstate(all="ignore"):
            total = x @ weight.T
            if self.layout is not None and not np.isfinite(x).all():
                # An absent block adds nothing, not even 0 x NaN.
                present = self.layout.unpack(np.ones((self.layout.nnz, *self.layout.block), bool))
                pairs = zip(weight, present, strict=True)
                total = np.stack([x[..., kept] @ row[kept] for row, kept in pairs], -1)
            return self._apply_epilogue(total, bias, residual)

    def lower(
        self, lowering: Lowering, result: Type, x: Region, values: Region, *others: Region | None
    ) -> Region:
        scales, bias, residual = (region and lowering.contiguous(region) for region in others)
        ins, out = x.shape[-1], lowering.empty(result)
        rows = lowering.with_contiguous_rows(lowering.reshape(x, (x.size // ins, ins)))
        layout = self.layout or strip_layout(self.outs, ins)
        storage = narrow_scalar_of(self.weight_format(values.dtype))
        call = SparseCall(layout, f32, rows.shape[0], rows.strides[0], self.outs)
        call = call._replace(storage=storage, residual=residual is not None)
        call = call._replace(batch_invariant=lowering.batch_invariant)
        unbound, values = self._make_call(lowering, call, values), lowering.contiguous(values)
        epilogue = {"bias": bias, "scales": scales, "residual": residual}
        bound = unbound.bind(inputs=rows, values=values, outputs=out, gate=None, **epilogue)
        lowering.add_step(bound, [out], work_of(values.size, call.rows, x.size + out.size))
        return out

    def _make_call(self, lowering: Lowering, call: SparseCall, values: Region) -> Call:
        """The kernel's call, with its `SparseOperands` still to be bound."""
        return tuned.forward(call, self.activation, lowering.machine).call


@dataclass(frozen=True)
class Conv(WeightProduct):
    """On [image, row, column, channel], with no padding. The weight's inputs are in that order."""

    name = "conv"
    layout = None
    outs: int
    window: tuple[int, ...]
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    activation: str | None = None

    @property
    def _extent(self) -> list[int]:
        """The size of the dilated window."""
        return [(size - 1) * gap + 1 for size, gap in zip(self.window, self.dilation, strict=True)]

    def infer(
        self, x: Type, values: Type, scales: Type | None, bias: Type | None, residual: Type | None
    ) -> Type:
        ins = self._verify_weight(values, scales)
        for pair in (self.window, self.stride, self.dilation):
            require(len(pair) == 2 and 0 < min(pair) <= max(pair) <= MAX_SIDE, f"{pair} is no step")
        fits = x.rank == 4 and may_equal(x.shape[3] * math.prod(self.window), ins)
        require(fits, "the weight does not fit the channels")
        fits = all(map(may_be_ascending, self._extent, x.shape[1:3]))
        require(fits, "the image is smaller than the window")
        axes = zip(x.shape[1:3], self._extent, self.stride, strict=True)
        sizes = [(size - extent) // stride + 1 for size, extent, stride in axes]
        return self._check_epilogue(x.with_shape([x.shape[0], *sizes, self.outs]), bias, residual)

    def reference(self, x: np.ndarray, values: np.ndarray, *others: OptionalArray) -> np.ndarray:
        scales, bias, residual = others
        (down, across), (gap_down, gap_across) = self.stride, self.dilation
        windows = sliding_window_view(x.astype(float), self._extent, (1, 2))
        windows = windows[:, ::down, ::across, :, ::gap_down, ::gap_across]
        weight = self._unpack_matrix(values, scales).reshape(self.outs, *self.window, -1)
        with np.errstate(all="ignore"):
            total = np.tensordot(windows, weight, ((4, 5, 3), (1, 2, 3)))
            return self._apply_epilogue(total, bias, residual)

    def lower(
        self, lowering: Lowering, result: Type, x: Region, values: Region, *others: Region | None
    ) -> Region:
        x, out, pixels = lowering.contiguous(x), lowering.empty(result), math.prod(result.dims[:3])
        _, height, width, channels = x.shape
        joined_taps = self.window[1] if self.dilation[1] == 1 else 1
        tile = conv_tile(lowering.machine.target, f32, pixels)
        cost = work_of(values.size, pixels, x.size + out.size)
        threads, strips = threads_for(cost, lowering.machine.threads), ceil_div(self.outs, STRIP)
        parts = ceil_div(_CONV_TASKS_PER_THREAD * threads, strips) if threads > 1 else 1
        task_pixels = round_up(ceil_div(pixels, parts), tile.height)
        arguments = ConvCall[Argument](
            pixels,
            task_pixels,
            *result.dims[1:],
            height * width * channels,
            min(self.stride[0], height) * width * channels,
            min(self.stride[1], width) * channels,
            self.window[0],
            min(self.dilation[0], height) * width * channels,
            self.window[1] // joined_taps,
            min(self.dilation[1], width) * channels,
            joined_taps * channels,
            x,
            *(region and lowering.contiguous(region) for region in (values, *others)),
            out,
        )  # type: ignore[call-arg]
        kernel = Convolve(scalar_of(self.weight_format(values.dtype)), self.activation, tile)
        tasks = strips * ceil_div(pixels, task_pixels)
        header = lowering.machine.load_kernel(kernel, tasks, threads)
        lowering.add_step(Call(header, arguments), [out], cost)
        return out
