"""Slices, joins, repeats, padding and ranges."""

from collections.abc import Sequence

from blockwright.program import sizes
from blockwright.program.build.builder import GraphBuilder, Operand
from blockwright.program.build.elementwise import clamp
from blockwright.program.build.indexing import take
from blockwright.program.graph import Value
from blockwright.program.operators import Concat, Iota, Pad
from blockwright.program.sizes import Size


def resolve_bound(bound: Size, size: Size) -> Size:
    """A slice's start or end as Python takes it: from the end if negative, and from 0 to `size`."""
    if isinstance(bound, int) and bound >= 2**62:
        return size
    if sizes.is_never_negative(-1 - bound):
        bound = sizes.call("max", bound + size, 0)
    elif not sizes.is_never_negative(bound):  # its sign depends on the sizes
        is_negative = -sizes.call("max", sizes.call("min", bound, 0), -1)
        bound = sizes.call("max", bound + size * is_negative, 0)
    return sizes.call("min", bound, size)


def flip(g: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if x.shape else ():
        x = g.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def concat(g: GraphBuilder, parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else g.add(Concat(axis % parts[0].type.rank), *parts)


def tile(g: GraphBuilder, x: Value, counts: Sequence[Size]) -> Value:
    """Repeat the whole of `x` along each axis. Further counts add leading axes."""
    x = g.reshape(x, (1,) * (len(counts) - x.type.rank) + x.shape)
    for axis, count in enumerate(counts):
        before, (size, *after) = x.shape[:axis], x.shape[axis:]
        copies = g.expand(g.reshape(x, (*before, 1, size, *after)), (*before, count, size, *after))
        x = g.reshape(copies, (*before, count * size, *after))
    return x


def assign_slice(
    g: GraphBuilder, x: Value, part: Value, axis: int, start: Size, step: int = 1
) -> Value:
    """`x` with `part` in place of the slice that begins at `start`, which is not negative."""
    axis, size, count = axis % x.type.rank, x.shape[axis], part.shape[axis]
    if step == 1:
        end = start + count
        parts = g.slice(x, axis, 0, start), part, g.slice(x, axis, end, size - end)
        return concat(g, [piece for piece in parts if piece.shape[axis] != 0] or [x], axis)
    distance = g.apply("sub", g.add(Iota(size)), g.as_value(start))
    source = clamp(g, g.apply("floor_div", distance, step), 0, count - 1)
    is_assigned = g.apply("equal", g.apply("mul", source, step), distance)
    is_assigned = g.reshape(is_assigned, (size, *[1] * (x.type.rank - axis - 1)))
    return g.apply("where", is_assigned, take(g, part, {axis: source}, wraps=False), x)


def pad(
    g: GraphBuilder, x: Value, before: Sequence[Size], after: Sequence[Size], fill: Operand = 0
) -> Value:
    """Each axis has a margin before and after it, and none is negative."""
    if all(margin == 0 for margin in (*before, *after)):
        return x
    return g.add(Pad(tuple(before), tuple(after)), x, g.as_value(fill, x.dtype))


def pad_or_crop(
    g: GraphBuilder, x: Value, before: Sequence[Size], after: Sequence[Size], fill: Operand = 0
) -> Value:
    """As `pad`, but a negative margin removes elements."""
    for axis, margins in enumerate(zip(before, after, strict=True)):
        cuts = [-sizes.call("min", margin, 0) for margin in margins]
        x = g.slice(x, axis, cuts[0], x.shape[axis] - sum(cuts))
    before, after = ([sizes.call("max", margin, 0) for margin in side] for side in (before, after))
    return pad(g, x, before, after, fill)


def arange(g: GraphBuilder, start: Operand, count: Size, step: Operand, dtype: str) -> Value:
    wide = "float32" if dtype == "float32" else "int64"
    offsets = g.apply("mul", g.cast(g.add(Iota(count)), wide), g.as_value(step, wide))
    return g.cast(g.apply("add", offsets, g.as_value(start, wide)), dtype)
