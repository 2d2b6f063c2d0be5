"""Products with a stored weight: activation(product + bias + residual)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from blockwright.cpu import tuned
from blockwright.cpu.common.blocking import work_of
from blockwright.cpu.common.checks import check_activation
from blockwright.cpu.common.dtypes import narrow_scalar_of, scalar_of
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.conv import dense_launch, winograd
from blockwright.cpu.conv.windows import describe_windows
from blockwright.cpu.sparse import amx_forward
from blockwright.cpu.sparse.launch import SparseCall, SparseLaunch
from blockwright.jit.call import Call
from blockwright.jit.scalars import f32
from blockwright.layout import Layout
from blockwright.program.graph import Type, Value, require
from blockwright.program.lower.derived import derive, stored_array
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Padded, Region, Windows, without_frame
from blockwright.program.lower.steps import Step
from blockwright.program.operators.elementwise import FUNCTIONS
from blockwright.program.operators.weights import WeightOperands, WeightOperator
from blockwright.program.operators.windows import Unfold
from blockwright.program.sizes import may_equal, may_match
from blockwright.weights.base import WeightFormat
from blockwright.weights.blocks import join_blocks, strip_layout
from blockwright.weights.table import stored_format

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

    @staticmethod
    def _offer_residual(step: Step, out: Region, residual: Region | None) -> None:
        """Written over the residual, a result goes to cache lines that have just been read."""
        if residual is None or residual.buffer.size != out.buffer.size or residual.offset:
            return
        regions = (used for used in step.call.arguments if isinstance(used, Region))
        if sum(region.buffer is residual.buffer for region in regions) == 1:
            step.may_overwrite[out.buffer] = residual.buffer

    def _apply_epilogue(self, total: np.ndarray, *addends: OptionalArray) -> np.ndarray:
        total = sum((addend for addend in addends if addend is not None), total)
        total = FUNCTIONS[self.activation].reference(total) if self.activation else total
        return total.astype(np.float32)


@dataclass(frozen=True)
class Linear(WeightProduct):
    """Along the last axis. Without a layout, the weight is dense."""

    name = "linear"
    reads_windows = True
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
        self,
        lowering: Lowering,
        result: Type,
        x: Region | Windows,
        values: Region,
        *others: Region | None,
    ) -> Region:
        if isinstance(x, Windows) and x.region.shape[3:5] != (1, 1) and self.layout is None:
            rows, call = x.region, self._describe_call(lowering, x.shape, 0, values, others[2])
            call = call._replace(windows=describe_windows(rows.view))
        else:
            rows = self._as_rows(lowering, lowering.as_region(x))
            call = self._describe_call(lowering, rows.shape, rows.strides[0], values, others[2])
        unbound = self._launch(call, lowering.machine).call
        return self._add_step(lowering, unbound, result, [rows, values, *others])

    def _launch(self, call: SparseCall, machine: Machine) -> SparseLaunch:
        return tuned.forward(call, self.activation, machine)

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
        self,
        lowering: Lowering,
        call: Call,
        result: Type,
        operands: Sequence[Region | None],
        also_writes: Sequence[Region] = (),
        *,
        stores: bool = True,
    ) -> Region:
        """Bind the call's `SparseOperands`. Unless it `stores`, the result is never written."""
        x, *others = operands
        values, scales, bias, residual = (part and lowering.contiguous(part) for part in others)
        assert x is not None
        assert values is not None
        out = lowering.empty(result)
        call = call.bind(inputs=x, values=values, outputs=out if stores else None, gate=None)
        call = call.bind(bias=bias, scales=scales, residual=residual)
        cost = work_of(values.size, max(out.size // self.outs, 1), x.size + out.size)
        step = lowering.add_step(call, [*[out] * stores, *also_writes], cost)
        self._offer_residual(step, out, residual)
        return out


@dataclass(frozen=True)
class BFloat16Linear(Linear):
    """`x` is rounded to bfloat16 where the CPU gains by that. The reference does not round."""

    name = "bfloat16_linear"
    activations = "bfloat16"

    def _launch(self, call: SparseCall, machine: Machine) -> SparseLaunch:
        call = call._replace(rounds_inputs=True)
        return amx_forward.forward(call, self.activation, machine) or super()._launch(call, machine)


@dataclass(frozen=True)
class Conv(WeightProduct):
    """On [image, row, column, channel], with no padding. The weight's inputs are in that order."""

    name = "conv"
    layout = None
    reads_padded = True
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

    @property
    def has_plain_3x3_window(self) -> bool:
        return (self.window, self.stride, self.dilation) == ((3, 3), (1, 1), (1, 1))

    def lower(
        self,
        lowering: Lowering,
        result: Type,
        x: Region | Padded,
        values: Region,
        *others: Region | None,
    ) -> Region:
        if self.window == (1, 1):  # the linear kernels gain from packing each pixel once
            rows = self.unfold.lower(lowering, result, lowering.as_region(x))
            product = Linear(self.outs, None, self.activation)
            return product.lower(lowering, result, rows, values, *others)
        out, machine, channels = lowering.empty(result), lowering.machine, x.shape[3]
        scales, *addends = (region and lowering.contiguous(region) for region in others)
        _, height, width, _ = result.dims
        side = dense_launch.choose_winograd_side(height, width, channels, self.outs)
        if side and (transformed := self._transform_weight(lowering, side, values, scales)):
            images, top, left = without_frame(x)
            inputs = winograd.FramedImages[int]._make((*images.shape[1:], top, left))
            operands = lowering.contiguous(images), transformed, None, *addends, out
            call = dense_launch.by_winograd(
                side, result.dims, inputs, self.activation, operands, machine
            )
        else:
            windows = self.unfold.lower(lowering, result, lowering.as_region(x)).region
            stored = scalar_of(self.weight_format(values.dtype))
            operands = windows, lowering.contiguous(values), scales, *addends, out
            call = dense_launch.direct(
                windows.view, self.outs, stored, self.activation, operands, machine
            )
        cost = work_of(values.size, out.size // self.outs, math.prod(x.shape) + out.size)
        self._offer_residual(lowering.add_step(call, [out], cost), out, addends[1])
        return out

    def _transform_weight(
        self, lowering: Lowering, side: int, values: Region, scales: Region | None
    ) -> Region | None:
        """The weight for Winograd's method, if that can be used."""
        stored, factors = stored_array(values), None if scales is None else stored_array(scales)
        if not self.has_plain_3x3_window or stored is None or (scales and factors is None):
            return None

        def transform() -> np.ndarray:
            unpack = self.weight_format(values.dtype).unpack
            return winograd.transform_weight(side, unpack(stored, factors, None, np.float32))

        purpose = winograd.__name__, side, id(factors)
        return lowering.constant(derive(stored, purpose, transform))
