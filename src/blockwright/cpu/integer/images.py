"""Rounding each image to bytes as a whole, so that windows which overlap can share them.

An image is `lines` of `length` numbers, and a task is one of `parts` of its lines. `MeasureImages`
runs first, and `RoundImages` then takes the same arguments. It also pads the image with zeros.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.cpu.integer.quantising import Bounds, BoundsFinder, Rounding, Run, for_each_vector
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, Ptr, add_task_parameters, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import f32, i8
from blockwright.jit.values import Index, Value


class ImagesCall(NamedTuple, Generic[Field]):
    lines: Field
    length: Field
    parts: Field
    padded_length: Field
    padded_size: Field
    corner: Field
    """Where an image's first number lies in the padded one."""
    images: Ptr[Field]
    factors: Ptr[Field]
    """float32: one for each number of a line, if the kernel is `smoothed`."""
    bounds: Ptr[Field]
    """float32: the `Bounds` of each task."""
    rounded: Ptr[Field]
    roundings: Ptr[Field]
    """Each image's step, and its negated zero."""


class _ImagesTask:
    def __init__(self, k: Builder, smoothed: bool) -> None:
        arguments, self.number, _ = add_task_parameters(k)
        self.call = call = read_record(ImagesCall[Value], arguments)
        self.image, self.part = self.number // call.parts, self.number % call.parts
        self._factors = Pointer(call.factors, f32) if smoothed else None

    def first_line(self, part: Value) -> Value:
        return self.call.lines * part // self.call.parts

    def padded_place(self, line: Value) -> Value:
        return self.call.corner + line * self.call.padded_length

    def bounds_of(self, task: Value) -> Pointer:
        return Pointer(self.call.bounds, f32) + task * len(Bounds._fields)

    def for_each_vector(self, visit: Callable[[Value, Index, Value], None]) -> None:
        """As `quantising.for_each_vector`, with places in the padded image."""
        call, first, end = self.call, self.first_line(self.part), self.first_line(self.part + 1)
        with end.k.loop(end, start=first, name="line") as line:
            start = Pointer(call.images, f32) + (self.image * call.lines + line) * call.length
            run, place = Run(start, 0, call.length), self.padded_place(line)
            for_each_vector(run, self._factors, lambda col, count, x: visit(place + col, count, x))


@dataclass(frozen=True)
class MeasureImages:
    smoothed: bool

    @property
    def name(self) -> str:
        return "measure_images" + "_smoothed" * self.smoothed

    def emit(self, k: Builder) -> None:
        task, finder = _ImagesTask(k, self.smoothed), BoundsFinder(k)
        task.for_each_vector(lambda _, __, x: finder.add(x))
        for number, value in enumerate(finder.result()):
            task.bounds_of(task.number)[number] = value


@dataclass(frozen=True)
class RoundImages:
    smoothed: bool

    @property
    def name(self) -> str:
        return "round_images" + "_smoothed" * self.smoothed

    def emit(self, k: Builder) -> None:
        task = _ImagesTask(k, self.smoothed)
        call, (least, most, nan_flag) = task.call, (k.accumulator(f32, 1) for _ in Bounds._fields)
        with k.loop(call.parts, name="part") as part:
            found = task.bounds_of(task.image * call.parts + part)
            least.set(least.at_most(found[0]))
            most.set(most.at_least(found[1]))
            nan_flag += found[2]
        rounding = Rounding.within(Bounds(least.get(), most.get(), nan_flag.get()))
        with k.when(task.part.equals(0)):
            at = Pointer(call.roundings, f32) + task.image * 2
            rounding.store(at, at + 1)
        rounded = Pointer(call.rounded, i8) + task.image * call.padded_size
        with k.when(call.padded_size > call.lines * call.length):
            self._fill_part(task, rounded, rounding)
        task.for_each_vector(
            lambda place, count, x: (rounded + place).store_first(count, rounding.to_bytes(x))
        )

    @staticmethod
    def _fill_part(task: _ImagesTask, rounded: Pointer, rounding: Rounding) -> None:
        """With the byte for zero, from the task's first number to the next task's."""
        k, call, lanes = rounded.k, task.call, rounded.k.target.vector_bytes
        first, end = (task.padded_place(task.first_line(task.part + i)) for i in (0, 1))
        first, end = (
            first.where(task.part > 0, 0),
            end.where(task.part + 1 < call.parts, call.padded_size),
        )
        zeros = rounding.to_bytes(k.constant(0, f32)).splat(lanes)
        whole = end - (end - first) % lanes
        with k.loop(whole, start=first, step=lanes, name="fill") as place:
            (rounded + place).store(zeros)
        (rounded + whole).store_first(end - whole, zeros)
