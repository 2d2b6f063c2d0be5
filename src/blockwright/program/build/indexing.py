"""Indexing by computed integers, as one lookup or one update of rows.

An index out of range fails a request. With `wraps`, a negative index counts from the end.
"""

import math
from collections.abc import Mapping, Sequence

from blockwright.program.build.builder import GraphBuilder, UnsupportedError
from blockwright.program.build.simplify import is_arange
from blockwright.program.graph import NUMBERS, Value
from blockwright.program.operators import Concat, CumSum, Gather, Iota, Scatter
from blockwright.program.sizes import Shape, Size, product


def _join_indices(g: GraphBuilder, shape: Shape, indices: Sequence[Value], wraps: bool) -> Value:
    """One index into the first axes of `shape`, when those are flattened."""

    def check_range(index: Value, size: Size) -> Value:
        if is_arange(index) and product(index.shape) == size:
            return index
        # Looking an index up among the valid ones checks it, before it can spill into the next.
        return g.add(Gather(wraps), g.add(Iota(size)), index, None)

    row = check_range(indices[0], shape[0])
    for index, size in zip(indices[1:], shape[1:], strict=False):
        row = g.apply("add", g.apply("mul", row, g.as_value(size)), check_range(index, size))
    return row


def _as_table(g: GraphBuilder, x: Value, axes: int) -> Value:
    return g.reshape(x, (product(x.shape[:axes]), *x.shape[axes:]))


def arange_on(g: GraphBuilder, size: Size, later_axes: int) -> Value:
    return g.reshape(g.add(Iota(size)), [size, *[1] * later_axes])


def look_up(g: GraphBuilder, x: Value, indices: Sequence[Value], *, wraps: bool) -> Value:
    """`x` at an index for each of its first axes. The indices broadcast."""
    if len(indices) == 1:
        return g.add(Gather(wraps), x, indices[0], None)
    row = _join_indices(g, x.shape, indices, wraps)
    return g.add(Gather(), _as_table(g, x, len(indices)), row, None)


def update(
    g: GraphBuilder,
    x: Value,
    indices: Sequence[Value],
    updates: Value,
    combine: str | None = None,
    *,
    wraps: bool,
) -> Value:
    """`x` with `updates` where `look_up` would read. They broadcast. `combine` is `Scatter`'s."""
    row = g.cast(indices[0], "int64")
    if len(indices) > 1:
        row, wraps = _join_indices(g, x.shape, indices, wraps), False
    wide = x.dtype if x.dtype in NUMBERS else "int32"
    table = g.cast(_as_table(g, x, len(indices)), wide)
    rows = g.expand(g.cast(g.cast(updates, x.dtype), wide), row.shape + table.shape[1:])
    return g.reshape(g.cast(g.add(Scatter(combine, wraps), table, row, rows), x.dtype), x.shape)


def _split_axes(x: Value, indices: Mapping[int, Value]) -> tuple[list[int], list[int], int]:
    """The indexed axes, the others, and how many of those stay before the indices' own axes."""
    if any(index.dtype in ("bool", "uint8") for index in indices.values()):
        raise UnsupportedError("a size depends on the data")
    indexed = [axis % x.type.rank for axis in indices]
    others = [axis for axis in range(x.type.rank) if axis not in indexed]
    # Indices that stand together leave their axes in that place.
    return indexed, others, min(indexed) if max(indexed) - min(indexed) < len(indexed) else 0


def put(
    g: GraphBuilder, x: Value, indices: Mapping[int, Value], updates: Value, combine: str | None
) -> Value:
    """`x` with `updates` where `take` would read."""
    indexed, others, before = _split_axes(x, indices)
    new = max(index.type.rank for index in indices.values())
    axes = list(range(new + len(others)))
    updates = g.reshape(updates, ((1,) * len(axes) + updates.shape)[updates.type.rank :])
    updates = g.transpose(
        updates, axes[before : before + new] + axes[:before] + axes[before + new :]
    )
    order = indexed + others
    y = update(g, g.transpose(x, order), list(indices.values()), updates, combine, wraps=True)
    return g.transpose(y, [order.index(axis) for axis in range(len(order))])


def take(g: GraphBuilder, x: Value, indices: Mapping[int, Value], *, wraps: bool) -> Value:
    """NumPy's advanced indexing. `indices` has the index of some axes, in the axes' order."""
    indexed, others, before = _split_axes(x, indices)
    result = look_up(g, g.transpose(x, indexed + others), list(indices.values()), wraps=wraps)
    axes, new = list(range(result.type.rank)), result.type.rank - len(others)
    return g.transpose(result, axes[new : new + before] + axes[:new] + axes[new + before :])


def _along_axis(g: GraphBuilder, axis: int, index: Value) -> list[Value]:
    indices = [arange_on(g, size, index.type.rank - i - 1) for i, size in enumerate(index.shape)]
    indices[axis] = index
    return indices


def take_along_axis(g: GraphBuilder, x: Value, axis: int, index: Value, *, wraps: bool) -> Value:
    """One element of `x` for each of `index`, which has as many axes."""
    return look_up(g, x, _along_axis(g, axis, index), wraps=wraps)


def put_along_axis(
    g: GraphBuilder,
    x: Value,
    axis: int,
    index: Value,
    updates: Value,
    combine: str | None = None,
    *,
    wraps: bool,
) -> Value:
    """`x` with `updates` where `take_along_axis` would read. Any beyond the index are left out."""
    for number, size in enumerate(index.shape if updates.shape else ()):
        updates = g.slice(updates, number, 0, size)
    return update(g, x, _along_axis(g, axis, index), updates, combine, wraps=wraps)


def pool_bags(
    g: GraphBuilder, rows: Value, offsets: Value, bags: Size, function: str, counts: Value | None
) -> Value:
    """The "sum", "mean" or "max" of the runs of rows that begin at `offsets`.

    `counts` says which rows count, if not all do. An empty bag gives zeros.
    """
    (length, width), one = rows.shape, g.as_value(1)
    # An offset below the one before it is made an index out of range.
    offsets = g.cast(offsets, "int64")
    before = g.add(Concat(0), g.expand(g.as_value(0), (1,)), offsets)
    rises = g.apply("less_equal", g.slice(before, 0, 0, offsets.shape[0]), offsets)
    offsets = g.apply("where", rises, offsets, g.as_value(-1))
    starts = update(g, g.expand(g.as_value(0), (length + 1,)), [offsets], one, "add", wraps=False)
    # The rows that do not count go to one more bag, as do any after a closing offset.
    bag = g.apply("sub", g.add(CumSum(), g.slice(starts, 0, 0, length)), 1)
    bag = bag if counts is None else g.apply("where", counts, bag, g.as_value(bags))

    def gather_into_bags(start: float, updates: Value, size: Size, combine: str) -> Value:
        table = g.expand(g.as_value(start), (bags + 1, size))
        return g.slice(update(g, table, [bag], updates, combine, wraps=False), 0, 0, bags)

    sizes = gather_into_bags(0.0, one, 1, "add")
    if function == "max":
        largest = gather_into_bags(-math.inf, rows, width, "maximum")
        return g.apply("where", g.apply("equal", sizes, 0), 0, largest)
    sums = gather_into_bags(0.0, rows, width, "add")
    return g.apply("div", sums, g.apply("maximum", sizes, 1)) if function == "mean" else sums


def put_where(
    g: GraphBuilder, x: Value, axis: int, mask: Value, number: Value, *, accumulate: bool = False
) -> Value:
    """`x` with one number put, or added, where `mask` holds. The mask's first axis is `axis`."""
    mask = g.reshape(mask, (*mask.shape, *[1] * (x.type.rank - axis - mask.type.rank)))
    number = g.cast(g.reshape(number, ()), x.dtype)
    return g.apply("where", mask, g.apply("add", x, number) if accumulate else number, x)
