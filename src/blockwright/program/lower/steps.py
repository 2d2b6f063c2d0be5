"""A kernel call whose addresses are still to be filled in."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from blockwright.jit.team import Header
from blockwright.program.lower.regions import Buffer, Region


class Own(enum.Enum):
    """Addresses that belong to the step, or to its request."""

    SCRATCH = enum.auto()
    STEP = enum.auto()
    REQUEST = enum.auto()


Word = int | Region | Own


class Label(NamedTuple):
    """What profiles and errors say of a step."""

    operator: str
    layer: str
    explain: Callable[[int], str] | None = None
    """Turns a failure's detail into its cause."""


@dataclass(eq=False)
class Step:
    label: Label
    call: Sequence[Word]
    needs: list[Step]
    buffers: list[Buffer]
    cost: int
    """Its time on one thread, counted in multiplications."""
    scratch_bytes: int = 0
    streams: list[list[Step]] = field(default_factory=list)
    side_by_side: bool = False
    """Whether its streams run at once."""

    @property
    def threads(self) -> int:
        threads = self.call[Header._fields.index("threads")]
        assert isinstance(threads, int)
        return threads
