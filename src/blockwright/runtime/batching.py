"""Running a stream of items in batches, in order and in bounded memory.

Items are read a window at a time and sorted by length within it. The next window is already
running while the results of one are handed out.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from blockwright.core.errors import LayerError
from blockwright.program.definition import Definition
from blockwright.program.notes import MASK
from blockwright.runtime import arguments
from blockwright.runtime.futures import ProgramFuture
from blockwright.runtime.text import Tokenizer, as_texts, is_text

_BATCHES_IN_A_WINDOW = 16
_WINDOW_BYTES = 64 << 20  # of inputs and outputs
_BATCH_TOKENS = 8192  # with padding; they decide the size of the workspace
_MOST_PADDING = 1.5  # a batch's longest item against its shortest, give or take a few tokens

Shapes = tuple[tuple[int, ...], ...]


class _ItemSizes(NamedTuple):
    rows: int
    length: int
    """Along the axis that can be padded, or 0."""
    fixed_shapes: Shapes
    """Of the inputs' other axes, which must be the same throughout a batch."""
    result_shapes: list[tuple[int, ...]]
    nbytes: int
    """Of its inputs and results."""


@dataclass(eq=False)
class QueuedItem:
    number: int
    arrays: list[np.ndarray]
    """Its inputs, with a batch axis."""
    is_bare: bool
    """It came without a batch axis, and so its results have none."""
    sizes: _ItemSizes
    future: ProgramFuture | None = None
    first_row: int = 0


@dataclass
class _Batch:
    items: list[QueuedItem]
    rows: int = 0
    tokens: int = 0

    def add(self, item: QueuedItem) -> None:
        self.items.append(item)
        self.rows += item.sizes.rows
        self.tokens += item.sizes.rows * item.sizes.length


class BatchLimits(NamedTuple):
    rows: int
    real_tokens: int | None = None
    """For a program that skips padding."""
    mixes_lengths: bool = False
    """Whether padding costs nothing at all. A mask for each pair of tokens still has it."""


def add_item_number(error: Exception, number: int) -> Exception:
    if isinstance(error, LayerError):
        error = LayerError(error.layer, f"{error.cause}, in item {number}")
    elif type(error) in (ValueError, TypeError):
        error = type(error)(f"item {number}: {error}")
    return error


class BatchMapper:
    def __init__(
        self,
        definition: Definition,
        submit: Callable[..., ProgramFuture],
        tokenizer: Callable[[], Tokenizer],
        limits: BatchLimits,
        items_before: int,
    ) -> None:
        self._definition, self._submit, self._tokenizer = definition, submit, tokenizer
        self._can_batch = definition.notes.batches
        self.batch_size = limits.rows if self._can_batch else 1
        self.most_tokens = limits.real_tokens
        self._mixes_lengths = limits.mixes_lengths
        # Where sorting gains little, a short first window sets the threads to work sooner.
        sorting_pays = definition.notes.preprocessing is None and not limits.mixes_lengths
        self._window_batches = _BATCHES_IN_A_WINDOW if sorting_pays else 1
        self._fills = [definition.notes.padding.get(name) for name in definition.input_names]
        self._mask = (
            definition.input_names.index(MASK) if MASK in definition.notes.padding else None
        )
        self._ranks = [value.type.rank for value in definition.graph.inputs]
        self._sizes_of = lru_cache(1024)(self._measure_item)
        self._items_read = items_before

    def _measure_item(self, shapes: Shapes) -> _ItemSizes:
        try:
            sizes, graph = self._definition.sizes_for(shapes), self._definition.graph
        except ValueError as error:
            raise arguments.signature_error(ValueError, error, self._definition) from None
        types = [value.type.bind_sizes(sizes) for value in graph.inputs + graph.outputs]
        pairs = zip(shapes, self._fills, strict=True)
        length = max((shape[1] for shape, fill in pairs if fill is not None), default=0)
        pairs = zip(shapes, self._fills, strict=True)
        return _ItemSizes(
            shapes[0][0] if self._can_batch else 1,
            length,
            tuple(shape[1 if fill is None else 2 :] for shape, fill in pairs),
            [result_type.dims for result_type in types[len(shapes) :]],
            sum(value_type.nbytes for value_type in types),
        )

    def _order_inputs(self, item: Any) -> list[Any]:
        definition = self._definition
        if is_text(item):
            parts = as_texts(item)
            if len(parts) > 2:
                raise ValueError(f"it holds {len(parts)} texts, but an item is one, or a pair")
            return self._tokenizer().encode(*parts)
        if isinstance(item, Mapping):
            return arguments.order_record(definition, item)
        if definition.tokenizer is not None and (item is None or isinstance(item, float)):
            raise TypeError(f"it is {item}, and not a text")
        count = len(definition.input_names)
        # A DataLoader turns a tuple into a list.
        is_listed = isinstance(item, list) and (
            count > 1 or all(hasattr(part, "detach") for part in item)
        )
        return arguments.order_arguments(
            definition, item if isinstance(item, tuple) or is_listed else [item], {}
        )

    def prepare_item(self, given: Any) -> QueuedItem:
        arrays = arguments.as_arrays(self._definition, self._order_inputs(given))
        is_bare = [array.ndim + 1 for array in arrays] == self._ranks and bool(arrays)
        # Copied, since an iterator may fill one array again and again.
        arrays = [(array[None] if is_bare else array).copy() for array in arrays]
        sizes = self._sizes_of(tuple(array.shape for array in arrays))
        return QueuedItem(self._items_read, arrays, is_bare, sizes)

    def _start_window(self, items: Iterator[Any]) -> tuple[list[QueuedItem], Exception | None]:
        """The next items, already submitted, and whatever ended the stream after them."""
        window: list[QueuedItem] = []
        size, end = 0, None
        most_items = self._window_batches * self.batch_size
        self._window_batches = min(2 * self._window_batches, _BATCHES_IN_A_WINDOW)
        while len(window) < most_items and size < _WINDOW_BYTES:
            try:
                given = next(items)
            except Exception as error:
                end = error
                break
            self._items_read += 1
            try:
                item = self.prepare_item(given)
            except (ValueError, TypeError) as error:
                end = add_item_number(error, self._items_read)
                break
            window.append(item)
            size += item.sizes.nbytes
        for batch in self.group_into_batches(window):
            self.submit_batch(batch)
        return window, end

    def _most_rows(self, longest: QueuedItem) -> int:
        is_tokenized = self._definition.tokenizer is not None and longest.arrays[0].ndim > 1
        length = longest.arrays[0].shape[1] if is_tokenized else longest.sizes.length
        return min(self.batch_size, _BATCH_TOKENS // length) if length else self.batch_size

    def _has_room(self, batch: _Batch, longest: QueuedItem) -> bool:
        rows, length = longest.sizes[:2]
        if batch.rows + rows > self._most_rows(longest):
            return False
        if self.most_tokens and batch.tokens + rows * length > self.most_tokens:
            return False
        return self._mixes_lengths or length <= _MOST_PADDING * batch.items[0].sizes.length + 4

    def group_into_batches(self, window: list[QueuedItem]) -> list[list[QueuedItem]]:
        if not self._can_batch:
            return [[item] for item in window]
        by_shape: dict[Shapes, list[_Batch]] = defaultdict(list)
        for item in sorted(window, key=lambda item: item.sizes.length):
            batches = by_shape[item.sizes.fixed_shapes]
            if not batches or not self._has_room(batches[-1], item):
                batches.append(_Batch([]))
            batches[-1].add(item)
        groups = [batch.items for batches in by_shape.values() for batch in batches]
        return sorted(groups, key=lambda group: min(item.number for item in group))

    def submit_batch(self, batch: list[QueuedItem]) -> ProgramFuture:
        """Its items are sorted by length."""
        rows = 0
        for item in batch:
            item.first_row, rows = rows, rows + item.sizes.rows
        arrays = list(batch[-1].arrays)
        for index, fill in enumerate(self._fills if len(batch) > 1 else ()):
            joined = np.full((rows, *arrays[index].shape[1:]), fill or 0, arrays[index].dtype)
            for item in batch:
                part, place = item.arrays[index], joined[item.first_row :][: item.sizes.rows]
                (place if fill is None else place[:, : item.sizes.length])[...] = part
            arrays[index] = joined
        tokens = sum(item.sizes.rows * item.sizes.length for item in batch)
        came_padded = self._mask is not None and np.count_nonzero(arrays[self._mask]) < tokens
        future = self._submit(arrays, keeps_padding=came_padded)
        for item in batch:
            item.future = future
        return future

    def _take_result(self, item: QueuedItem) -> dict[str, np.ndarray]:
        assert item.future is not None
        if item.future.exception() is not None:
            self.submit_batch([item])  # alone, since the fault may be another's
        try:
            outputs = item.future.result()
        except Exception as error:
            raise add_item_number(error, item.number) from None
        return self.cut_result(item, outputs)

    def cut_result(
        self, item: QueuedItem, outputs: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """The item's own part of its batch's outputs."""
        results = {}
        for (name, output), shape in zip(outputs.items(), item.sizes.result_shapes, strict=True):
            rows = output[item.first_row :][tuple(map(slice, shape))] if self._can_batch else output
            results[name] = np.array(rows[0] if item.is_bare and shape[:1] == (1,) else rows)
        item.future = None
        return results

    def run(self, items: Iterator[Any]) -> Iterator[dict[str, np.ndarray]]:
        current, end = self._start_window(items)
        following: list[QueuedItem] = []
        try:
            while current:
                following, end = self._start_window(items) if end is None else ([], end)
                yield from map(self._take_result, current)
                current = following
        finally:
            for item in current + following:
                if item.future is not None:
                    item.future.cancel()
        if end is not None and not isinstance(end, StopIteration):
            raise end
