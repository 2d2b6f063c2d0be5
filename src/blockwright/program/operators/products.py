"""Products with a stored weight: activation(product + bias + residual)."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu import tuned
from blockwright.cpu.common.blocking import threads_for, work_of
from blockwright.cpu.common.checks import check_activation
from blockwright.cpu.common.dtypes import narrow_scalar_of, scalar_of
from blockwright.cpu.conv.dense import ConvCall, Convolve
from blockwright.cpu.conv.tiles import conv_tile
from blockwright.cpu.conv.windows import describe_windows
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit.call import Argument, Call
from blockwright.jit.scalars import f32
from blockwright.layout import Layout
from blockwright.program.graph import Type, Value, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.operators.elementwise import FUNCTIONS
from blockwright.program.operators.weights import WeightOperands, WeightOperator
from blockwright.program.operators.windows import Unfold
from blockwright.program.sizes import may_equal, may_match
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
        rows = self._as_rows(lowering, x)
        call = self._describe_call(lowering, rows.shape, rows.strides[0], values, others[2])
        unbound = tuned.forward(call, self.activation, lowering.machine).call
        return self._add_step(lowering, unbound, result, rows, values, *others)

    @staticmethod
    def _as_rows(lowering: Lowering, x: Region) -> Region:
        ins = x.shape[-1]
        return lowering.with_contiguous_rows(lowering.reshape(x, (x.size // ins, ins)))

    def _describe_call(
        self,
        lowering: Lowering,
        shape: tuple[int, ...],
        stride: int,
        values: Region,
        residual: Region | None,
    ) -> SparseCall:
        layout = self.layout or strip_layout(self.outs, shape[-1])
        return SparseCall(layout, f32, math.prod(shape[:-1]), stride, self.outs)._replace(
            storage=narrow_scalar_of(self.weight_format(values.dtype)),
            residual=residual is not None,
            batch_invariant=lowering.batch_invariant,
        )

    def _add_step(
        self, lowering: Lowering, call: Call, result: Type, x: Region, *others: Region | None
    ) -> Region:
        """Bind the call's `SparseOperands`."""
        values, scales, bias, residual = (part and lowering.contiguous(part) for part in others)
        assert values is not None
        out, epilogue = (
            lowering.empty(result),
            {"bias": bias, "scales": scales, "residual": residual},
        )
        bound = call.bind(inputs=x, values=values, outputs=out, gate=None, **epilogue)
        cost = work_of(values.size, out.size // self.outs, x.size + out.size)
        lowering.add_step(bound, [out], cost)
        return out


@dataclass(frozen=True)
class BFloat16Linear(Linear):
    """`x` is rounded to bfloat16 where the CPU gains by that. The reference does not round."""

    name = "bfloat16_linear"
    activations = "bfloat16"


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
    def unfold(self) -> Unfold:
        return Unfold(self.window, self.stride, self.dilation)

    def infer(
        self, x: Type, values: Type, scales: Type | None, bias: Type | None, residual: Type | None
    ) -> Type:
        ins, (*pixels, size) = self._verify_weight(values, scales), self.unfold.infer(x).shape
        require(may_equal(size, ins), "the weight does not fit the channels")
        return self._check_epilogue(x.with_shape([*pixels, self.outs]), bias, residual)

    def reference(self, x: np.ndarray, values: np.ndarray, *others: OptionalArray) -> np.ndarray:
        product = Linear(self.outs, None, self.activation)
        return product.reference(self.unfold.reference(x), values, *others)

    def lower(
        self, lowering: Lowering, result: Type, x: Region, values: Region, *others: Region | None
    ) -> Region:
        unfolded = self.unfold.lower(lowering, result, x)
        windows = unfolded.region
        if self.window == (1, 1):  # the linear kernels gain from packing each pixel once
            rows, product = (
                lowering.reshape(windows, unfolded.shape),
                Linear(self.outs, None, self.activation),
            )
            return product.lower(lowering, result, rows, values, *others)
        out, pixels = lowering.empty(result), math.prod(result.dims[:3])
        tile = conv_tile(lowering.machine.target, f32, pixels)
        cost = work_of(values.size, pixels, x.size + out.size)
        threads, strips = threads_for(cost, lowering.machine.threads), ceil_div(self.outs, STRIP)
        parts = ceil_div(_CONV_TASKS_PER_THREAD * threads, strips) if threads > 1 else 1
        task_pixels = round_up(ceil_div(pixels, parts), tile.height)
        operands = (region and lowering.contiguous(region) for region in (values, *others))
        call = ConvCall[Argument]._make((pixels, task_pixels, self.outs, windows, *operands, out))
        arguments = *call, *describe_windows(windows.view)
        kernel = Convolve(scalar_of(self.weight_format(values.dtype)), self.activation, tile)
        tasks = strips * ceil_div(pixels, task_pixels)
        header = lowering.machine.load_kernel(kernel, tasks, threads)
        lowering.add_step(Call(header, arguments), [out], cost)
        return out
