"""Writing one function of LLVM IR so that it reads like its algorithm.

A Python `for` unrolls while the kernel is generated; `with k.loop(...)` emits a real loop.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from blockwright.jit.pointers import CACHE_LINE, Pointer
from blockwright.jit.scalars import Scalar, address, i32, i64
from blockwright.jit.target import Target
from blockwright.jit.values import Index, Operand, Value, Variable, literal


class Builder:
    """A function that takes 64-bit integers, addresses among them, and returns nothing."""

    def __init__(self, target: Target, name: str) -> None:
        self.target, self.name = target, name
        self.prefetches = True
        self.registers_needed = 0
        self._numbers = count()
        self._parameters: list[str] = []
        self._slots: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, str] = {}

    def parameter(self, name: str) -> Value:
        """Add a parameter after those already there."""
        self._parameters.append(f"i64 %{name}")
        return Value(self, i64, 1, f"%{name}")

    def constant(self, number: float, scalar: Scalar, lanes: int = 1) -> Value:
        text = literal(number, scalar)
        return Value(self, scalar, lanes, text if lanes == 1 else f"splat ({scalar.ir} {text})")

    def vector(self, numbers: Sequence[float], scalar: Scalar) -> Value:
        lanes = ", ".join(f"{scalar.ir} {literal(number, scalar)}" for number in numbers)
        return Value(self, scalar, len(numbers), f"<{lanes}>")

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(number, i64)

    def variable(self, initial: Index) -> Variable:
        return Variable(self.index(initial))

    def accumulator(self, scalar: Scalar, lanes: int) -> Variable:
        return Variable(self.constant(0, scalar, lanes))

    def array(self, element: Scalar, length: int) -> Pointer:
        """Uninitialised memory on the stack, aligned to a cache line."""
        slot = self.slot(f"[{length} x {element.ir}], align {CACHE_LINE}")
        return Pointer(Value(self, address, 1, slot), element)

    def lane_numbers(self, lanes: int) -> Value:
        return self.vector(range(lanes), i32) if lanes > 1 else self.constant(0, i32)

    def first_lanes(self, how_many: Value, lanes: int) -> Value:
        """A mask of the first `how_many` of `lanes`."""
        return self.lane_numbers(lanes) < how_many.at_most(lanes).cast("trunc", i32)

    def require_registers(self, needed: int) -> None:
        """Note that this many vectors are live at once."""
        self.registers_needed = max(self.registers_needed, needed)

    @contextmanager
    def loop(
        self, stop: Index, *, start: Index = 0, step: Index = 1, name: str = "loop"
    ) -> Iterator[Value]:
        """Run the block for each index of `range(start, stop, step)`, where `step` is positive."""
        body, end = self._label(name), self._label(f"{name}.end")
        position = self.variable(start)
        self._branch(position < stop, body, end)
        self._enter(body)
        yield position.get()
        position += step
        self._branch(position < stop, body, end, likely=True)
        self._enter(end)

    @contextmanager
    def repeat(self, condition: Variable) -> Iterator[None]:
        """Run the block for as long as `condition` holds before it: a while loop."""
        body, end = self._label("repeat"), self._label("repeat.end")
        self._branch(condition, body, end)
        self._enter(body)
        yield
        self._branch(condition, body, end)
        self._enter(end)

    @contextmanager
    def when(self, condition: Value, *, likely: bool | None = None) -> Iterator[None]:
        body, end = self._label("then"), self._label("then.end")
        self._branch(condition, body, end, likely=likely)
        self._enter(body)
        yield
        self.statement(f"br label %{end}")
        self._enter(end)

    def call(self, function: str | Pointer, *arguments: Value, returns: Value) -> Value:
        """Call an intrinsic by name, or a C function by address, for a result like `returns`."""
        return self.value(
            returns.scalar, returns.lanes, self._call(function, arguments, returns.type)
        )

    def call_void(self, function: str | Pointer, *arguments: Value) -> None:
        self.statement(self._call(function, arguments, "void"))

    def atomic(self, operation: str, at: Pointer, operand: Operand) -> Value:
        """Apply an `atomicrmw` operation to the integer at `at`, and return what was there."""
        operand = self.constant(0, at.element).like(operand)
        text = f"atomicrmw {operation} {at.address.typed}, {operand.typed} seq_cst"
        return self.value(at.element, 1, text)

    def atomic_load(self, at: Pointer) -> Value:
        text = f"load atomic {at.element.ir}, {at.address.typed} acquire, align {at.element.size}"
        return self.value(at.element, 1, text)

    def pause(self) -> None:
        """Tell the core that this thread is only waiting."""
        if self.target.is_x86:
            self.call_void("llvm.x86.sse2.pause")
        elif self.target.is_arm:
            self.call_void("llvm.aarch64.hint", self.constant(1, i32))

    def statement(self, text: str) -> None:
        self._body.append(f"  {text}")

    def instruction(self, text: str) -> str:
        ref = f"%v{next(self._numbers)}"
        self.statement(f"{ref} = {text}")
        return ref

    def value(self, scalar: Scalar, lanes: int, text: str) -> Value:
        return Value(self, scalar, lanes, self.instruction(text))

    def slot(self, ir_type: str) -> str:
        ref = f"%slot{next(self._numbers)}"
        self._slots.append(f"  {ref} = alloca {ir_type}")
        return ref

    def finish(self) -> str:
        """The module's text."""
        bits = 8 * self.target.vector_bytes
        # Without these, LLVM halves 512-bit vectors on CPUs that it thinks dislike them.
        widths = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        return "\n".join(
            [
                f'target triple = "{self.target.triple}"',
                f"define void @{self.name}({', '.join(self._parameters)}) nounwind {widths} {{",
                "entry:",
                *self._slots,
                *self._body,
                "  ret void",
                "}",
                *self._declarations.values(),
                '!0 = !{!"branch_weights", i32 1, i32 31}',
                '!1 = !{!"branch_weights", i32 31, i32 1}',
                "",
            ]
        )

    def _call(self, function: str | Pointer, arguments: Sequence[Value], returns: str) -> str:
        if isinstance(function, str):
            types = ", ".join(argument.type for argument in arguments)
            self._declarations[function] = f"declare {returns} @{function}({types})"
            callee = f"@{function}"
        else:
            callee = function.address.ref
        return f"call {returns} {callee}({', '.join(argument.typed for argument in arguments)})"

    def _label(self, name: str) -> str:
        return f"{name}.{next(self._numbers)}"

    def _enter(self, label: str) -> None:
        self._body.append(f"{label}:")

    def _branch(self, condition: Value, yes: str, no: str, *, likely: bool | None = None) -> None:
        weights = "" if likely is None else f", !prof !{int(likely)}"
        self.statement(f"br {condition.typed}, label %{yes}, label %{no}{weights}")
