"""Operators whose results depend on sizes alone, and so cost a request nothing."""

import functools
from dataclasses import dataclass

import numpy as np

from blockwright.program.graph import Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.sizes import Size, may_be_ascending

_MAX_IOTA = 1 << 26


@functools.lru_cache(maxsize=16)
def _shared_arange(bits: int) -> np.ndarray:
    return np.arange(1 << bits, dtype=np.int64)


@dataclass(frozen=True)
class Iota(Operator):
    """0, 1, 2 and so on."""

    name = "iota"
    count: Size

    def infer(self) -> Type:
        require(may_be_ascending(self.count, _MAX_IOTA), f"the limit is {_MAX_IOTA:,} numbers")
        return Type("int64", (self.count,))

    def reference(self) -> np.ndarray:
        return np.arange(self.infer().dims[0], dtype=np.int64)

    def lower(self, lowering: Lowering, result: Type) -> Region:
        return lowering.constant(_shared_arange(result.dims[0].bit_length())[: result.dims[0]])


@dataclass(frozen=True)
class SizeOf(Operator):
    """A size as a number to compute with."""

    name = "size_of"
    size: Size

    def infer(self) -> Type:
        require(may_be_ascending(-(2**63), self.size, 2**63 - 1), "it does not fit 64 bits")
        return Type("int64", ())

    def reference(self) -> np.ndarray:
        return np.array(self.size, np.int64)

    def lower(self, lowering: Lowering, result: Type) -> Region:
        return lowering.constant(self.reference())
