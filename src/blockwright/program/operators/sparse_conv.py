"""The block-sparse convolution, on the kernel that trains it."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from blockwright.cpu.common.dtypes import narrow_scalar_of
from blockwright.cpu.common.view import View
from blockwright.cpu.conv.launch import ConvCall, ConvLaunch, pixel_step
from blockwright.layout import Layout
from blockwright.layout.window import MAX_TAPS, Window
from blockwright.program.graph import Type, Value, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.operators.products import Linear, OptionalArray, WeightProduct
from blockwright.program.operators.weights import WeightOperands
from blockwright.program.sizes import Shape, may_be_ascending, may_equal


@functools.lru_cache(256)
def _with_taps(layout: Layout, taps: int) -> Layout:
    """The layout whose inputs are [channel, tap], with the channels padded to whole blocks."""
    cols = layout.block_cols[:, None].astype(np.int64) * taps + np.arange(taps)
    shape = layout.shape[0], layout.grid[1] * layout.block[1] * taps
    starts = layout.row_starts.astype(np.int64) * taps
    return Layout.from_compressed(starts, cols.ravel(), shape, layout.block)


def _channels_second(images: Region) -> View:
    last = len(images.shape) - 1
    return images.transpose((0, last, *range(1, last))).view


@dataclass(frozen=True)
class SparseConv(WeightProduct):
    """From [image, ..., channel] to [image, *size, output], with zeros all round the images.

    `layout` connects the channels, and `window` is a `Window`'s numbers. The weight is stored as a
    matrix whose inputs are [channel, tap].
    """

    name = "sparse_conv"
    outs: int
    layout: Layout | None
    window: tuple[int, ...]
    size: Shape
    transposed: bool = False
    activation: str | None = None

    @property
    def geometry(self) -> Window:
        return Window.from_numbers(self.window)

    @property
    def channel_layout(self) -> Layout:
        require(self.layout is not None, "it needs a layout")
        assert self.layout is not None
        return self.layout

    @property
    def _matrix(self) -> Linear:
        layout = _with_taps(self.channel_layout, self.geometry.taps)
        return Linear(self.outs, layout, self.activation)

    def weight(self, x: Value, values: Value, scales: Value | None, *_: Any) -> WeightOperands:
        return self._matrix.weight(x, values, scales)

    def infer(
        self, x: Type, values: Type, scales: Type | None, bias: Type | None, residual: Type | None
    ) -> Type:
        window, layout = self.geometry, self.channel_layout
        axes, ins = len(window.kernel), layout.shape[1]
        require(window.taps <= MAX_TAPS, f"its window has over {MAX_TAPS} places")
        require(values.shape[:1] == (layout.nnz * window.taps,), "each tap needs every block")
        self._matrix._verify_weight(values, scales)
        require(x.rank == axes + 2 and len(self.size) == axes, f"its images have {axes} axes")
        require(ins and may_equal(x.shape[-1], ins), f"the weight takes {ins} channels")
        require(all(may_be_ascending(0, size) for size in self.size), "a size is negative")
        return self._check_epilogue(
            x.with_shape([x.shape[0], *self.size, self.outs]), bias, residual
        )

    def reference(self, x: np.ndarray, values: np.ndarray, *others: OptionalArray) -> np.ndarray:
        spare_channels = -x.shape[-1] % self.channel_layout.block[1]
        # One more pixel on each axis stands for all the padding.
        taps = np.pad(x, [(0, 0), *[(0, 1)] * len(self.size), (0, spare_channels)])
        axes = zip(self.size, *self.geometry, strict=True)
        for axis, (count, length, stride, gap, before) in enumerate(axes, 1):
            assert isinstance(count, int)
            places, shifts = np.arange(count)[:, None], np.arange(length) * gap - before
            if self.transposed:
                pixels = np.where((places - shifts) % stride, -1, (places - shifts) // stride)
            else:
                pixels = places * stride + shifts
            taps = np.moveaxis(taps.take(pixels.clip(-1, x.shape[axis]), axis), axis + 1, -1)
        rows = taps.reshape(*taps.shape[: x.ndim - 1], math.prod(taps.shape[x.ndim - 1 :]))
        return self._matrix.reference(rows, values, *others)

    def lower(
        self, lowering: Lowering, result: Type, x: Region, values: Region, *others: Region | None
    ) -> Region:
        window, layout, out = self.geometry, self.channel_layout, lowering.empty(result)
        if pixel_step(_channels_second(x), 1 if self.transposed else window.stride[-1]) is None:
            x = lowering.clone(x)
        stored, scales, bias, residual = (
            part and lowering.contiguous(part) for part in (values, *others)
        )
        storage = narrow_scalar_of(self.weight_format(values.dtype))
        views = _channels_second(x), _channels_second(out)
        call = ConvCall(
            layout, window, self.transposed, *views, storage, residual is not None, self.activation
        )
        launches = [ConvLaunch("forward", call, lowering.machine)]
        if not launches[0].covers:  # the pixels that no tap reaches still take the epilogue
            nothing = Layout.from_indices([], [], layout.shape, layout.block)
            pointwise = Window.pointwise(len(self.size))
            blank = call._replace(layout=nothing, window=pointwise, transposed=False)
            launches.insert(0, ConvLaunch("forward", blank, lowering.machine))
        for launch in launches:
            bound = launch.call.bind(
                shifted=x, values=stored, level=out, bias=bias, scales=scales, residual=residual
            )
            lowering.add_step(bound, [out], launch.cost)
        return out
