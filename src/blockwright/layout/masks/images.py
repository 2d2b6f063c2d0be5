"""Masks over the pixels of an image in raster order, shaped as a convolution's windows."""

from collections.abc import Sequence

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.layout.geometry import Ints, Pair
from blockwright.layout.mask import Mask
from blockwright.layout.mask_builder import Bools, MaskBuilder
from blockwright.layout.mask_table import as_length, check_block_count


def _as_sides(value: int | Sequence[int], name: str) -> Pair:
    sides = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(sides) != 2:
        raise TypeError(f"{name} must be an int or (height, width), got {value!r}")
    return as_int(sides[0], name, 1), as_int(sides[1], name, 1)


class _ConvWindows:
    def __init__(
        self, image: int | Sequence[int], window: int | Sequence[int], stride: int, causal: bool
    ) -> None:
        self.image, self.causal = _as_sides(image, "image"), causal
        self.stride = as_int(stride, "stride", 1)
        self.inputs = as_length(self.image[0] * self.image[1], "the number of pixels")
        if any(side % self.stride for side in self.image):
            raise ValueError(f"stride is {stride}, which does not divide the image, {self.image}")
        self.outputs = self.inputs // self.stride**2
        # How far a window reaches before its output's pixel, and after it.
        sides = _as_sides(window, "window")
        before = [max(-(-(side - self.stride) // 2), 0) for side in sides]
        self.reach = [
            (min(pad, size), min(side - pad, size))
            for pad, side, size in zip(before, sides, self.image, strict=True)
        ]

    def _centres(self, outputs: Ints) -> tuple[Ints, Ints]:
        rows, cols = np.divmod(outputs, self.image[1] // self.stride)
        return rows * self.stride, cols * self.stride

    def allows(self, outputs: Ints, inputs: Ints, *, transposed: bool) -> Bools:
        centres, pixels = self._centres(outputs), np.divmod(inputs, self.image[1])
        centre_pixels = centres[0] * self.image[1] + centres[1]
        in_order = inputs >= centre_pixels if transposed else inputs <= centre_pixels
        allowed: Bools = in_order | (not self.causal)
        for centre, pixel, (before, after) in zip(centres, pixels, self.reach, strict=True):
            allowed &= (pixel >= centre - before) & (pixel < centre + after)
        return allowed

    def rectangles(self, step: int) -> tuple[tuple[Ints, Ints], tuple[Ints, Ints]]:
        """Runs of at most `step` outputs in one line, each with one line of their inputs."""
        (height, width), ((up, down), (left, right)) = self.image, self.reach
        lines = np.arange(0, self.outputs + 1, width // self.stride)
        edges = np.union1d(np.arange(0, self.outputs, step), lines)
        check_block_count(len(edges) * (up + down))
        (rows, first_cols), (_, last_cols) = self._centres(edges[:-1]), self._centres(edges[1:] - 1)
        input_rows = rows[:, None] + np.arange(-up, down)
        runs, taps = np.nonzero((input_rows >= 0) & (input_rows < height))
        starts = input_rows[runs, taps] * width
        first, end = np.maximum(first_cols - left, 0), np.minimum(last_cols + right, width)
        return (edges[runs], edges[runs + 1]), (starts + first[runs], starts + end[runs])

    def build_mask(self, block: int, *, transposed: bool) -> Mask:
        """The outputs are the queries, or if `transposed`, the keys."""
        order = -1 if transposed else 1
        builder = MaskBuilder((1, 1, *(self.outputs, self.inputs)[::order]), block)

        def allows(_: Ints, queries: Ints, keys: Ints) -> Bools:
            outputs, inputs = (queries[..., None], keys[:, None])[::order]
            return self.allows(outputs, inputs, transposed=transposed)

        rectangles = self.rectangles(builder.block[transposed])
        builder.add_where(builder.covering(0, *rectangles[::order]), allows)
        return Mask._from_builder(builder)


def conv2d(
    image: int | Sequence[int],
    window: int | Sequence[int],
    *,
    stride: int = 1,
    causal: bool = True,
    block: int = 64,
) -> Mask:
    """Each output of a convolution is a query that sees the pixels in its window.

    Outputs and pixels are in raster order. The padding is the least that gives `image / stride`
    outputs.

    Args:
        image, window: The sizes of the image and the window, each an int or `(height, width)`.
        stride: The convolution's stride, which must divide both sides of the image.
        causal: Whether the output at (p, q) sees nothing after the pixel (p x stride, q x stride).
        block: The side of a block, from 16 to 128.

    Returns:
        A `Mask` of shape `(1, 1, outputs, pixels)`.

    Raises:
        ValueError: A number is out of range, or `stride` does not divide the image.
    """
    return _ConvWindows(image, window, stride, causal).build_mask(block, transposed=False)


def deconv2d(
    image: int | Sequence[int],
    window: int | Sequence[int],
    *,
    stride: int = 1,
    causal: bool = True,
    block: int = 64,
) -> Mask:
    """`conv2d` transposed: each pixel is a query that sees the outputs whose windows cover it.

    Args:
        image, window: The sizes of the image and the window, each an int or `(height, width)`.
        stride: The convolution's stride, which must divide both sides of the image.
        causal: Whether the output at (p, q) is seen only from the pixel (p x stride, q x stride)
            on.
        block: The side of a block, from 16 to 128.

    Returns:
        A `Mask` of shape `(1, 1, pixels, outputs)`.

    Raises:
        ValueError: A number is out of range, or `stride` does not divide the image.
    """
    return _ConvWindows(image, window, stride, causal).build_mask(block, transposed=True)
