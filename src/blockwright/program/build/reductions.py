"""Reductions, running sums and softmax, along any axes.

A reduction's result has the other axes and then one of length 1, so one reshape either drops the
reduced axes or keeps them. A dtype narrower than int32 is reduced in int32, and comes out as that.
"""

import math
from collections.abc import Sequence

from blockwright.program.build.builder import GraphBuilder
from blockwright.program.build.elementwise import is_nan
from blockwright.program.graph import NUMBERS, Value
from blockwright.program.operators import CumSum, Iota, Reduce, Sort
from blockwright.program.sizes import Size, product

Axes = int | Sequence[int] | None
"""None, or an empty sequence, stands for all."""


def as_rows(g: GraphBuilder, x: Value, axes: Axes) -> Value:
    """`x` with these axes merged into a last one, which is what the operators reduce."""
    rank, axes = x.type.rank, [axes] if isinstance(axes, int) else axes
    merged = sorted({axis % rank for axis in axes}) if axes and rank else list(range(rank))
    kept = [axis for axis in range(rank) if axis not in merged]
    x = g.transpose(x if x.dtype in NUMBERS else g.cast(x, "int32"), kept + merged)
    return g.reshape(x, (*x.shape[: len(kept)], product(x.shape[len(kept) :])))


def centre_rows(g: GraphBuilder, rows: Value) -> Value:
    return g.apply("sub", rows, g.add(Reduce("mean"), rows))


def reduce(g: GraphBuilder, function: str, x: Value, axes: Axes) -> Value:
    """`function` is "sum", "mean", "product", "max" or "min"."""
    return g.add(Reduce(function), as_rows(g, x, axes))


def find_extreme(g: GraphBuilder, function: str, x: Value, axes: Axes) -> Value:
    """The index of the first "max" or "min". A NaN counts as both."""
    rows = as_rows(g, x, axes)
    is_extreme = g.apply("equal", rows, g.add(Reduce(function), rows))
    is_extreme = g.apply("or", is_extreme, is_nan(g, rows))
    return g.add(Reduce("min"), g.apply("where", is_extreme, g.add(Iota(rows.shape[-1])), 2**62))


def variance(g: GraphBuilder, x: Value, axes: Axes, correction: float) -> Value:
    """The sum of squared deviations, over their count less `correction`."""
    rows = centre_rows(g, as_rows(g, x, axes))
    count = g.apply("sub", g.as_value(rows.shape[-1], "float32"), correction)
    squares = g.add(Reduce("sum"), g.apply("mul", rows, rows))
    return g.apply("div", squares, g.apply("maximum", count, 0))


def vector_norm(g: GraphBuilder, x: Value, axes: Axes, order: float) -> Value:
    rows = as_rows(g, x, axes)
    if order == 2:
        return g.apply("sqrt", g.add(Reduce("sum"), g.apply("mul", rows, rows)))
    rows = g.apply("abs", rows)
    if order in (math.inf, -math.inf):
        return g.add(Reduce("max" if order > 0 else "min"), rows)
    if order in (0, 1):
        return g.add(Reduce("sum"), rows if order else g.cast(g.cast(rows, "bool"), "float32"))
    return g.apply("pow", g.add(Reduce("sum"), g.apply("pow", rows, order)), 1 / order)


def cumsum(g: GraphBuilder, x: Value, axis: int) -> Value:
    """With the shape and dtype of `x`."""
    if not x.shape:
        return x
    return g.cast(g.move_axis(g.add(CumSum(), as_rows(g, x, axis)), -1, axis), x.dtype)


def softmax(g: GraphBuilder, x: Value, axis: int, *, log: bool = False) -> Value:
    """With the shape of `x`."""
    rows = as_rows(g, x, axis)
    shifted = g.apply("sub", rows, g.add(Reduce("max"), rows))
    total = g.add(Reduce("sum"), weights := g.apply("exp", shifted))
    if log:
        rows = g.apply("sub", shifted, g.apply("log", total))
    else:
        rows = g.apply("mul", weights, g.apply("div", 1, total))
    return g.move_axis(rows, -1, axis) if x.shape else g.reshape(rows, ())


def sort(
    g: GraphBuilder, x: Value, axis: int, count: Size | None = None, *, descending: bool
) -> tuple[Value, Value]:
    """The first `count` elements along an axis, or all, and their indices."""
    rows = as_rows(g, x, axis)
    results = g.add_all(Sort(rows.shape[-1] if count is None else count, descending), rows)
    values, indices = (g.move_axis(y, -1, axis) if x.shape else g.reshape(y, ()) for y in results)
    return g.cast(values, x.dtype), indices
