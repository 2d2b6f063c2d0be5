"""Where a value's elements lie. Views change only this, and copy nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from blockwright.core.dtypes import numpy_type
from blockwright.cpu.common.view import View
from blockwright.jit.call import Address
from blockwright.jit.scalars import bf16, boolean, f16, f32, i8, i16, i32, i64, u8

SCALARS = {
    "bool": boolean,
    "uint8": u8,
    "int8": i8,
    "int16": i16,
    "int32": i32,
    "int64": i64,
    "float16": f16,
    "bfloat16": bf16,
    "float32": f32,
}


@dataclass(eq=False)
class Buffer:
    """A constant `array`, the request's array number `external`, or else part of the arena."""

    size: int
    array: np.ndarray | None = None
    external: int | None = None

    @property
    def is_in_arena(self) -> bool:
        return self.array is None and self.external is None


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Region(Address):
    """A strided view of a buffer. Strides count elements, and the offset counts bytes."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    buffer: Buffer
    offset: int = 0

    def __add__(self, offset: int) -> Region:
        return replace(self, offset=self.offset + offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def view(self) -> View:
        return View(SCALARS[self.dtype], self.shape, self.strides)

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return all(size == 1 or stride == needed for size, stride, needed in axes)

    @property
    def has_contiguous_rows(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == 1

    def _restride(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> Region:
        return Region(self.dtype, shape, strides, self.buffer, self.offset)

    def transpose(self, axes: tuple[int, ...]) -> Region:
        shape = tuple(self.shape[axis] for axis in axes)
        return self._restride(shape, tuple(self.strides[axis] for axis in axes))

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> Region:
        shape, strides = list(self.shape), list(self.strides)
        first = start * strides[axis] * numpy_type(self.dtype).itemsize if count else 0
        shape[axis], strides[axis] = count, strides[axis] * (step if count > 1 else 1)
        return self._restride(tuple(shape), tuple(strides)) + first

    def expand(self, shape: tuple[int, ...]) -> Region:
        kept = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self._restride(shape, (*[0] * (len(shape) - len(self.shape)), *kept))

    def unexpand(self) -> Region:
        """Undo broadcasting: each axis whose stride is zero gets a size of 1."""
        sizes = (
            n if stride else min(n, 1) for n, stride in zip(self.shape, self.strides, strict=True)
        )
        return self._restride(tuple(sizes), self.strides)

    def reshape(self, shape: tuple[int, ...]) -> Region | None:
        """None if that needs a copy."""
        if self.is_contiguous or not self.size:
            return self._restride(shape, row_major(shape))
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size > 1 and runs and runs[-1][1] == size * stride:
                runs[-1] = runs[-1][0] * size, stride
            elif size > 1:
                runs.append((size, stride))
        strides, left, stride = [], 1, 1
        for size in reversed(shape):
            if size > 1 and left == 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self._restride(shape, tuple(reversed(strides)))


@dataclass(frozen=True)
class Windows:
    """A value of [image, row, column, window] whose windows still lie in their images."""

    region: Region
    """[image, row, column, window row, window column, channel]"""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.region.shape[:3], math.prod(self.region.shape[3:])


@dataclass(frozen=True)
class Padded:
    """A value of `shape` that holds `region` from index `before` on. The rest is not written."""

    region: Region
    before: tuple[int, ...]
    shape: tuple[int, ...]
    fill: Region

    @property
    def is_framed_in_zeros(self) -> bool:
        """Whether it is [image, row, column, channel], with zeros around each image."""
        fill, inside = self.fill.buffer.array, self.region
        is_zero = fill is not None and not fill.any()
        has_images = len(self.shape) == 4 and self.shape[::3] == inside.shape[::3]
        return is_zero and has_images and inside.size > 0


def without_frame(images: Region | Padded) -> tuple[Region, int, int]:
    """The images' own pixels, and the rows of zeros above them and the columns to their left."""
    if isinstance(images, Padded):
        return images.region, images.before[1], images.before[2]
    return images, 0, 0
