"""Reductions and running sums, along the last axis. A transposed view gives any other."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from blockwright.cpu.common import functions
from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.common.sequences import SequenceRecord
from blockwright.cpu.fused.cumsum import CumSumCall, RunningSums
from blockwright.cpu.fused.pooling import PoolingCall, PoolTokens
from blockwright.cpu.fused.rows import Instruction, Reduction
from blockwright.jit.call import Argument, Call
from blockwright.jit.scalars import Scalar
from blockwright.program.graph import NUMBERS, Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import SCALARS, Region
from blockwright.program.operators.elementwise import widen_floats

_MOST_POOLED_TOKENS = 1024  # they are summed in order, so more would lose digits
_LEAST_CHANNELS = 16


def _lowest_value(scalar: Scalar) -> float:
    return -math.inf if scalar.is_float else -(1 << 8 * scalar.size - 1)


def _mean(x: np.ndarray, **options: Any) -> Any:
    return np.sum(x, **options) / x.shape[-1]


REDUCTIONS: dict[str, tuple[Callable[..., Any], Reduction]] = {
    "sum": (np.sum, Reduction("sum", operator.add, lambda _: 0)),
    "mean": (_mean, Reduction("mean", operator.add, lambda _: 0, averages=True)),
    "product": (np.prod, Reduction("product", operator.mul, lambda _: 1)),
    "max": (np.max, Reduction("max", functions.maximum, _lowest_value)),
    "min": (np.min, Reduction("min", functions.minimum, lambda scalar: -1 - _lowest_value(scalar))),
}


@dataclass(frozen=True)
class Reduce(Operator):
    """The last axis stays, with one element."""

    function: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.function

    @classmethod
    def names(cls) -> list[str]:
        return list(REDUCTIONS)

    def infer(self, x: Type) -> Type:
        require(x.rank and x.dtype in NUMBERS, "it takes a row of numbers")
        require(self.function != "mean" or x.dtype == "float32", "it takes float32")
        require(self.function not in ("max", "min") or x.shape[-1] != 0, "the rows are empty")
        return x.with_shape([*x.shape[:-1], 1])

    def reference(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            total = REDUCTIONS[self.function][0](widen_floats(x), axis=-1, keepdims=True)
            return np.asarray(total).astype(x.dtype)

    def instruction(self, result: Type, operands: tuple[int, ...]) -> Instruction:
        return Instruction(REDUCTIONS[self.function][1], SCALARS[result.dtype], operands)

    def lower(self, lowering: Lowering, result: Type, x: Region) -> Region:
        if (axis := _find_channels(x)) is None:
            return lowering.fuse((self.instruction(result, (0,)),), [x], lowering.empty(result))
        axes = *(other for other in range(result.rank) if other != axis), axis
        *items, length, width = (tokens := x.transpose(axes)).shape
        firsts = np.arange(math.prod(items), dtype=np.int64) * length
        records = np.stack(np.broadcast_arrays(*SequenceRecord[Any](firsts, length, length)), 1)
        rows, table = lowering.reshape(tokens, (x.size // width, width)), lowering.constant(records)
        pooled = self.pool(lowering, result.with_shape([*items, 1, width]), rows, table)
        return pooled.transpose(tuple(map(axes.index, range(result.rank))))

    def pool(self, lowering: Lowering, result: Type, tokens: Region, table: Region) -> Region:
        """Reduce the first axis of float32 `tokens`, for each `SequenceRecord` of the table."""
        out, kernel = lowering.empty(result), PoolTokens(REDUCTIONS[self.function][1])
        threads = threads_for(4 * tokens.size, lowering.machine.threads)
        header = lowering.machine.load_kernel(kernel, table.shape[0], threads)
        width = math.prod(tokens.shape[1:])
        arguments = PoolingCall[Argument](width, table, lowering.contiguous(tokens), out)
        lowering.add_step(Call(header, arguments), [out], 4 * tokens.size)
        return out


def _find_channels(x: Region) -> int | None:
    """An axis for vectors to run along, where the last axis would have to be gathered."""
    *others, length = x.shape
    if x.dtype != "float32" or x.has_contiguous_rows or not 0 < length <= _MOST_POOLED_TOKENS:
        return None
    axes = enumerate(zip(others, x.strides, strict=False))
    return next((i for i, (size, step) in axes if step == 1 and size >= _LEAST_CHANNELS), None)


@dataclass(frozen=True)
class CumSum(Operator):
    name = "cumsum"

    def infer(self, x: Type) -> Type:
        require(x.rank and x.dtype in NUMBERS, "it takes a row of numbers")
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.cumsum(widen_floats(x), -1).astype(x.dtype)

    def lower(self, lowering: Lowering, result: Type, x: Region) -> Region:
        out, cols = lowering.empty(result), x.shape[-1]
        arguments = CumSumCall[Argument](x.size // cols, cols, lowering.contiguous(x), out)
        header = lowering.machine.load_kernel(RunningSums(SCALARS[x.dtype]))
        lowering.add_step(Call(header, arguments), [out], 50 * x.size)
        return out
