"""An LSTM's gates, and their gradient, in one pass each. All operands are contiguous.

A row of gates is [input, forget, update, output][width], which is PyTorch's order.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from blockwright.cpu.common.activations import times_sigmoid
from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.common.exponential import tanh
from blockwright.cpu.common.launch import Machine, pack_call
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, i64
from blockwright.jit.values import Value

_WORK_PER_UNIT = 200  # multiplications that take as long as one unit's gates


def _sigmoid(x: Value) -> Value:
    return times_sigmoid(x.like(1), x)


@dataclass(frozen=True)
class _Units:
    """One vector's worth of a row's units."""

    operands: Sequence[Pointer]
    row: Value
    col: Value
    width: Value
    lanes: int

    def _at(self, operand: int, gate: int | None) -> Pointer:
        line = self.row if gate is None else self.row * 4 + gate
        return self.operands[operand] + (line * self.width + self.col)

    def load(self, operand: int, gate: int | None = None) -> Value:
        return self._at(operand, gate).load_first(self.width - self.col, self.lanes)

    def store(self, value: Value, operand: int, gate: int | None = None) -> None:
        self._at(operand, gate).store_first(self.width - self.col, value)


@contextmanager
def _each_vector(k: Builder, dtype: Scalar, operands: int) -> Iterator[_Units]:
    arguments = Pointer(k.parameter("arguments"), i64)
    task, _ = k.parameter("task"), k.parameter("member")
    tasks, rows, width, lanes = (
        arguments[0],
        arguments[1],
        arguments[2],
        k.target.lanes(dtype.widened),
    )
    pointers = [Pointer(arguments[3 + own], dtype) for own in range(operands)]
    with (
        k.loop(rows * (task + 1) // tasks, start=rows * task // tasks, name="row") as row,
        k.loop(width, step=lanes, name="inner") as col,
    ):
        yield _Units(pointers, row, col, width, lanes)


@dataclass(frozen=True)
class Gates:
    """From two terms of the gates and the cell, to the activated gates, the output and the cell."""

    dtype: Scalar

    @property
    def name(self) -> str:
        return f"lstm_gates_{self.dtype}"

    def emit(self, k: Builder) -> None:
        first, second, cell, gates, output, new_cell = range(6)
        with _each_vector(k, self.dtype, 6) as units:
            opened = []
            for gate, function in enumerate((_sigmoid, _sigmoid, tanh, _sigmoid)):
                opened.append(function(units.load(first, gate) + units.load(second, gate)))
                units.store(opened[-1], gates, gate)
            enter, keep, update, show = opened
            after = keep * units.load(cell) + enter * update
            units.store(after, new_cell)
            units.store(show * tanh(after), output)


@dataclass(frozen=True)
class GatesGrad:
    dtype: Scalar

    @property
    def name(self) -> str:
        return f"lstm_gates_grad_{self.dtype}"

    def emit(self, k: Builder) -> None:
        d_output, d_new_cell, gates, cell, new_cell, d_gates, d_cell = range(7)
        with _each_vector(k, self.dtype, 7) as units:
            enter, keep, update, show = (units.load(gates, gate) for gate in range(4))
            shown, grad = tanh(units.load(new_cell)), units.load(d_output)
            total = units.load(d_new_cell) + grad * show * (1 - shown * shown)
            units.store(total * update * enter * (1 - enter), d_gates, 0)
            units.store(total * units.load(cell) * keep * (1 - keep), d_gates, 1)
            units.store(total * enter * (1 - update * update), d_gates, 2)
            units.store(grad * shown * show * (1 - show), d_gates, 3)
            units.store(total * keep, d_cell)


def run(
    code: Gates | GatesGrad, machine: Machine, rows: int, width: int, addresses: Sequence[int]
) -> None:
    threads = max(min(threads_for(rows * width * _WORK_PER_UNIT, machine.threads), rows), 1)
    machine.pool.run(pack_call(code, machine, threads, threads, (threads, rows, width, *addresses)))
