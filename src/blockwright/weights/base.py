"""What every weight format does. `blocks.py` defines the order in which it is given a weight."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from blockwright.core.dtypes import numpy_type
from blockwright.core.integers import ceil_div
from blockwright.layout import Layout
from blockwright.layout.geometry import MAX_SIDE
from blockwright.weights.blocks import STRIP, strip_layout

_CHUNK_ELEMENTS = 1 << 20  # quantised at once, which bounds the memory that packing takes

Array = np.ndarray
ValuesAndScales = tuple[Array, Array | None]


class ArrayType(Protocol):
    """What is known of an array before it is read. Its sizes may be symbolic."""

    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[Any, ...]: ...


class StoredWeight(NamedTuple):
    """A weight as a `.bwx` file holds it."""

    format: "WeightFormat"
    layout: Layout | None
    values: Array
    scales: Array | None


@dataclass(frozen=True, eq=False)
class WeightFormat:
    """A format must define `quantize` and `unpack`.

    One with scales also defines `scales_shape`. One whose values do not have the blocks' shape
    defines `packed_shape` and `unpacked_shape`.

    Attributes:
        name: What users pass as `storage`.
        dtype: The type of the stored values.
        activations: The type in which its kernels take a layer's inputs.
    """

    name: str
    dtype: str
    activations: str = "float32"

    def quantize(self, blocks: Array, strips: Array, strip_count: int) -> ValuesAndScales:
        """Round the blocks of some whole strips. `strips` has each block's strip, from 0.

        The values must cast to `dtype` exactly. Any scales are [strip, row, ...].
        """
        raise NotImplementedError

    def unpack(self, values: Array, scales: Any, layout: Layout | None, dtype: type) -> Array:
        """The blocks that the kernels multiply by, from what `pack` or `store` gave."""
        raise NotImplementedError

    def packed_shape(self, blocks_shape: tuple[int, ...]) -> tuple[int, ...]:
        return blocks_shape

    def unpacked_shape(self, values_shape: tuple[int, ...]) -> tuple[int, ...]:
        return values_shape

    def scales_shape(self, matrix_shape: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """The shape of the float32 scales in a file, or None if there are none."""
        return None

    def pack(
        self,
        layout: Layout,
        read_strips: Callable[[int, int], Array],
        allocate: Callable[[tuple[int, ...], np.dtype[Any]], Array] = np.empty,
    ) -> ValuesAndScales:
        """Quantise a weight a few strips at a time, with zeros past the edges of the matrix.

        `read_strips(first, end)` gives the blocks of those strips.
        """
        (strip_count, _), (height, width), (outs, ins) = layout.grid, layout.block, layout.shape
        values = allocate(self.packed_shape((layout.nnz, width, height)), numpy_type(self.dtype))
        scales: list[Any] = []
        step = max(_CHUNK_ELEMENTS * strip_count // max(values.size, 1), 1)
        # A weight with no outputs has one empty chunk, which gives its scales their shape.
        for first in range(0, max(strip_count, 1), step):
            end = min(first + step, strip_count)
            given, starts = read_strips(first, end), layout.row_starts[first : end + 1]
            blocks = np.array(given, np.promote_types(given.dtype, np.float32), order="C")
            chunk = slice(starts[0], starts[-1])
            strips = np.repeat(np.arange(first, end), np.diff(starts))
            blocks[layout.block_cols[chunk, None] * width + np.arange(width) >= ins] = 0
            blocks.mT[strips[:, None] * height + np.arange(height) >= outs] = 0
            values[chunk], chunk_scales = self.quantize(blocks, strips - first, end - first)
            scales.append(chunk_scales)
        return values, None if scales[0] is None else np.concatenate(scales)

    def store(
        self, blocks: Array, outs: int, layout: Layout | None, moments: Array | None = None
    ) -> StoredWeight:
        """Pack a weight for a file. A format may answer with another layout, or another format.

        It may use the second `moments` of the inputs to make the products' error smaller.
        """
        packing = layout or strip_layout(outs, *blocks.shape[1:])
        source, starts = blocks.reshape(packing.nnz, *packing.block[::-1]), packing.row_starts
        values, scales = self.pack(packing, lambda first, end: source[starts[first] : starts[end]])
        if scales is not None:  # a file has none for the outputs that only fill out the last strip
            scales = scales.reshape(-1, *scales.shape[2:])[:outs]
        return StoredWeight(self, layout, values.reshape(self.packed_shape(blocks.shape)), scales)

    def verify(
        self, values: ArrayType, scales: ArrayType | None, outs: int, layout: Layout | None
    ) -> int:
        """Raise ValueError unless kernels can safely read such a weight. Return its input count."""
        if values.dtype != self.dtype or len(values.shape) != 3:
            raise ValueError("the weight is not stored as one")
        if not all(isinstance(size, int) for size in values.shape):
            raise ValueError("the weight's sizes must be fixed")
        if not 0 < outs <= MAX_SIDE:
            raise ValueError(f"it must have from 1 to {MAX_SIDE} outputs")
        ins = layout.shape[1] if layout else self.unpacked_shape(values.shape)[1]
        wanted = self.scales_shape((outs, ins))
        if (scales and (scales.dtype, scales.shape)) != (wanted and ("float32", wanted)):
            needed = f"float32 scales of {list(wanted)}" if wanted else "no scales"
            raise ValueError(f"a weight in {self.name} takes {needed}")
        if layout is None:
            wanted = self.packed_shape((ceil_div(outs, STRIP), ins, STRIP))
            if values.shape != wanted or not 0 < ins <= MAX_SIDE:
                raise ValueError(f"the weight is not a dense one of {outs} outputs")
        elif values.shape != (wanted := self.packed_shape((layout.nnz, *layout.block[::-1]))):
            raise ValueError(f"the layout needs values of {list(wanted)}")
        elif layout.shape[0] != outs:
            raise ValueError("the layout has other outputs")
        return ins

    def verify_values(self, values: Array) -> None:
        """Raise ValueError for numbers that the integer kernels would multiply wrongly."""

    def unpack_rows(self, rows: Array, scales: Array | None) -> Array:
        """Rows of a lookup table, each with its own scales, in float32."""
        strips = rows.reshape(len(rows), math.prod(rows.shape[1:]), 1)
        return self.unpack(strips, scales, None, np.float32).reshape(rows.shape)
