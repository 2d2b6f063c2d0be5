"""float32, float16 and bfloat16: each weight is rounded to the nearest, and there are no scales."""

from typing import Any

import numpy as np

from blockwright.core.dtypes import cast_without_overflow
from blockwright.layout import Layout
from blockwright.weights.base import ValuesAndScales, WeightFormat


class FloatFormat(WeightFormat):
    def quantize(self, blocks: np.ndarray, strips: np.ndarray, strip_count: int) -> ValuesAndScales:
        return cast_without_overflow(blocks, self.dtype, "weight"), None

    def unpack(
        self, values: np.ndarray, scales: Any, layout: Layout | None, dtype: type = np.float32
    ) -> np.ndarray:
        return values.astype(dtype)
