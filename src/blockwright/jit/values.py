"""Numbers and vectors in a kernel. Each Python operator on one emits an instruction."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn, Self

from blockwright.jit.scalars import Scalar, boolean, f32

if TYPE_CHECKING:
    from blockwright.jit.builder import Builder


class Value:
    """A scalar, or a vector of `lanes` scalars.

    A scalar or Python number beside a vector is broadcast. Division and right shifts treat
    integers as unsigned. A product that feeds a sum becomes one FMA where the CPU has it.
    """

    def __init__(self, k: Builder, scalar: Scalar, lanes: int, ref: str) -> None:
        self.k, self.scalar, self.lanes, self._ref = k, scalar, lanes, ref

    @property
    def ref(self) -> str:
        return self._ref

    @property
    def type(self) -> str:
        return self.scalar.vector_ir(self.lanes)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.ref}"

    @property
    def suffix(self) -> str:
        """How this type is spelt in the name of an intrinsic."""
        return self.scalar.name if self.lanes == 1 else f"v{self.lanes}{self.scalar.name}"

    def like(self, other: Operand) -> Value:
        """`other` with this value's type and lanes."""
        if not isinstance(other, Value):
            return self.k.constant(other, self.scalar, self.lanes)
        if other.scalar is not self.scalar or other.lanes not in (1, self.lanes):
            raise TypeError(f"cannot combine {self.type} with {other.type}")
        return other.splat(self.lanes) if other.lanes == 1 else other

    def _match_lanes(self, other: Operand) -> tuple[Value, Value]:
        if isinstance(other, Value) and other.lanes > self.lanes:
            return other.like(self), other
        return self, self.like(other)

    def _arithmetic(self, on_ints: str, on_floats: str, other: Operand) -> Value:
        a, b = self._match_lanes(other)
        operation = f"{on_floats} contract" if self.scalar.is_float else on_ints
        return self.k.value(a.scalar, a.lanes, f"{operation} {a.typed}, {b.ref}")

    def _compare(self, on_ints: str, on_floats: str, other: Operand) -> Value:
        a, b = self._match_lanes(other)
        operation = f"fcmp {on_floats}" if self.scalar.is_float else f"icmp {on_ints}"
        return self.k.value(boolean, a.lanes, f"{operation} {a.typed}, {b.ref}")

    def __add__(self, other: Operand) -> Value:
        return self._arithmetic("add", "fadd", other)

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("sub", "fsub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._arithmetic("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._arithmetic("", "fdiv", other)

    def __floordiv__(self, other: Operand) -> Value:
        return self._arithmetic("udiv", "", other)

    def __mod__(self, other: Operand) -> Value:
        return self._arithmetic("urem", "", other)

    def __and__(self, other: Operand) -> Value:
        return self._arithmetic("and", "", other)

    def __or__(self, other: Operand) -> Value:
        return self._arithmetic("or", "", other)

    def __xor__(self, other: Operand) -> Value:
        return self._arithmetic("xor", "", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._arithmetic("shl", "", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._arithmetic("lshr", "", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __radd__(self, other: float) -> Value:
        return self + other

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __lt__(self, other: Operand) -> Value:
        return self._compare("slt", "olt", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("sle", "ole", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("sgt", "ogt", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare("sge", "oge", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("eq", "oeq", other)

    def __abs__(self) -> Value:
        return self.k.call(f"llvm.fabs.{self.suffix}", self, returns=self)

    def any(self) -> Value:
        """Whether a mask has a lane set."""
        if self.lanes == 1:
            return self
        name = f"llvm.vector.reduce.or.v{self.lanes}i1"
        return self.k.call(name, self, returns=self.k.constant(0, boolean))

    def __bool__(self) -> NoReturn:
        raise TypeError("a kernel's value is not known while it is generated; use Builder.when")

    def where(self, condition: Value, otherwise: Operand) -> Value:
        """This value where `condition` holds, and `otherwise` elsewhere."""
        a, b = self._match_lanes(otherwise)
        return self.k.value(a.scalar, a.lanes, f"select {condition.typed}, {a.typed}, {b.typed}")

    def at_most(self, limit: Operand) -> Value:
        """The smaller of the two; a NaN in this value stays."""
        if not self.scalar.is_float:
            return self.k.call(f"llvm.smin.{self.suffix}", self, self.like(limit), returns=self)
        return self.like(limit).where(self > limit, self)

    def at_least(self, limit: Operand) -> Value:
        """The larger of the two; a NaN in this value stays."""
        if not self.scalar.is_float:
            return self.k.call(f"llvm.smax.{self.suffix}", self, self.like(limit), returns=self)
        return self.like(limit).where(self < limit, self)

    def freeze(self) -> Value:
        """The same value, about which LLVM assumes nothing."""
        return self.k.value(self.scalar, self.lanes, f"freeze {self.typed}")

    def cast(self, instruction: str, scalar: Scalar) -> Value:
        """Apply one of LLVM's conversions, such as sext, trunc or bitcast, to each lane."""
        text = f"{instruction} {self.typed} to {scalar.vector_ir(self.lanes)}"
        return self.k.value(scalar, self.lanes, text)

    def reinterpret(self, scalar: Scalar) -> Value:
        """The same bits, as however many lanes of `scalar` they make."""
        lanes = self.lanes * self.scalar.size // scalar.size
        return self.k.value(scalar, lanes, f"bitcast {self.typed} to {scalar.vector_ir(lanes)}")

    def splat(self, lanes: int) -> Value:
        return self.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Operand | None = None) -> Value:
        """A vector of the picked lanes. Those of `other` are numbered after this value's."""
        if list(picks) == list(range(self.lanes)):
            return self
        first = self._as_vector()
        second = "poison" if other is None else self.like(other)._as_vector()
        ir_type = f"<{self.lanes} x {self.scalar.ir}>"
        mask = ", ".join(f"i32 {pick}" for pick in picks)
        picked = self.k.instruction(
            f"shufflevector {ir_type} {first}, {ir_type} {second}, <{len(picks)} x i32> <{mask}>"
        )
        if len(picks) == 1:
            picked = self.k.instruction(f"extractelement <1 x {self.scalar.ir}> {picked}, i32 0")
        return Value(self.k, self.scalar, len(picks), picked)

    def _as_vector(self) -> str:
        if self.lanes > 1:
            return self.ref
        vector_type = f"<1 x {self.scalar.ir}>"
        return self.k.instruction(f"insertelement {vector_type} poison, {self.typed}, i32 0")

    def pad(self, lanes: int) -> Value:
        """This vector followed by zeros."""
        if lanes == self.lanes:
            return self
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)], 0)

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """One scalar from a power of two of lanes, by combining halves."""
        vector = self
        while half := vector.lanes // 2:
            vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
        return vector

    def fold(self, lanes: int) -> Value:
        """The sum of this vector's consecutive pieces of `lanes`."""
        pieces = self.lanes // lanes
        if pieces == 1:
            return self
        if pieces % 2:
            rest = self.shuffle(range(lanes, self.lanes))
            return self.shuffle(range(lanes)) + rest.fold(lanes)
        half = self.lanes // 2
        return (self.shuffle(range(half)) + self.shuffle(range(half, self.lanes))).fold(lanes)


class Variable(Value):
    """A value that can be assigned again. It lives in a register; each use reads it anew."""

    def __init__(self, initial: Value) -> None:
        super().__init__(initial.k, initial.scalar, initial.lanes, initial.k.slot(initial.type))
        self.set(initial)

    @property
    def ref(self) -> str:
        return self.k.instruction(f"load {self.type}, ptr {self._ref}")

    def get(self) -> Value:
        """What the variable holds now, unaffected by later assignments."""
        return Value(self.k, self.scalar, self.lanes, self.ref)

    def set(self, value: Operand) -> None:
        self.k.statement(f"store {self.like(value).typed}, ptr {self._ref}")

    def __iadd__(self, other: Operand) -> Self:
        self.set(self + other)
        return self


Operand = Value | float
Index = Value | int


def concatenate(parts: Sequence[Value]) -> Value:
    """One vector of all the parts' lanes, in order. No part may be longer than an earlier one."""
    if len(parts) == 1:
        return parts[0]
    half = 1 << (len(parts) - 1).bit_length() - 1
    head, tail = concatenate(parts[:half]), concatenate(parts[half:])
    return head.shuffle(range(head.lanes + tail.lanes), tail.pad(head.lanes))


def literal(number: float, scalar: Scalar) -> str:
    if not scalar.is_float:
        return str(int(number))
    if scalar is f32:
        (number,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", number).hex().upper()
