"""Layer norm with what follows it in a recurrent cell, and its gradient, on contiguous operands.

y = relu(norm(x) * weight + bias, times `other` or plus it). A row of `x` has `segments` runs of
`width`, which are normalised apart. The kernels keep each run's mean and inverse deviation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.cpu.common import panels
from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.common.functions import sqrt
from blockwright.cpu.common.launch import Machine
from blockwright.jit.builder import Builder
from blockwright.jit.call import (
    Double,
    Field,
    Ptr,
    add_task_parameters,
    decode_double,
    make_call_packer,
    read_record,
    runtime_arguments,
)
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32
from blockwright.jit.values import Index, Value

_WORK_PER_VALUE = 24  # multiplications that take as long
_VECTORS = 4


class NormCall(NamedTuple, Generic[Field]):
    tasks: Field
    rows: Field
    segments: Field
    width: Field
    eps: Double[Field]
    x: Ptr[Field]
    weight: Ptr[Field]
    bias: Ptr[Field]
    other: Ptr[Field]
    y: Ptr[Field]
    statistics: Ptr[Field]
    dy: Ptr[Field]
    dx: Ptr[Field]
    d_other: Ptr[Field]
    d_affine: Ptr[Field]
    """[task, 2, segments x width]: each task's part of the weight's gradient, and of the bias's."""


_pack = make_call_packer(*runtime_arguments(NormCall))
_BY_ROW = "x", "other", "y", "dy", "dx", "d_other"


@dataclass(frozen=True)
class _Piece:
    """A few vectors of one run. Those past its end read as zeros."""

    places: dict[str, Pointer]
    col: Value
    count: Index
    lanes: int

    def __getitem__(self, name: str) -> Value:
        return (self.places[name] + self.col).load_first(self.count, self.lanes)

    def store(self, name: str, value: Value) -> None:
        (self.places[name] + self.col).store_first(self.count, value)

    def only_inside(self, value: Value) -> Value:
        is_whole = isinstance(self.count, int)
        return (
            value
            if is_whole
            else value.where(value.k.first_lanes(value.k.index(self.count), self.lanes), 0)
        )


class _Run:
    def __init__(self, call: NormCall[Value], number: Value, sums: Pointer) -> None:
        self.k, self._width = number.k, call.width
        self.lanes, first = _VECTORS * self.k.target.lanes(f32), number % call.segments * call.width
        self._places = {
            name: Pointer(getattr(call, name), f32) + number * call.width for name in _BY_ROW
        }
        self._places |= {
            name: Pointer(getattr(call, name), f32) + first for name in ("weight", "bias")
        }
        self._places |= {
            "d_weight": sums + first,
            "d_bias": sums + (call.segments * call.width + first),
        }
        self.statistics = Pointer(call.statistics, f32) + 2 * number

    def visit(self, emit: Callable[[_Piece], None]) -> None:
        whole = self._width // self.lanes * self.lanes
        with self.k.loop(whole, step=self.lanes, name="inner") as col:
            emit(_Piece(self._places, col, self.lanes, self.lanes))
        with self.k.when(whole < self._width):
            emit(_Piece(self._places, whole, self._width - whole, self.lanes))

    def means(self, terms: Callable[[_Piece], Sequence[Value]], count: int = 1) -> list[Value]:
        totals = [self.k.accumulator(f32, self.lanes) for _ in range(count)]

        def add(piece: _Piece) -> None:
            for total, term in zip(totals, terms(piece), strict=True):
                total += piece.only_inside(term)

        self.visit(add)
        return [total.fold(1) / self._width.cast("sitofp", f32) for total in totals]


@dataclass(frozen=True)
class FusedNorm:
    join: str | None
    """How `other` comes in: "mul", "add" or not at all."""
    relu: bool
    is_gradient: bool = False

    @property
    def name(self) -> str:
        return "_".join(
            ["norm", *filter(None, [self.join, "relu" * self.relu, "grad" * self.is_gradient])]
        )

    def emit(self, k: Builder) -> None:
        arguments, task, _ = add_task_parameters(k)
        call = read_record(NormCall[Value], arguments)
        size, runs = 2 * call.segments * call.width, call.rows * call.segments
        sums = Pointer(call.d_affine, f32) + task * size
        if self.is_gradient:
            panels.clear(k, sums, size)
        with k.loop(runs * (task + 1) // call.tasks, start=runs * task // call.tasks) as number:
            if self.is_gradient:
                self._differentiate(_Run(call, number, sums))
            else:
                self._normalise(_Run(call, number, sums), decode_double(call.eps, f32))

    def _normalise(self, run: _Run, eps: Value) -> None:
        (mean,) = run.means(lambda piece: [piece["x"]])
        (variance,) = run.means(lambda piece: [(centred := piece["x"] - mean) * centred])
        run.statistics[0], run.statistics[1] = mean, (scale := 1 / sqrt(variance + eps))

        def write(piece: _Piece) -> None:
            y = (piece["x"] - mean) * scale * piece["weight"] + piece["bias"]
            if self.join:
                y = y * piece["other"] if self.join == "mul" else y + piece["other"]
            piece.store("y", y.at_least(0) if self.relu else y)

        run.visit(write)

    def _differentiate(self, run: _Run) -> None:
        mean, scale = run.statistics[0], run.statistics[1]

        def start(piece: _Piece) -> list[Value]:
            """The normalised inputs' gradient waits in `dx`."""
            normal, grad = (piece["x"] - mean) * scale, piece["dy"]
            grad = grad.where(~(piece["y"] <= 0), 0) if self.relu else grad
            if self.join == "mul":
                piece.store("d_other", grad * (normal * piece["weight"] + piece["bias"]))
                grad = grad * piece["other"]
            elif self.join:
                piece.store("d_other", grad)
            piece.store("d_weight", piece["d_weight"] + grad * normal)
            piece.store("d_bias", piece["d_bias"] + grad)
            piece.store("dx", d_normal := grad * piece["weight"])
            return [d_normal, d_normal * normal]

        shift, slope = run.means(start, 2)
        run.visit(
            lambda piece: piece.store(
                "dx", (piece["dx"] - shift - (piece["x"] - mean) * (scale * slope)) * scale
            )
        )


def count_tasks(values: int, machine: Machine) -> int:
    return threads_for(values * _WORK_PER_VALUE, machine.threads)


def run(kernel: FusedNorm, machine: Machine, call: NormCall[float]) -> None:
    """The caller vouches for the addresses."""
    tasks = int(call.tasks)
    machine.pool.run(_pack(*machine.load_kernel(kernel, tasks, tasks), *call))
