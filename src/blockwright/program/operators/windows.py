"""A convolution's windows as rows, so that a linear layer can stand for the convolution."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from blockwright.layout.geometry import MAX_SIDE
from blockwright.program.graph import Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region, Windows
from blockwright.program.sizes import may_be_ascending


@dataclass(frozen=True)
class Unfold(Operator):
    """From [image, row, column, channel], with no padding, to [image, row, column, window].

    A window is its rows, columns and channels, flattened. It is copied out only for an operator
    whose `reads_windows` is false.
    """

    name = "unfold"
    window: tuple[int, ...]
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)

    @property
    def _extent(self) -> list[int]:
        """The size of the dilated window."""
        return [(size - 1) * gap + 1 for size, gap in zip(self.window, self.dilation, strict=True)]

    def infer(self, x: Type) -> Type:
        for pair in (self.window, self.stride, self.dilation):
            require(len(pair) == 2 and 0 < min(pair) <= max(pair) <= MAX_SIDE, f"{pair} is no step")
        require((x.dtype, x.rank) == ("float32", 4), "it takes float32 images with 4 axes")
        fits = all(map(may_be_ascending, self._extent, x.shape[1:3]))
        require(fits, "the image is smaller than the window")
        axes = zip(x.shape[1:3], self._extent, self.stride, strict=True)
        sizes = [(size - extent) // stride + 1 for size, extent, stride in axes]
        return x.with_shape([x.shape[0], *sizes, x.shape[3] * math.prod(self.window)])

    def reference(self, x: np.ndarray) -> np.ndarray:
        (down, across), (gap_down, gap_across) = self.stride, self.dilation
        windows = sliding_window_view(x, self._extent, (1, 2))
        windows = windows[:, ::down, ::across, :, ::gap_down, ::gap_across]
        size = math.prod(windows.shape[3:])
        return np.moveaxis(windows, 3, 5).reshape(*windows.shape[:3], size)

    def lower(self, lowering: Lowering, result: Type, x: Region) -> Windows:
        x = lowering.contiguous(x)
        # A step that is never taken may be any size, so each is cut to the image's.
        steps = [
            min(step, side) * stride
            for pair in (self.stride, self.dilation)
            for step, side, stride in zip(pair, x.shape[1:3], x.strides[1:3], strict=True)
        ]
        shape = *result.dims[:3], *self.window, x.shape[3]
        return Windows(replace(x, shape=shape, strides=(math.prod(x.shape[1:]), *steps, 1)))
