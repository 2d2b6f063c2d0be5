"""How weights are stored, which is the same for every target.

A sparse weight is [block, column, row], in BSR order. A dense one is [strip, input, STRIP], with
zeros after its last output. An int8 weight has a float32 scale for each output.
"""

import functools

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.cpu.conv.dense import STRIP
from blockwright.layout import Layout, patterns
from blockwright.layout.geometry import MAX_BLOCK, MAX_SIDE
from blockwright.program.graph import WEIGHT_TYPES, Type, require


@functools.lru_cache(maxsize=128)
def full_layout(outs: int, ins: int, strip: int = STRIP) -> Layout:
    """The layout whose blocks lie as a dense weight does."""
    width = next(n for n in range(MAX_BLOCK, 0, -1) if ins % n == 0)
    return patterns.dense((outs, ins), (strip, width))


def pack_dense(weight: np.ndarray) -> np.ndarray:
    """From [out, in]."""
    outs, ins = weight.shape
    strips = np.zeros((ceil_div(outs, STRIP), ins, STRIP), np.float32)
    for number, strip in enumerate(strips):
        rows = weight[number * STRIP : (number + 1) * STRIP]
        strip[:, : len(rows)] = rows.T
    return strips


def unpack_matrix(
    values: np.ndarray, outs: int, layout: Layout | None, scales: np.ndarray | None
) -> np.ndarray:
    """As [out, in], in float64."""
    blocks = values.astype(np.float64).mT
    matrix = blocks.reshape(-1, values.shape[1])[:outs] if layout is None else layout.unpack(blocks)
    return matrix if scales is None else matrix * scales[:, None]


def check_storage(values: Type, outs: int, scales: Type | None) -> None:
    require(values.dtype in WEIGHT_TYPES and values.rank == 3, "the weight is not stored as one")
    require(all(isinstance(size, int) for size in values.shape), "the weight's sizes must be fixed")
    require(0 < outs <= MAX_SIDE, f"it must have from 1 to {MAX_SIDE} outputs")
    wanted = Type("float32", (outs,)) if values.dtype == "int8" else None
    require(scales == wanted, "an int8 weight, and no other, has a scale for each output")


def check_dense(values: Type, outs: int, scales: Type | None) -> None:
    check_storage(values, outs, scales)
    strips, ins, width = values.dims
    fits = (strips, width) == (ceil_div(outs, STRIP), STRIP) and 0 < ins <= MAX_SIDE
    require(fits, f"the weight is not a dense one of {outs} outputs")
