"""Storing keys and values in the pages of a cache, and attending to them.

A cache is [pages, heads, elements], in float32, float16 or int8, laid out as
`cpu/attention/pages.py` says. Three int64 operands place the tokens: a *table* with a row of page
numbers for each sequence, each token's *owner*, which is its row there, and each token's position.
A token or a page that the table does not have is left out.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.cpu.attention import paged
from blockwright.cpu.attention.arguments import MAX_HEAD_SIZE
from blockwright.cpu.attention.pages import (
    LARGEST_HALF,
    PAGE_TOKENS,
    Heads,
    PageFormat,
    PageTables,
    StoreInPages,
)
from blockwright.cpu.common.blocking import threads_for
from blockwright.jit.call import Argument, Call
from blockwright.jit.scalars import f16, f32, q8
from blockwright.program.definition import LARGEST_SIZE
from blockwright.program.graph import Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.sizes import Size, may_equal, may_match

CACHE_TYPES = {"float32": f32, "float16": f16, "int8": q8}

_MOST_SPLIT_TOKENS = 16
_TASKS_FOR_A_THREAD = 8
_USUAL_KEYS = 512  # which a plan cannot know, but must have to guess at a cost


def cache_type(dtype: str, pages: Size, heads: Size, key_size: Any, value_size: Any) -> Type:
    require(
        dtype in CACHE_TYPES, f"a cache must be {', '.join(CACHE_TYPES)}, and not {dtype!r:.40}"
    )
    fits = all(isinstance(n, int) and 1 <= n <= MAX_HEAD_SIZE for n in (key_size, value_size))
    require(fits, f"a head's size must be fixed, and from 1 to {MAX_HEAD_SIZE}")
    return Type(
        dtype, (pages, heads, PageFormat(CACHE_TYPES[dtype], key_size, value_size).elements)
    )


def _check_tables(x: Type, cache: Type, value_size: Size, table: Type, *by_token: Type) -> None:
    """`x` is the keys or the queries."""
    require(
        (x.dtype, x.rank, x.shape[:1]) == ("float32", 4, (1,)), "it takes float32[1, ...] heads"
    )
    require(cache.rank == 3 and isinstance(cache.shape[1], int), "a cache has three axes")
    wanted = cache_type(cache.dtype, cache.shape[0], cache.shape[1], x.shape[3], value_size)
    require(cache == wanted and cache.shape[1] != 0, f"the cache must be {wanted}")
    require((table.dtype, table.rank) == ("int64", 2), "the table must be an int64 matrix")
    fits = all(t.dtype == "int64" and may_match(t.shape, x.shape[2:3]) for t in by_token)
    require(fits, "each token needs an int64 owner and position")


def _describe_tables(lowering: Lowering, cache: Region, *tables: Region) -> PageTables[Argument]:
    table, owners, positions = map(lowering.contiguous, tables)
    sizes = owners.size, cache.shape[1], table.shape[0], table.shape[1], cache.shape[0]
    return PageTables[Argument](*sizes, cache, table, owners, positions)


def _describe_heads(lowering: Lowering, x: Region) -> Heads[Argument]:
    x = lowering.with_contiguous_rows(x)
    return Heads[Argument](x, x.strides[1], x.strides[2])


def _split_page(page: np.ndarray, key_size: int, value_size: int) -> list[np.ndarray]:
    """Views of [head, token, feature]: the keys and values, and in bytes their scales."""
    keys, values, scales = np.split(
        page, PAGE_TOKENS * np.array([key_size, key_size + value_size]), 1
    )
    by_side = (
        scales.view(np.float32).reshape(len(page), -1, PAGE_TOKENS, 1) if scales.size else None
    )
    parts = keys.reshape(len(page), -1, PAGE_TOKENS).mT, values.reshape(len(page), PAGE_TOKENS, -1)
    return [*parts, *(() if by_side is None else by_side.swapaxes(0, 1))]


def _find_page(cache: np.ndarray, table: np.ndarray, owner: int, place: int) -> np.ndarray | None:
    is_listed = 0 <= owner < len(table) and 0 <= place < table.shape[1]
    return (
        cache[table[owner, place]] if is_listed and 0 <= table[owner, place] < len(cache) else None
    )


@dataclass(frozen=True)
class StorePages(Operator):
    """The cache, with keys and values of [1, heads, tokens, size] stored at their positions."""

    name = "store_pages"

    def infer(
        self, cache: Type, k: Type, v: Type, table: Type, owners: Type, positions: Type
    ) -> Type:
        require(v.dtype == "float32" and v.rank == 4, "it takes float32[1, ...] heads")
        _check_tables(k, cache, v.shape[3], table, owners, positions)
        fits = may_match(k.shape[:3], v.shape[:3]) and may_equal(k.shape[1], cache.shape[1])
        require(fits, "the keys, the values and the cache differ")
        return cache

    def reference(
        self, cache: np.ndarray, k: np.ndarray, v: np.ndarray, *tables: Any
    ) -> np.ndarray:
        cache, (table, owners, positions) = cache.copy(), tables
        for token, (owner, position) in enumerate(zip(owners, positions, strict=True)):
            if (page := _find_page(cache, table, owner, position // PAGE_TOKENS)) is None:
                continue
            parts, slot = _split_page(page, k.shape[3], v.shape[3]), position % PAGE_TOKENS
            for side, rows in enumerate((k[0, :, token], v[0, :, token])):
                if cache.dtype == np.int8:
                    scales = parts[2 + side][:, slot] = abs(rows).max(1, keepdims=True) / 127
                    rows = np.rint(rows / np.where(scales > 0, scales, 1))
                is_half = cache.dtype == np.float16
                parts[side][:, slot] = rows.clip(-LARGEST_HALF, LARGEST_HALF) if is_half else rows
        return cache

    def lower(
        self, lowering: Lowering, result: Type, cache: Region, k: Region, v: Region, *tables: Region
    ) -> Region:
        cache, tokens, cost = lowering.writable(cache), k.shape[2], 256 * (k.size + v.size)
        threads = min(threads_for(cost, lowering.machine.threads), tokens)
        kernel = StoreInPages(PageFormat(CACHE_TYPES[cache.dtype], k.shape[3], v.shape[3]))
        heads = *_describe_heads(lowering, k), *_describe_heads(lowering, v)
        arguments = *_describe_tables(lowering, cache, *tables), *heads, ceil_div(tokens, threads)
        header = lowering.machine.load_kernel(kernel, threads, threads)
        lowering.add_step(Call(header, arguments), [cache], cost)
        return cache


@dataclass(frozen=True)
class PagedAttention(Operator):
    """Each query of [1, heads, tokens, size] attends to its sequence's keys, up to its position.

    `visible` broadcasts to [tokens, the table's width], and has a bit for each key of a page, which
    is 0 to hide it. `bias` is [heads, distances]: what is added to the score of a key that lies so
    far back. Its last column serves all greater distances.
    """

    name = "paged_attention"
    scale: float
    value_size: int
    window: int | None = None
    """How many of the latest keys it sees, its own among them."""
    softcap: float | None = None

    def infer(
        self,
        q: Type,
        cache: Type,
        table: Type,
        owners: Type,
        positions: Type,
        visible: Type | None,
        bias: Type | None,
    ) -> Type:
        _check_tables(q, cache, self.value_size, table, owners, positions)
        heads, key_heads = q.dims[1], cache.dims[1]
        fits = isinstance(heads, int) and heads % key_heads == 0
        require(fits and 1 <= heads // key_heads <= paged.MOST_HEADS_IN_GROUP, "the heads differ")
        require(math.isfinite(self.scale), "the scale must be finite")
        require(
            self.window is None or 1 <= self.window <= LARGEST_SIZE, "the window is out of range"
        )
        require(self.softcap is None or 0 < self.softcap < math.inf, "softcap must be positive")
        if visible is not None:
            pairs = zip(visible.shape, (q.shape[2], table.shape[1]), strict=False)
            fits = all(size == 1 or may_equal(size, wanted) for size, wanted in pairs)
            require(
                fits and (visible.dtype, visible.rank) == ("int64", 2), "`visible` does not fit"
            )
        if bias is not None:
            fits = (bias.dtype, bias.rank) == ("float32", 2) and bias.shape[0] == heads
            require(fits and bias.shape[1] != 0, "each head needs a row of biases")
        return q.with_shape([*q.shape[:3], self.value_size])

    def _read_sequence(self, cache: np.ndarray, table: np.ndarray, owner: int, size: int) -> Any:
        """All its keys and values, and which it has."""
        shape = cache.shape[1], table.shape[1], PAGE_TOKENS
        sides, has = (
            [np.zeros((*shape, n)) for n in (size, self.value_size)],
            np.zeros(shape[1:], bool),
        )
        for place in range(table.shape[1]):
            if (page := _find_page(cache, table, owner, place)) is not None:
                parts, has[place] = _split_page(page, size, self.value_size), True
                for number, side in enumerate(sides):
                    side[:, place] = parts[number] * (parts[2 + number] if parts[2:] else 1.0)
        return *(side.reshape(shape[0], -1, side.shape[3]) for side in sides), has.ravel()

    def reference(
        self, q: np.ndarray, cache: np.ndarray, table: np.ndarray, *others: Any
    ) -> np.ndarray:
        owners, positions, visible, bias = others
        words = np.broadcast_to(-1 if visible is None else visible, (len(owners), table.shape[1]))
        out, group = (
            np.zeros((*q.shape[:3], self.value_size), np.float32),
            q.shape[1] // cache.shape[1],
        )
        for token, (owner, position) in enumerate(zip(owners, positions, strict=True)):
            keys, values, is_seen = self._read_sequence(cache, table, owner, q.shape[3])
            behind = (position if 0 <= position < len(is_seen) else -1) - np.arange(len(is_seen))
            is_seen &= (behind >= 0) & (behind < (self.window or LARGEST_SIZE))
            is_seen &= (words[token, :, None] >> np.arange(PAGE_TOKENS) & 1).ravel() == 1
            keys, values = (side[:, is_seen].repeat(group, 0) for side in (keys, values))
            scores = (keys @ q[0, :, token, :, None])[..., 0] * self.scale
            scores = np.tanh(scores / self.softcap) * self.softcap if self.softcap else scores
            scores += 0 if bias is None else bias.take(behind[is_seen], 1, mode="clip")
            weights = np.exp(scores - scores.max(1, keepdims=True, initial=-np.inf))
            out[0, :, token] = ((weights / weights.sum(1, keepdims=True))[:, None] @ values)[:, 0]
        return out

    def lower(
        self, lowering: Lowering, result: Type, q: Region, cache: Region, *others: Any
    ) -> Region:
        *tables, visible, bias = others
        (_, heads, tokens, size), machine = q.shape, lowering.machine
        splits, cache = tokens <= _MOST_SPLIT_TOKENS, lowering.contiguous(cache)
        layout = PageFormat(CACHE_TYPES[cache.dtype], size, self.value_size)
        kernel = paged.PagedForward(
            layout, heads // cache.shape[1], splits, bool(bias), bool(self.softcap)
        )
        # Heads lie within tokens, so that merging them copies nothing.
        out = lowering.empty(Type("float32", (1, tokens, heads, self.value_size)))
        states = tokens, heads, paged.PARTS, paged.state_size(machine.target, self.value_size)
        written = lowering.empty(Type("float32", states)) if splits else out
        visible = visible or lowering.constant(np.full((1, 1), -1, np.int64))
        visible = visible.expand((tokens, tables[0].shape[1]))
        tasks = machine.threads * (1 if splits else _TASKS_FOR_A_THREAD)
        call = paged.PagedCall[Argument](
            tasks,
            self.window or LARGEST_SIZE,
            float(self.scale),
            float(self.softcap or 1),
            visible,
            visible.strides[0],
            visible.strides[1],
            bias and lowering.contiguous(bias),
            bias.shape[1] if bias else 0,
            written,
        )
        arguments = (
            *_describe_tables(lowering, cache, *tables),
            *call,
            *_describe_heads(lowering, q),
        )
        header, cost = machine.load_kernel(kernel, tasks, machine.threads), 2 * q.size * _USUAL_KEYS
        lowering.add_step(Call(header, arguments), [written], cost)
        if splits:
            merge = machine.load_kernel(paged.MergeParts(self.value_size))
            lowering.add_step(Call(merge, (tokens * heads, written, out)), [out], written.size)
        return out.transpose((0, 2, 1, 3))
