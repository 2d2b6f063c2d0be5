"""Typed addresses in a kernel."""

from __future__ import annotations

from blockwright.jit import halves
from blockwright.jit.scalars import Scalar, address, f32, i32, i64, q8
from blockwright.jit.values import Index, Operand, Value, Variable

CACHE_LINE = 64


class Pointer:
    """The address of an `element`, with no alignment assumed. Arithmetic counts elements.

    16-bit floats are widened to fp32 as they are loaded, and rounded as they are stored.
    """

    def __init__(self, at: Value, element: Scalar) -> None:
        self.k, self.element = at.k, element
        self.address = at if at.scalar is address else at.cast("inttoptr", address)

    def __add__(self, offset: Index) -> Pointer:
        step = self.k.index(offset).typed
        text = f"getelementptr {self.element.ir}, {self.address.typed}, {step}"
        return Pointer(self.k.value(address, 1, text), self.element)

    def __getitem__(self, offset: Index) -> Value:
        """One element. An int32 comes as an index."""
        loaded = (self + offset).load()
        return loaded.cast("sext", i64) if self.element is i32 else loaded

    def __setitem__(self, offset: Index, value: Operand) -> None:
        if not isinstance(value, Value):
            value = self.k.constant(value, self.element.widened)
        elif self.element is i32 and value.scalar is i64:
            value = value.cast("trunc", i32)
        (self + offset).store(value)

    def to(self, element: Scalar) -> Pointer:
        return Pointer(self.address, element)

    def where(self, condition: Value, otherwise: Pointer) -> Pointer:
        return Pointer(self.address.where(condition, otherwise.address), self.element)

    def load(self, lanes: int = 1) -> Value:
        return self._widen(self._load_stored(lanes))

    def load_here(self, lanes: int) -> Value:
        """A load that LLVM may not move up to its neighbours, where it would cost a register."""
        return self._widen(self._load_stored(lanes, "load volatile"))

    def store(self, value: Value) -> None:
        self._store_stored(self._narrow(value))

    def store_past_caches(self, value: Value) -> None:
        """To an address aligned to the vector. Other threads see it only after a fence."""
        hint = f"align {value.lanes * self.element.size}, !nontemporal !{{i32 1}}"
        self.k.statement(f"store {value.typed}, {self.address.typed}, {hint}")

    def load_first(self, count: Index, lanes: int) -> Value:
        """`lanes` elements, of which those from `count` on are zeros and are not read."""
        k = self.k
        if isinstance(count, int):
            return self.load(min(count, lanes)).pad(lanes)
        result = k.variable(k.constant(0, self.element, lanes))
        whole = count >= lanes
        with k.when(whole, likely=True):
            result.set(self._load_stored(lanes))
        with k.when(~whole, likely=False):
            if self._has_masks(lanes):
                name, mask = f"llvm.masked.load.{result.suffix}.p0", k.first_lanes(count, lanes)
                result.set(k.call(name, self.address, mask, result.like(0), returns=result))
            else:
                buffer = k.array(self.element, lanes)
                buffer._store_stored(result.like(0))
                self._copy_to(buffer, count)
                result.set(buffer._load_stored(lanes))
        return self._widen(result.get())

    def store_first(self, count: Index, value: Value) -> None:
        """Store at most `count` lanes of `value`."""
        if isinstance(count, int):
            self.store(value if count >= value.lanes else value.shuffle(range(count)))
            return
        k, stored = self.k, self._narrow(value)
        whole = count >= value.lanes
        with k.when(whole, likely=True):
            self._store_stored(stored)
        with k.when(~whole, likely=False):
            if self._has_masks(value.lanes):
                if self.element.size < f32.size:
                    # Told that a mask has one lane, LLVM 22 stores 32 bits. So it is not told.
                    hidden = k.array(i64, 1)
                    hidden.store(count)
                    count = hidden.load_here(1)
                name = f"llvm.masked.store.{stored.suffix}.p0"
                k.call_void(name, stored, self.address, k.first_lanes(count, value.lanes))
            else:
                buffer = k.array(self.element, value.lanes)
                buffer._store_stored(stored)
                buffer._copy_to(self, count)

    def prefetch(self, *, write: bool = False, level: int = 1) -> None:
        """Ask for this line to be brought into a `level` of the cache. Any address is safe."""
        if not self.k.prefetches:
            return
        flags = [self.k.constant(flag, i32) for flag in (int(write), 4 - level, 1)]
        self.k.call_void("llvm.prefetch.p0", self.address, *flags)

    def _has_masks(self, lanes: int) -> bool:
        needed = "avx2" if self.element.is_float else "avx512bw"
        return lanes > 1 and self.k.target.has(needed)

    def _copy_to(self, other: Pointer, count: Value) -> None:
        with self.k.loop(count) as i:
            (other + i)._store_stored((self + i)._load_stored(1))

    def _load_stored(self, lanes: int, instruction: str = "load") -> Value:
        text = f"{instruction} {self.element.vector_ir(lanes)}, {self.address.typed}, align 1"
        return self.k.value(self.element, lanes, text)

    def _store_stored(self, stored: Value) -> None:
        self.k.statement(f"store {stored.typed}, {self.address.typed}, align 1")

    def _widen(self, stored: Value) -> Value:
        if self.element is q8:
            return stored.cast("sitofp", f32)
        return stored if self.element.widened is self.element else halves.widen(stored)

    def _narrow(self, value: Value) -> Value:
        if value.scalar is not self.element.widened:
            raise TypeError(f"cannot store {value.type} as {self.element}")
        return value if value.scalar is self.element else halves.narrow(value, self.element)


class Cursor(Pointer):
    """A pointer that can be moved."""

    def __init__(self, start: Pointer) -> None:
        self._position = Variable(start.address)
        super().__init__(self._position, start.element)

    def set(self, to: Pointer) -> None:
        self._position.set(to.address)

    def advance(self, offset: Index) -> None:
        self.set(self + offset)
