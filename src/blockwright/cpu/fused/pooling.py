"""result[sequence] = a reduction of that sequence's real tokens, in order. A task is a sequence.

The pixels of an image, with their channels last, are pooled as such tokens too.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.common.sequences import SequenceRecord
from blockwright.cpu.fused.rows import Reduction
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, Ptr, add_task_parameters, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32, i64
from blockwright.jit.values import Value


class PoolingCall(NamedTuple, Generic[Field]):
    width: Field
    sequences: Ptr[Field]
    tokens: Ptr[Field]
    result: Ptr[Field]


@dataclass(frozen=True)
class PoolTokens:
    reduction: Reduction

    @property
    def name(self) -> str:
        return f"pool_{self.reduction.name}"

    def emit(self, k: Builder) -> None:
        arguments, task, _ = add_task_parameters(k)
        call: PoolingCall[Value] = read_record(PoolingCall, arguments)
        sequence = read_record(SequenceRecord[Value], Pointer(call.sequences, i64), task)
        tokens = Matrix(Pointer(call.tokens, f32), call.width).from_(sequence.first)
        lanes, result = 4 * k.target.lanes(f32), Pointer(call.result, f32) + task * call.width
        with k.loop(call.width, step=lanes, name="columns") as col:
            total = k.variable(k.constant(self.reduction.start(f32), f32, lanes))
            with k.loop(sequence.real, name="inner") as token:
                piece = tokens.at(token, col).load_first(call.width - col, lanes)
                total.set(self.reduction.combine(total.get(), piece))
            if self.reduction.averages:
                total.set(total.get() / sequence.real.cast("sitofp", f32))
            (result + col).store_first(call.width - col, total.get())
