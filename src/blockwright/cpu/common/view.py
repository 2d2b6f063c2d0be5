"""The type, shape and strides of an operand, from which a launcher chooses its kernel."""

import math
from typing import NamedTuple

import numpy as np

from blockwright.jit.scalars import Scalar


class View(NamedTuple):
    """An operand without its address: [..., rows, cols], with strides in elements."""

    dtype: Scalar
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def T(self) -> "View":
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in self[1:])
        return View(self.dtype, shape, strides)

    @property
    def by_rows(self) -> bool:
        return self.strides[-1] == 1 or self.shape[-1] <= 1

    @property
    def is_usable(self) -> bool:
        """Whether a kernel can read or write it where it is."""
        return self.by_rows or self.T.by_rows

    def storage_order(self) -> tuple[bool, int]:
        """Whether it is stored transposed, and the distance between its stored rows."""
        transposed = not self.by_rows or (self.shape[-1] == 1 and self.T.by_rows)
        return transposed, self.strides[-1 if transposed else -2]

    def offsets(self, batch: tuple[int, ...]) -> np.ndarray:
        """Where each matrix begins, once this operand is broadcast to `batch`."""
        offsets = np.zeros(batch, np.int64)
        for axis, (size, stride) in enumerate(
            zip(self.shape[-3::-1], self.strides[-3::-1], strict=True)
        ):
            offsets += (np.arange(size) * stride).reshape(-1, *[1] * axis)
        return offsets.ravel()

    def as_one_matrix(self) -> "View | None":
        """The batch as one tall matrix, if its rows are evenly spaced."""
        axes = [axis for axis in zip(self.shape[:-1], self.strides, strict=False) if axis[0] != 1]
        if any(axes[i][1] != size * stride for i, (size, stride) in enumerate(axes[1:])):
            return None
        shape = math.prod(self.shape[:-1]), self.shape[-1]
        view = View(self.dtype, shape, (axes[-1][1] if axes else 0, self.strides[-1]))
        return view if view.is_usable else None
