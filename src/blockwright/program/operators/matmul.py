"""The product of two computed values."""

from dataclasses import dataclass

import numpy as np

from blockwright.cpu import tuned
from blockwright.cpu.common.blocking import work_of
from blockwright.jit.call import SCRATCH
from blockwright.program.graph import Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.sizes import broadcast, may_equal


@dataclass(frozen=True)
class MatMul(Operator):
    """Of matrices, whose batches broadcast."""

    name = "matmul"

    def infer(self, a: Type, b: Type) -> Type:
        are_matrices = a.dtype == b.dtype == "float32" and min(a.rank, b.rank) > 1
        require(are_matrices, "it takes real matrices")
        require(may_equal(a.shape[-1], b.shape[-2]), "the inner sizes differ")
        return a.with_shape([*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]])

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(a.astype(float) @ b.astype(float), np.float32)

    def lower(self, lowering: Lowering, result: Type, a: Region, b: Region) -> Region:
        out = lowering.empty(result)
        if not a.shape[-1]:
            return lowering.copy(lowering.constant(np.float32(0)), out)
        a, b = (
            matrix if matrix.view.is_usable else lowering.contiguous(matrix) for matrix in (a, b)
        )
        launch = tuned.dense(a.view, b.view, out.view, lowering.machine)
        cost = work_of(out.size // out.shape[-2] * a.shape[-1], out.shape[-2], out.size)
        # Two calls hand partial sums on in their scratch, so it must outlast the first.
        is_split = launch.blocking.depth_parts > 1
        shared = [lowering.empty(Type("uint8", (launch.scratch_bytes,)))] if is_split else []
        for call in launch.bind(shared[0] if shared else SCRATCH, a, b, out):
            lowering.add_step(call, [out, *shared], cost)
        return out
