"""Laying a matrix out so that a kernel can load it 16 bytes at a time.

Otherwise each element is a load of its own, which is not pipelined. A copy costs far less.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from blockwright.core.integers import round_up
from blockwright.gpu.common.specialising import Varying
from blockwright.gpu.common.tiles import ALIGNMENT


def has_overlap(matrix: Tensor) -> bool:
    """Whether its rows or columns share elements, as a convolution's view of its pixels does."""
    (near, size), (far, count) = sorted(zip(matrix.stride(), matrix.shape, strict=True))
    return near > 0 and count > 1 and far < near * size


class AlignedMatrix(NamedTuple):
    """How a kernel will see a matrix. A copy has zeros up to this larger `shape`."""

    shape: tuple[int, int]
    strides: tuple[int, int]
    is_copy: bool

    @property
    def elements(self) -> int:
        return 1 + sum(n * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def bounds_and_strides(self) -> tuple[int, ...]:
        """For `load_tile`. Only a bound along the contiguous axis can narrow a load."""
        sides = zip(self.shape, self.strides, strict=True)
        return *(size if step == 1 else Varying(size) for size, step in sides), *self.strides

    def arrange(self, matrix: Tensor) -> Tensor:
        if not self.is_copy:
            return matrix
        copy = matrix.new_empty_strided(self.shape, self.strides)
        if matrix.shape != self.shape:
            copy.zero_()
        copy[: matrix.shape[0], : matrix.shape[1]] = matrix
        return copy


def as_it_is(matrix: Tensor) -> AlignedMatrix:
    (rows, cols), (row_step, col_step) = matrix.shape, matrix.stride()
    return AlignedMatrix((rows, cols), (row_step * (rows > 1), col_step * (cols > 1)), False)


def align(matrix: Tensor, axis: int | None = None) -> AlignedMatrix:
    """Contiguous along `axis`, which by default is the one with the shorter steps."""
    plain = as_it_is(matrix)
    if axis is None:
        axis = int(plain.strides[0] != 1)
    length, pitch = plain.shape[axis], plain.strides[1 - axis]
    is_aligned = plain.strides[axis] == 1 and not length % ALIGNMENT and not pitch % ALIGNMENT
    if is_aligned or has_overlap(matrix) or not matrix.numel():
        return plain
    length, (rows, cols) = round_up(length, ALIGNMENT), plain.shape
    if axis:
        return AlignedMatrix((rows, length), (length, 1), True)
    return AlignedMatrix((length, cols), (1, length), True)


@triton.jit
def load_tile(matrix, bounds_and_strides, rows, cols):
    """With zeros outside the bounds."""
    row_count, col_count, row_step, col_step = bounds_and_strides
    pointers = matrix + rows[:, None] * row_step + cols[None, :] * col_step
    return tl.load(pointers, (rows < row_count)[:, None] & (cols < col_count)[None, :], 0.0)
