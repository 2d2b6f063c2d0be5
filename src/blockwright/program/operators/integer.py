"""Linear layers and convolutions in integer arithmetic."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from blockwright.core.integers import round_up
from blockwright.cpu import tuned
from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.conv.windows import describe_windows
from blockwright.cpu.integer import launch, quantising
from blockwright.cpu.integer.images import ImagesCall, MeasureImages, RoundImages
from blockwright.cpu.integer.launch import IntegerInputs
from blockwright.jit.call import Argument, Call
from blockwright.layout import Layout
from blockwright.program.graph import Node, Type, require
from blockwright.program.lower.derived import derive, stored_array
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Padded, Region, Windows, row_major, without_frame
from blockwright.program.operators.handover import PlannedHandover, plan_handover
from blockwright.program.operators.products import Linear, OptionalArray
from blockwright.program.operators.weights import check_rotation
from blockwright.program.operators.windows import Unfold
from blockwright.weights.int8_dot import WORD, Int8DotFormat

_ROUNDING_COST = 8  # of one number, in multiplications


def _reads_rounded_rows(node: Node) -> bool:
    """Its last block must end within such a row."""
    if type(op := node.op) is not IntegerLinear or op.layout is None:
        return False
    ins = op.layout.shape[1]
    return round_up(ins, op.layout.block[1]) <= WORD * quantising.rounded_stride(ins)


@dataclass(frozen=True)
class IntegerLinear(Linear):
    """Each row of `x` is rounded to bytes first.

    An optional sixth operand has a factor for each input, by which `x` is multiplied before that.
    A `rotation` comes between the two, and is the length of the runs that it mixes.
    """

    name = "integer_linear"
    activations = "int8"
    reads_windows = True
    rotation: int = field(default=0, kw_only=True)

    def infer(
        self,
        x: Type,
        values: Type,
        scales: Type | None,
        bias: Type | None,
        residual: Type | None,
        factors: Type | None = None,
    ) -> Type:
        result = super().infer(x, values, scales, bias, residual)
        wanted = Type("float32", (ins := self._verify_weight(values, scales),))
        check_rotation(self.rotation, ins)
        require(factors in (None, wanted), f"the inputs' factors must be {wanted}")
        return result

    def reference(self, x: np.ndarray, values: np.ndarray, *others: OptionalArray) -> np.ndarray:
        rounded = quantising.reference(x, (*others, None)[3], self.rotation)
        return self._multiply_rounded(rounded, values, *others[:3])

    def _multiply_rounded(
        self, rounded: np.ndarray, values: np.ndarray, *others: OptionalArray
    ) -> np.ndarray:
        result = super().reference(np.nan_to_num(rounded), values, *others)
        return np.where(np.isnan(rounded[..., :1]), np.float32(np.nan), result)

    def lower(
        self,
        lowering: Lowering,
        result: Type,
        x: Region | Windows,
        values: Region,
        *others: Region | None,
    ) -> Region:
        factors = others[3] and lowering.contiguous(others[3]) if len(others) > 3 else None
        if rounded := lowering.handed_over.pop(lowering.node, None):
            rows, inputs = rounded, IntegerInputs(rounded=True)
        elif isinstance(x, Windows) and not self.rotation:
            rows, inputs = x.region, IntegerInputs(describe_windows(x.region.view), factors=factors)
        else:
            x = lowering.reshape(x.region, x.shape) if isinstance(x, Windows) else x
            rows = self._as_rows(lowering, x)
            inputs = IntegerInputs(factors=factors, rotation=self.rotation)
        return self._multiply(lowering, result, inputs, rows, values, *others[:3])

    def _multiply(
        self,
        lowering: Lowering,
        result: Type,
        inputs: IntegerInputs,
        rows: Region,
        values: Region,
        *others: Region | None,
    ) -> Region:
        assert self.layout is not None
        shape = *result.dims[:-1], self.layout.shape[1]
        stride = 0 if inputs.windows else rows.strides[0]
        call = self._describe_call(lowering, shape, stride, values, others[2])
        machine = tuned.integer_machine(call, lowering.machine)
        handover, arguments, writes = (
            plan_handover(lowering, _reads_rounded_rows)
            if launch.has_whole_rows(call, machine)
            else PlannedHandover()
        )
        sums = lowering.constant(self._sum_weights(values, call.layout))
        unbound = launch.forward(call, self.activation, machine, sums, inputs, handover, arguments)
        operands = rows, values, *others
        return self._add_step(
            lowering, unbound, result, operands, writes, stores=handover.stores_results
        )

    def _sum_weights(self, values: Region, layout: Layout) -> np.ndarray:
        if (stored := stored_array(values)) is None:
            raise ValueError("its weight must be stored, and not computed")

        def verify_and_sum() -> np.ndarray:
            weight_format = self.weight_format(values.dtype)
            assert isinstance(weight_format, Int8DotFormat)
            weight_format.verify_values(stored)
            return weight_format.sum_outputs(stored, layout)

        return derive(stored, layout, verify_and_sum)


@dataclass(frozen=True)
class IntegerConv(IntegerLinear):
    """On the windows of [image, row, column, channel], with each image rounded as a whole.

    Any factors are one for each channel.
    """

    name = "integer_conv"
    reads_windows = False
    reads_padded = True
    window: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)

    @property
    def unfold(self) -> Unfold:
        return Unfold(self.window, self.stride)

    def infer(
        self,
        x: Type,
        values: Type,
        scales: Type | None,
        bias: Type | None,
        residual: Type | None,
        factors: Type | None = None,
    ) -> Type:
        result = super().infer(self.unfold.infer(x), values, scales, bias, residual)
        require(not self.rotation, "an image cannot be rotated")
        wanted = Type("float32", x.shape[3:])
        require(factors in (None, wanted), f"the channels' factors must be {wanted}")
        return result

    def reference(self, x: np.ndarray, values: np.ndarray, *others: OptionalArray) -> np.ndarray:
        with np.errstate(all="ignore"):
            smoothed = x if len(others) < 4 or others[3] is None else x * others[3]
        by_image = smoothed.reshape(len(x), math.prod(x.shape[1:]))
        rounded = quantising.reference(by_image).reshape(x.shape)
        return self._multiply_rounded(self.unfold.reference(rounded), values, *others[:3])

    def lower(
        self,
        lowering: Lowering,
        result: Type,
        x: Region | Windows | Padded,
        values: Region,
        *others: Region | None,
    ) -> Region:
        assert not isinstance(x, Windows)
        images, roundings = _round_images(lowering, x, others[3] if len(others) > 3 else None)
        windows = self.unfold.lower(lowering, result, images).region
        inputs = IntegerInputs(describe_windows(windows.view), rounded=True, roundings=roundings)
        return self._multiply(lowering, result, inputs, windows, values, *others[:3])


def _round_images(
    lowering: Lowering, images: Region | Padded, factors: Region | None
) -> tuple[Region, Region]:
    """The images in bytes, and each one's step and zero."""
    x, top, left = without_frame(images)
    x, machine, (count, lines, width, channels) = lowering.contiguous(x), lowering.machine, x.shape
    if factors is not None:
        factors = lowering.contiguous(factors.expand((width, channels)))
    threads = threads_for(x.size * _ROUNDING_COST, machine.threads)
    parts = min(threads // math.gcd(threads, count), lines)
    bounds = lowering.empty(Type("float32", (count * parts, len(quantising.Bounds._fields))))
    roundings = lowering.empty(Type("float32", (count, 2)))
    rounded = lowering.empty(Type("int8", (math.prod(images.shape) + quantising.SLACK,)))
    rounded = replace(rounded, shape=images.shape, strides=row_major(images.shape))
    padded_size, padded_length, *_ = rounded.strides
    frame = padded_length, padded_size, top * padded_length + left * channels
    call = ImagesCall[Argument](
        lines, width * channels, parts, *frame, x, factors, bounds, rounded, roundings
    )
    for kernel, writes in ((MeasureImages, [bounds]), (RoundImages, [rounded, roundings])):
        header = machine.load_kernel(kernel(factors is not None), count * parts, threads)
        lowering.add_step(Call(header, call), writes, x.size * _ROUNDING_COST)
    return rounded, roundings
