"""Placing buffers in one arena, so that two share bytes only if they are never alive together."""

from bisect import insort
from itertools import count

from blockwright.core.integers import round_up
from blockwright.program.lower.regions import Buffer
from blockwright.program.lower.steps import Step

ALIGNMENT = 64


def find_lifetimes(steps: list[Step]) -> tuple[dict[Buffer, tuple[int, int]], dict[Buffer, Buffer]]:
    """The first and last time at which each buffer of the arena is in use.

    A result that overwrites an operand is left out, and lengthens that one's life. The second
    dictionary gives each such result the buffer whose place it has.
    """
    spans: dict[Buffer, tuple[int, int]] = {}
    offers: list[tuple[Buffer, Buffer, int, int]] = []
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
        offers.extend((*pair, start, end) for pair in step.may_overwrite.items())
        return step.buffers + inner

    for step in steps:
        visit(step)
    hosts: dict[Buffer, Buffer] = {}
    for result, operand, start, end in offers:
        host = hosts.get(operand, operand)
        if result in spans and host in spans and (spans[result][0], spans[host][1]) == (start, end):
            hosts[result], spans[host] = host, (spans[host][0], spans.pop(result)[1])
    return spans, hosts


def place_buffers(steps: list[Step]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. The lowest gap is the likeliest to be cached."""
    offsets: dict[Buffer, int] = {}
    alive: list[tuple[int, int, int]] = []
    size = 0
    lifetimes, hosts = find_lifetimes(steps)
    spans = sorted(lifetimes.items(), key=lambda span: (span[1][0], -span[0].size))
    for buffer, (first, last) in spans:
        alive = [(start, end, until) for start, end, until in alive if until >= first]
        needed, offset = round_up(buffer.size, ALIGNMENT), 0
        for start, end, _ in alive:
            if start - offset >= needed:
                break
            offset = max(offset, end)
        insort(alive, (offset, offset + needed, last))
        offsets[buffer], size = offset, max(size, offset + needed)
    return offsets | {result: offsets[host] for result, host in hosts.items()}, size
