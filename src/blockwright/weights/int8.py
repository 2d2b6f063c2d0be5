"""int8 with a float32 scale for each output, whose largest weight becomes 127 or -127."""

from typing import Any

import numpy as np

from blockwright.core.dtypes import cast_without_overflow
from blockwright.layout import Layout
from blockwright.weights.base import Array, ValuesAndScales, WeightFormat
from blockwright.weights.blocks import scale_outputs


class Int8Format(WeightFormat):
    max_level = 127

    def to_units(self, blocks: Array, strips: Array, strip_count: int) -> tuple[Array, Array]:
        """The blocks in units of their outputs' scales, and those scales."""
        blocks = cast_without_overflow(blocks, "float32", "weight")
        if not np.isfinite(blocks).all():
            raise ValueError(f"the weight holds NaN or infinity, which {self.name} cannot store")
        scales = np.zeros((strip_count, blocks.shape[2]), np.float32)
        np.maximum.at(scales, strips, np.abs(blocks).max(axis=1) / self.max_level)
        return blocks / np.where(scales > 0, scales, 1)[strips][:, None], scales

    def quantize(self, blocks: Array, strips: Array, strip_count: int) -> ValuesAndScales:
        units, scales = self.to_units(blocks, strips, strip_count)
        return np.rint(units).clip(-self.max_level, self.max_level), scales

    def unpack(self, values: Array, scales: Any, layout: Layout | None, dtype: type) -> Array:
        return scale_outputs(values.astype(dtype), scales, layout)

    def scales_shape(self, matrix_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return matrix_shape[:1]
