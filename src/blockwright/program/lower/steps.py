"""A step: one kernel call of a program, with what it waits for and the buffers that it uses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from blockwright.jit.call import Call
from blockwright.program.lower.regions import Buffer


class Label(NamedTuple):
    """What profiles and errors say of a step."""

    operator: str
    layer: str
    explain: Callable[[int], str] | None = None
    """Turns a failure's detail into its cause."""


@dataclass(eq=False)
class Step:
    label: Label
    call: Call
    needs: list[Step]
    buffers: list[Buffer]
    cost: int
    """Its time on one thread, counted in multiplications."""
    streams: list[list[Step]] = field(default_factory=list)
    side_by_side: bool = False
    """Whether its streams run at once."""
    runs_python: bool = False
    may_overwrite: dict[Buffer, Buffer] = field(default_factory=dict)
    """For a result, an operand of its size, whose place it can take if nothing else needs that."""

    @property
    def needs_gil(self) -> bool:
        return self.runs_python or any(step.needs_gil for steps in self.streams for step in steps)
