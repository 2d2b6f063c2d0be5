"""Running a stream of items in batches, in order and in bounded memory.

Items are read a window at a time and sorted by length within it. The next window is already
running while the results of one are handed out.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from blockwright.core.errors import LayerError
from blockwright.program.definition import Definition
from blockwright.runtime import arguments
from blockwright.runtime.futures import ProgramFuture
from blockwright.runtime.text import Tokenizer, as_texts, is_text, pad_to_length

_BATCHES_IN_A_WINDOW = 16
_WINDOW_BYTES = 64 << 20  # of inputs and outputs
_MOST_PADDING = 1.5  # a batch's longest item against its shortest, give or take a few tokens


@dataclass(eq=False)
class _Item:
    number: int
    arrays: list[np.ndarray]
    """With a batch axis."""
    is_bare: bool
    """It came without one, and so its results have none."""
    result_shapes: list[tuple[int, ...]]
    future: ProgramFuture | None = None
    first_row: int = 0

    @property
    def rows(self) -> int:
        return len(self.arrays[0])


def _numbered(error: Exception, number: int) -> Exception:
    if isinstance(error, LayerError):
        error = LayerError(error.layer, f"{error.cause}, in item {number}")
    elif type(error) in (ValueError, TypeError):
        error = type(error)(f"item {number}: {error}")
    return error


class Mapper:
    def __init__(
        self,
        definition: Definition,
        submit: Callable[..., ProgramFuture],
        tokenizer: Callable[[], Tokenizer],
        batch_size: int,
        before: int,
    ) -> None:
        self._definition, self._submit, self._tokenizer = definition, submit, tokenizer
        self._batches = definition.notes.batches
        self._batch_size = batch_size if self._batches else 1
        self._fills = [definition.notes.padding.get(name) for name in definition.input_names]
        self._result_types = lru_cache(1024)(self._types_for)
        self._read = before

    def _types_for(self, shapes: tuple[tuple[int, ...], ...]) -> list[Any]:
        try:
            sizes = self._definition.sizes_for(shapes)
        except ValueError as error:
            raise arguments.signature_error(ValueError, error, self._definition) from None
        return [own.type.bound(sizes) for own in self._definition.graph.outputs]

    def _given(self, item: Any) -> list[Any]:
        definition = self._definition
        if is_text(item):
            parts = as_texts(item)
            if len(parts) > 2:
                raise ValueError(f"it holds {len(parts)} texts, but an item is one, or a pair")
            return self._tokenizer().one(*parts)
        if isinstance(item, Mapping):  # other keys, such as a label, are not the program's
            named = {name: item[name] for name in definition.input_names if name in item}
            return arguments.order_arguments(definition, (), named or item)
        if definition.tokenizer is not None and (item is None or isinstance(item, float)):
            raise TypeError(f"it is {item}, and not a text")
        count = len(definition.input_names)
        # A DataLoader turns a tuple into a list.
        is_listed = isinstance(item, list) and (
            count > 1 or all(hasattr(own, "detach") for own in item)
        )
        return arguments.order_arguments(
            definition, item if isinstance(item, tuple) or is_listed else [item], {}
        )

    def _item(self, given: Any) -> tuple[_Item, int]:
        """With its bytes."""
        arrays = arguments.as_arrays(self._definition, self._given(given))
        ranks = [own.type.rank for own in self._definition.graph.inputs]
        is_bare = [own.ndim + 1 for own in arrays] == ranks and bool(ranks)
        # Copied, since an iterator may fill one array again and again.
        arrays = [np.array(own[None] if is_bare else own) for own in arrays]
        types = self._result_types(tuple(own.shape for own in arrays))
        size = sum(own.nbytes for own in (*arrays, *types))
        return _Item(self._read, arrays, is_bare, [own.dims for own in types]), size

    def _window(self, items: Iterator[Any]) -> tuple[list[_Item], Exception | None]:
        """The next items, already submitted, and whatever ended the stream after them."""
        window: list[_Item] = []
        size, end = 0, None
        while len(window) < _BATCHES_IN_A_WINDOW * self._batch_size and size < _WINDOW_BYTES:
            try:
                given = next(items)
            except Exception as error:
                end = error
                break
            self._read += 1
            try:
                item, own_size = self._item(given)
            except (ValueError, TypeError) as error:
                end = _numbered(error, self._read)
                break
            window.append(item)
            size += own_size
        for batch in self._grouped(window):
            self._start(batch)
        return window, end

    def _length(self, item: _Item) -> int:
        pairs = zip(item.arrays, self._fills, strict=True)
        return max((own.shape[1] for own, fill in pairs if fill is not None), default=0)

    def _grouped(self, window: list[_Item]) -> list[list[_Item]]:
        if not self._batches:
            return [[item] for item in window]
        alike: dict[object, list[list[_Item]]] = defaultdict(list)
        for item in sorted(window, key=self._length):
            pairs = zip(item.arrays, self._fills, strict=True)
            batches = alike[tuple(own.shape[1 if fill is None else 2 :] for own, fill in pairs)]
            if (
                not batches
                or sum(own.rows for own in batches[-1]) + item.rows > self._batch_size
                or self._length(item) > _MOST_PADDING * self._length(batches[-1][0]) + 4
            ):
                batches.append([])
            batches[-1].append(item)
        batches = [batch for own in alike.values() for batch in own]
        return sorted(batches, key=lambda batch: min(item.number for item in batch))

    def _start(self, batch: list[_Item]) -> None:
        arrays = batch[0].arrays
        if len(batch) > 1:
            length, columns = (
                max(map(self._length, batch)),
                zip(*(own.arrays for own in batch), strict=True),
            )
            arrays = [
                np.concatenate(
                    [own if fill is None else pad_to_length(own, length, fill, 1) for own in column]
                )
                for column, fill in zip(columns, self._fills, strict=True)
            ]
        future, row = self._submit(*arrays), 0
        for item in batch:
            item.future, item.first_row = future, row
            row += item.rows if len(batch) > 1 else 0

    def _result(self, item: _Item) -> dict[str, np.ndarray]:
        assert item.future is not None
        if item.future.exception() is not None:
            self._start([item])  # alone, since the fault may be another's
        try:
            outputs = item.future.result()
        except Exception as error:
            raise _numbered(error, item.number) from None
        results = {}
        for (name, whole), shape in zip(outputs.items(), item.result_shapes, strict=True):
            own = whole[item.first_row :][tuple(map(slice, shape))] if self._batches else whole
            results[name] = np.array(own[0] if item.is_bare and shape[:1] == (1,) else own)
        item.future = None
        return results

    def run(self, items: Iterator[Any]) -> Iterator[dict[str, np.ndarray]]:
        current, end = self._window(items)
        following: list[_Item] = []
        try:
            while current:
                following, end = self._window(items) if end is None else ([], end)
                yield from map(self._result, current)
                current = following
        finally:
            for item in current + following:
                if item.future is not None:
                    item.future.cancel()
        if end is not None and not isinstance(end, StopIteration):
            raise end
