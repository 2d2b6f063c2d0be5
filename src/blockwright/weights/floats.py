"""float32, float16 and bfloat16: each weight is rounded to the nearest, and there are no scales."""

from typing import Any

from blockwright.core.dtypes import cast_without_overflow
from blockwright.layout import Layout
from blockwright.weights.base import Array, ValuesAndScales, WeightFormat


class FloatFormat(WeightFormat):
    def quantize(self, blocks: Array, strips: Array, strip_count: int) -> ValuesAndScales:
        return cast_without_overflow(blocks, self.dtype, "weight"), None

    def unpack(self, values: Array, scales: Any, layout: Layout | None, dtype: type) -> Array:
        return values.astype(dtype)
