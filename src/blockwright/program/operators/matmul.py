"""The product of two computed values."""

import struct
from dataclasses import dataclass

import numpy as np

from blockwright.cpu import tuned
from blockwright.cpu.common.blocking import work_of
from blockwright.program.graph import Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.lower.steps import Own
from blockwright.program.sizes import broadcast, may_equal


@dataclass(frozen=True)
class MatMul(Operator):
    """Of matrices, whose batches broadcast."""

    name = "matmul"

    def infer(self, a: Type, b: Type) -> Type:
        require(
            a.dtype == b.dtype == "float32" and min(a.rank, b.rank) > 1, "it takes real matrices"
        )
        require(may_equal(a.shape[-1], b.shape[-2]), "the inner sizes differ")
        return a.with_shape([*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]])

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(a.astype(float) @ b.astype(float), np.float32)

    def lower(self, plan: Lowering, result: Type, a: Region, b: Region) -> Region:
        to = plan.empty(result)
        if not a.shape[-1]:
            return plan.copy(plan.constant(np.float32(0)), to)
        a, b = (own if own.view.is_usable else plan.contiguous(own) for own in (a, b))
        launch = tuned.dense(a.view, b.view, to.view, plan.machine)
        plan.kept.append(launch)
        cost = work_of(to.size // to.shape[-2] * a.shape[-1], to.shape[-2], to.size)
        # Two calls hand partial sums on in their scratch, so it must outlast the first.
        rooms = [plan.empty(Type("uint8", (launch.scratch_bytes,)))] * (launch.cuts.depth_parts > 1)
        own_bytes = 0 if rooms else launch.scratch_bytes
        room = rooms[0] if rooms else Own.SCRATCH
        for stage, (*addresses, alpha, beta) in launch.calls(room, a, b, to, 1.0, 0.0, 0, 0):
            words = *addresses, *struct.unpack("2q", struct.pack("2d", alpha, beta))
            plan.call(stage.fixed, words, [to, *rooms], cost, scratch_bytes=own_bytes)
        return to
