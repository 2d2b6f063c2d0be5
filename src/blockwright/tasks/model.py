"""What a task needs of a model, which is a program, or a PyTorch module that is being pruned."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from blockwright.program.notes import Notes
from blockwright.runtime.generating.scheduler import Scheduler
from blockwright.runtime.text import Tokenizer

Outputs = dict[str, np.ndarray]
Key = TypeVar("Key")


class Model(ABC):
    notes: Notes
    program: Any = None
    """The `Program`, if it is one."""

    @abstractmethod
    def map(
        self, items: Iterable[Any], *, prompt: str | None = None, batch_size: int | None = None
    ) -> Iterator[Outputs]:
        """As `Program.map`, which here takes a `Picture` too. `prompt` replaces the default."""

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @property
    @abstractmethod
    def max_tokens(self) -> int: ...

    @property
    def start_ids(self) -> list[int]:
        return self.tokenizer.start_ids

    def plain_ids(self, text: str) -> list[int]:
        return self.tokenizer.whole_ids(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    @property
    def scheduler(self) -> Scheduler:
        raise ValueError("only an exported file can generate")

    def check_still_wanted(self) -> None:  # noqa: B027
        """Long work calls this now and then. It raises if whoever asked has gone."""

    def answer(self, outputs: Outputs) -> dict[str, Any]:
        """As `Program.answer`, but empty for the outputs of several items."""
        return {}

    def first_outputs(self, items: Iterable[Any], **options: Any) -> Iterator[np.ndarray]:
        return (first_output(outputs) for outputs in self.map(items, **options))

    def map_groups(
        self, groups: Iterable[tuple[Key, Sequence[Any]]], batch_size: int | None = None
    ) -> Iterator[tuple[Key, list[Outputs]]]:
        """Each group's key, with its items' outputs. Batches are filled across the groups."""
        waiting: deque[tuple[Key, int]] = deque()
        ready: deque[Outputs] = deque()

        def read_items() -> Iterator[Any]:
            for key, items in groups:
                waiting.append((key, len(items)))
                yield from items

        def take_finished() -> Iterator[tuple[Key, list[Outputs]]]:
            while waiting and waiting[0][1] <= len(ready):
                key, count = waiting.popleft()
                yield key, [ready.popleft() for _ in range(count)]

        for outputs in self.map(read_items(), batch_size=batch_size):
            ready.append(outputs)
            yield from take_finished()
        yield from take_finished()


def first_output(outputs: Outputs) -> np.ndarray:
    return next(iter(outputs.values()))
