"""Placing buffers in one arena, so that two share bytes only if they are never alive together."""

from bisect import insort
from itertools import count

from blockwright.core.integers import round_up
from blockwright.program.lower.regions import Buffer
from blockwright.program.lower.steps import Step

ALIGNMENT = 64


def find_lifetimes(steps: list[Step]) -> dict[Buffer, tuple[int, int]]:
    """The first and last time at which each buffer of the arena is in use."""
    spans: dict[Buffer, tuple[int, int]] = {}
    clock = count()

    def visit(step: Step) -> list[Buffer]:
        start = next(clock)
        inner = [
            buffer
            for stream in step.streams
            for inner_step in stream
            for buffer in visit(inner_step)
        ]
        end = next(clock)
        # What a body is given stays alive throughout, since a loop comes back to it.
        for buffer in step.buffers + inner * step.side_by_side:
            if buffer.is_in_arena:
                first, last = spans.get(buffer, (start, end))
                spans[buffer] = min(first, start), max(last, end)
        return step.buffers + inner

    for step in steps:
        visit(step)
    return spans


def place_buffers(steps: list[Step]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. The lowest gap is the likeliest to be cached."""
    offsets: dict[Buffer, int] = {}
    alive: list[tuple[int, int, int]] = []
    size = 0
    spans = sorted(find_lifetimes(steps).items(), key=lambda span: (span[1][0], -span[0].size))
    for buffer, (first, last) in spans:
        alive = [(start, end, until) for start, end, until in alive if until >= first]
        needed, offset = round_up(buffer.size, ALIGNMENT), 0
        for start, end, _ in alive:
            if start - offset >= needed:
                break
            offset = max(offset, end)
        insort(alive, (offset, offset + needed, last))
        offsets[buffer], size = offset, max(size, offset + needed)
    return offsets, size
