"""A page of the KV cache, and the kernel that stores tokens' keys and values in pages.

For one head, a page holds its keys as [feature][token], so that scores run along the tokens, and
then its values as [token][feature]. In bytes, a float32 scale for each key follows, and then one
for each value.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.cpu.common.matrix import Matrix
from blockwright.cpu.integer.quantising import ROUNDER
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, Ptr, add_task_parameters, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, f16, f32, i8, i32, i64, q8
from blockwright.jit.values import Value

PAGE_TOKENS = 64
"""As many as a block of a mask has by default, and as a word has bits."""
LARGEST_HALF = 65504.0
_LEAST_SCALE = 2.0**-120


class Page(NamedTuple):
    keys: Matrix
    values: Matrix
    key_scales: Pointer
    value_scales: Pointer


@dataclass(frozen=True)
class PageFormat:
    stored: Scalar
    key_size: int
    value_size: int

    @property
    def name(self) -> str:
        return f"{self.stored}_{self.key_size}x{self.value_size}"

    @property
    def elements(self) -> int:
        return PAGE_TOKENS * (self.key_size + self.value_size + 2 * f32.size * (self.stored is q8))

    def locate(self, cache: Value, number: Value) -> Page:
        """`number` counts each head of each page."""
        keys = Pointer(cache, self.stored) + number * self.elements
        values = keys + PAGE_TOKENS * self.key_size
        scales = (values + PAGE_TOKENS * self.value_size).to(f32)
        return Page(
            Matrix(keys, PAGE_TOKENS), Matrix(values, self.value_size), scales, scales + PAGE_TOKENS
        )


class PageTables(NamedTuple, Generic[Field]):
    """Where each token's sequence lies. The kernels check every number in these int64 tables."""

    tokens: Field
    key_heads: Field
    sequences: Field
    width: Field
    pages: Field
    cache: Ptr[Field]
    table: Ptr[Field]
    """[sequences, width]: each sequence's pages, in order."""
    owners: Ptr[Field]
    """Each token's sequence."""
    positions: Ptr[Field]


def is_below(number: Value, limit: Value) -> Value:
    return (number >= 0) & (number < limit)


def find_page(tables: PageTables[Value], owner: Value, place: Value) -> Value:
    """Page number `place` of a sequence, or -1 if it has none there."""
    k = owner.k
    page = k.variable(-1)
    with k.when(is_below(owner, tables.sequences) & is_below(place, tables.width), likely=True):
        listed = Pointer(tables.table, i64)[owner * tables.width + place]
        page.set(listed.where(is_below(listed, tables.pages), -1))
    return page.get()


class Heads(NamedTuple, Generic[Field]):
    """float32 [head, token, feature], with contiguous features."""

    start: Ptr[Field]
    head_stride: Field
    token_stride: Field


def row_of(heads: Heads[Value], head: Value, token: Value) -> Pointer:
    return Pointer(heads.start, f32) + head * heads.head_stride + token * heads.token_stride


@dataclass(frozen=True)
class StoreInPages:
    """Its arguments are the `PageTables`, the keys' and values' `Heads`, and a task's tokens."""

    format: PageFormat

    @property
    def name(self) -> str:
        return f"store_pages_{self.format.name}"

    def emit(self, k: Builder) -> None:
        arguments, task, _ = add_task_parameters(k)
        tables, rest = (
            read_record(PageTables[Value], arguments),
            arguments + len(PageTables._fields),
        )
        keys, values = (read_record(Heads[Value], rest, k.index(i)) for i in range(2))
        count, layout = rest[2 * len(Heads._fields)], self.format
        bits = i8 if layout.stored is q8 else layout.stored
        staged = k.array(bits, layout.key_size)
        end = (task * count + count).at_most(tables.tokens)
        with k.loop(end, start=task * count, name="token") as token:
            position = Pointer(tables.positions, i64)[token]
            page = find_page(tables, Pointer(tables.owners, i64)[token], position // PAGE_TOKENS)
            with k.when(page >= 0), k.loop(tables.key_heads, name="head") as head:
                to = layout.locate(tables.cache, page * tables.key_heads + head)
                slot = position % PAGE_TOKENS
                row, line = row_of(values, head, token), to.values.at(slot).to(bits)
                self._narrow(row, layout.value_size, line, to.value_scales + slot)
                self._narrow(
                    row_of(keys, head, token), layout.key_size, staged, to.key_scales + slot
                )
                whole = Scalar("bits", f"i{8 * bits.size}", bits.size)
                with k.loop(layout.key_size, name="feature") as feature:
                    to.keys.at(feature, slot).to(whole).store((staged.to(whole) + feature).load())

    def _narrow(self, row: Pointer, size: int, to: Pointer, scale_at: Pointer) -> None:
        stored, lanes = self.format.stored, row.k.target.lanes(f32)
        parts = {col: (row + col).load_first(size - col, lanes) for col in range(0, size, lanes)}
        if stored is q8:
            largest, nan_flag = abs(parts[0]), parts[0] * 0
            for part in list(parts.values())[1:]:
                largest, nan_flag = largest.at_least(abs(part)), nan_flag + part * 0
            scale = (largest.reduce(Value.at_least) * (1 / 127)).at_least(_LEAST_SCALE)
            scale_at.store(scale + nan_flag.fold(1))
        for col, part in parts.items():
            if stored is q8:
                part = (part * (1 / scale) + ROUNDER).cast("bitcast", i32).cast("trunc", i8)
            elif stored is f16:
                part = part.at_most(LARGEST_HALF).at_least(-LARGEST_HALF)
            (to + col).store_first(size - col, part)
