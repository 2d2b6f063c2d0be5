"""The first `count` elements of each contiguous row in sorted order, and where they were.

Equal elements keep their order, and NaN is the greatest. A heap holds the best so far, and a vector
of elements is skipped unless one of them beats the heap's worst.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, Ptr, add_task_parameters, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import Scalar, f32, i32, i64
from blockwright.jit.values import Index, Value

_GREATEST_KEY = 2**31 - 1


class SortCall(NamedTuple, Generic[Field]):
    rows: Field
    task_rows: Field
    cols: Field
    kept: Field
    source: Ptr[Field]
    keys: Ptr[Field]
    """`kept` int64s of working memory for each task."""
    values: Ptr[Field]
    indices: Ptr[Field]


class _Heap:
    """Of pairs of a key and an index, with the greatest first."""

    def __init__(self, k: Builder, keys: Pointer, indices: Pointer) -> None:
        self.k, self.keys, self.indices = k, keys, indices

    def __getitem__(self, at: Index) -> tuple[Value, Value]:
        return self.keys[at], self.indices[at]

    def __setitem__(self, at: Index, pair: tuple[Value, Value]) -> None:
        self.keys[at], self.indices[at] = pair

    def sink(self, pair: tuple[Value, Value], start: Index, size: Value) -> None:
        """Put `pair` in place of the one at `start`, or as far below as it belongs."""

        def follows(a: tuple[Value, Value], b: tuple[Value, Value]) -> Value:
            return (a[0] > b[0]) | (a[0].equals(b[0]) & (a[1] > b[1]))

        hole = self.k.variable(start)
        more = self.k.variable(2 * hole + 1 < size)
        with self.k.repeat(more):
            left = 2 * hole + 1
            right = (left + 1).at_most(size - 1)
            child = right.where(follows(self[right], self[left]), left)
            rises = follows(self[child], pair)
            with self.k.when(rises):
                self[hole] = self[child]
                hole.set(child)
            more.set(rises & (2 * hole + 1 < size))
        self[hole] = pair


@dataclass(frozen=True)
class SortRows:
    scalar: Scalar
    descending: bool

    @property
    def name(self) -> str:
        return f"sort_{self.scalar}"

    def _key(self, x: Value) -> Value:
        """An integer that rises along the wanted order."""
        if self.scalar is f32:
            bits = x.cast("bitcast", i32).where(~x.equals(0), 0)
            x = (bits ^ _GREATEST_KEY).where(bits < 0, bits).where(x.equals(x), _GREATEST_KEY)
        x = x if x.scalar is i64 else x.cast("sext", i64)
        return ~x if self.descending else x

    def _select(self, k: Builder, heap: _Heap, row: Pointer, call: SortCall[Value]) -> None:
        kept, lanes = call.kept, k.target.lanes(f32)
        with k.loop(kept) as i:
            heap[i] = self._key((row + i).load()), i
        with k.loop(kept // 2) as i:
            heap.sink(heap[parent := kept // 2 - 1 - i], parent, kept)
        with k.loop(call.cols, start=kept, step=lanes, name="inner") as first:
            keys = self._key((row + first).load_first(call.cols - first, lanes))
            end = (first + lanes).at_most(call.cols)
            with k.when((keys < heap.keys[0]).any(), likely=False), k.loop(end, start=first) as i:
                key = self._key((row + i).load())
                with k.when(key < heap.keys[0]):
                    heap.sink((key, i), 0, kept)
        with k.loop(kept, start=1) as i:
            last = heap[size := kept - i]
            heap[size] = heap[0]
            heap.sink(last, 0, size)

    def emit(self, k: Builder) -> None:
        arguments, task, _ = add_task_parameters(k)
        call: SortCall[Value] = read_record(SortCall, arguments)
        first, keys = task * call.task_rows, Pointer(call.keys, i64) + task * call.kept
        with k.loop((first + call.task_rows).at_most(call.rows), start=first, name="row") as number:
            row = Pointer(call.source, self.scalar) + number * call.cols
            indices = Pointer(call.indices, i64) + number * call.kept
            self._select(k, _Heap(k, keys, indices), row, call)
            values = Pointer(call.values, self.scalar) + number * call.kept
            with k.loop(call.kept) as i:
                (values + i).store((row + indices[i]).load())
