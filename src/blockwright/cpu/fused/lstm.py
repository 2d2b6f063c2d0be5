"""An LSTM's gates, and their gradient, in one pass each. All operands are contiguous.

A row of gates is [input, forget, update, output][width], which is PyTorch's order.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from blockwright.cpu.common.activations import times_sigmoid
from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.common.exponential import tanh
from blockwright.cpu.common.launch import Machine
from blockwright.jit.builder import Builder
from blockwright.jit.call import NamedAddress, RuntimeScalar, add_task_parameters, make_call_packer
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar
from blockwright.jit.values import Value

_WORK_PER_UNIT = 200  # multiplications that take as long as one unit's gates
_SIZES = tuple(map(RuntimeScalar, ("tasks", "rows", "width")))


def _sigmoid(x: Value) -> Value:
    return times_sigmoid(x.like(1), x)


@dataclass(frozen=True)
class _Units:
    """One vector's worth of a row's units."""

    operands: Mapping[str, Pointer]
    row: Value
    col: Value
    width: Value
    lanes: int

    def _at(self, operand: str, gate: int | None) -> Pointer:
        line = self.row if gate is None else self.row * 4 + gate
        return self.operands[operand] + (line * self.width + self.col)

    def load(self, operand: str, gate: int | None = None) -> Value:
        return self._at(operand, gate).load_first(self.width - self.col, self.lanes)

    def store(self, value: Value, operand: str, gate: int | None = None) -> None:
        self._at(operand, gate).store_first(self.width - self.col, value)


@contextmanager
def _for_each_vector(k: Builder, dtype: Scalar, operands: Sequence[str]) -> Iterator[_Units]:
    arguments, task, _ = add_task_parameters(k)
    tasks, rows, width = (arguments[i] for i in range(len(_SIZES)))
    pointers = {name: Pointer(arguments[i], dtype) for i, name in enumerate(operands, len(_SIZES))}
    lanes = k.target.lanes(dtype.widened)
    with (
        k.loop(rows * (task + 1) // tasks, start=rows * task // tasks, name="row") as row,
        k.loop(width, step=lanes, name="inner") as col,
    ):
        yield _Units(pointers, row, col, width, lanes)


@dataclass(frozen=True)
class Gates:
    """From two terms of the gates and the cell, to the activated gates, the output and the cell."""

    dtype: Scalar
    reads_second: bool = True
    operands = "first", "second", "cell", "gates", "output", "new_cell"
    pack = staticmethod(make_call_packer(*_SIZES, *map(NamedAddress, operands)))

    @property
    def name(self) -> str:
        return f"lstm_gates_{self.dtype}"

    def emit(self, k: Builder) -> None:
        with _for_each_vector(k, self.dtype, self.operands) as units:
            activated = []
            for gate, function in enumerate((_sigmoid, _sigmoid, tanh, _sigmoid)):
                total = units.load("first", gate)
                activated.append(
                    function(total + units.load("second", gate) if self.reads_second else total)
                )
                units.store(activated[-1], "gates", gate)
            input_gate, forget, update, output_gate = activated
            new_cell = forget * units.load("cell") + input_gate * update
            units.store(new_cell, "new_cell")
            units.store(output_gate * tanh(new_cell), "output")


@dataclass(frozen=True)
class GatesGrad:
    dtype: Scalar
    operands = "d_output", "d_new_cell", "gates", "cell", "new_cell", "d_gates", "d_cell"
    pack = staticmethod(make_call_packer(*_SIZES, *map(NamedAddress, operands)))

    @property
    def name(self) -> str:
        return f"lstm_gates_grad_{self.dtype}"

    def emit(self, k: Builder) -> None:
        with _for_each_vector(k, self.dtype, self.operands) as units:
            input_gate, forget, update, output_gate = (units.load("gates", i) for i in range(4))
            tanh_cell, grad = tanh(units.load("new_cell")), units.load("d_output")
            total = units.load("d_new_cell") + grad * output_gate * (1 - tanh_cell * tanh_cell)
            units.store(total * update * input_gate * (1 - input_gate), "d_gates", 0)
            units.store(total * units.load("cell") * forget * (1 - forget), "d_gates", 1)
            units.store(total * input_gate * (1 - update * update), "d_gates", 2)
            units.store(grad * tanh_cell * output_gate * (1 - output_gate), "d_gates", 3)
            units.store(total * forget, "d_cell")


def run(
    kernel: Gates | GatesGrad, machine: Machine, rows: int, width: int, addresses: Sequence[int]
) -> None:
    """`addresses` are those of the kernel's `operands`. The caller vouches for them."""
    threads = max(min(threads_for(rows * width * _WORK_PER_UNIT, machine.threads), rows), 1)
    header = machine.load_kernel(kernel, threads, threads)
    machine.pool.run(kernel.pack(*header, threads, rows, width, *addresses))
