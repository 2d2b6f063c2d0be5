"""Resizing, one axis at a time. Each new element is a weighted sum of a few old ones."""

from collections.abc import Callable, Mapping

from blockwright.program.build.builder import GraphBuilder
from blockwright.program.build.elementwise import clamp
from blockwright.program.build.indexing import arange_on, look_up
from blockwright.program.graph import Value

CUBIC_SHARPNESS = -0.75


def _cubic(g: GraphBuilder, distance: Value, a: float, *, is_near: bool) -> Value:
    """Keys' kernel, for a distance up to 1, or else from 1 to 2."""
    first, *coefficients = (a + 2, -a - 3, 0, 1) if is_near else (a, -5 * a, 8 * a, -4 * a)
    weight = g.as_value(float(first))
    for coefficient in coefficients:
        weight = g.apply("add", g.apply("mul", weight, distance), coefficient)
    return weight


def _weigh_taps(g: GraphBuilder, part: Value, method: str, sharpness: float) -> dict[int, Value]:
    """By each tap's offset from the element that a position lies `part` beyond."""
    if method == "linear":
        return {0: g.apply("sub", 1, part), 1: part}
    distances = {offset: g.apply("abs", g.apply("sub", part, offset)) for offset in (-1, 0, 1, 2)}
    return {n: _cubic(g, far, sharpness, is_near=n in (0, 1)) for n, far in distances.items()}


def _resize_axis(
    g: GraphBuilder,
    x: Value,
    axis: int,
    positions: Value,
    weigh: Callable[[Value], dict[int, Value]] | None,
    drops_outside: bool,
) -> Value:
    earlier = [arange_on(g, size, axis - number) for number, size in enumerate(x.shape[:axis])]
    below = g.apply("floor", positions)

    def index_at(offset: int) -> tuple[Value, Value]:
        wanted = g.apply("add", g.cast(below, "int64"), offset)
        return wanted, clamp(g, wanted, 0, x.shape[axis] - 1)

    def read(offset: int) -> Value:
        return look_up(g, x, [*earlier, index_at(offset)[1]], wraps=False)

    if weigh is None:
        return read(0)
    weights = weigh(g.apply("sub", positions, below))
    if drops_outside:
        weights = {
            n: g.apply("where", g.apply("equal", *index_at(n)), w, 0) for n, w in weights.items()
        }
        total = g.combine("add", list(weights.values()))
        weights = {offset: g.apply("div", weight, total) for offset, weight in weights.items()}
    shape = *positions.shape, *[1] * (x.type.rank - axis - 1)
    terms = [g.apply("mul", read(offset), g.reshape(w, shape)) for offset, w in weights.items()]
    return g.combine("add", terms)


def resize(
    g: GraphBuilder,
    x: Value,
    positions: Mapping[int, Value],
    method: str,
    sharpness: float = CUBIC_SHARPNESS,
    *,
    drops_outside: bool = False,
) -> Value:
    """`positions` says, for some axes, where each new element lies among the old ones.

    `method` is "floor", "linear" or "cubic". Taps beyond an edge repeat it, or are dropped.
    """
    # With an image's channels last, as convolutions leave them, each lookup copies a whole pixel.
    moves_channels = x.type.rank > 2 and 1 not in positions
    weigh = None if method == "floor" else lambda part: _weigh_taps(g, part, method, sharpness)
    x = g.move_axis(x, 1, -1) if moves_channels else x
    for axis in sorted(positions, reverse=True):
        moved = axis - (moves_channels and axis > 1)
        x = _resize_axis(g, x, moved, positions[axis], weigh, drops_outside)
    return g.move_axis(x, -1, 1) if moves_channels else x
