"""Indexing by computed integers, all as one lookup of rows. An index out of range fails a request.

With `wraps`, a negative index counts from the end.
"""

from collections.abc import Mapping, Sequence

from blockwright.program.build.builder import GraphBuilder, UnsupportedError
from blockwright.program.build.simplify import is_arange
from blockwright.program.graph import Value
from blockwright.program.operators import Gather, Iota
from blockwright.program.sizes import Size, product


def look_up(g: GraphBuilder, x: Value, indices: Sequence[Value], *, wraps: bool) -> Value:
    """`x` at an index for each of its first axes. The indices broadcast."""
    if len(indices) == 1:
        return g.add(Gather(wraps), x, indices[0], None)

    def check_range(index: Value, size: Size) -> Value:
        if is_arange(index) and product(index.shape) == size:
            return index
        # Looking an index up among the valid ones checks it, before it can spill into the next.
        return g.add(Gather(wraps), g.add(Iota(size)), index, None)

    row = check_range(indices[0], x.shape[0])
    for index, size in zip(indices[1:], x.shape[1:], strict=False):
        row = g.apply("add", g.apply("mul", row, g.as_value(size)), check_range(index, size))
    table = g.reshape(x, (product(x.shape[: len(indices)]), *x.shape[len(indices) :]))
    return g.add(Gather(), table, row, None)


def take(g: GraphBuilder, x: Value, indices: Mapping[int, Value], *, wraps: bool) -> Value:
    """NumPy's advanced indexing. `indices` has the index of some axes, in the axes' order."""
    if any(index.dtype in ("bool", "uint8") for index in indices.values()):
        raise UnsupportedError("a size depends on the data")
    indexed = [axis % x.type.rank for axis in indices]
    others = [axis for axis in range(x.type.rank) if axis not in indexed]
    result = look_up(g, g.transpose(x, indexed + others), list(indices.values()), wraps=wraps)
    # Indices that stand together leave their axes in that place.
    before = min(indexed) if max(indexed) - min(indexed) < len(indexed) else 0
    axes, new = list(range(result.type.rank)), result.type.rank - len(others)
    return g.transpose(result, axes[new : new + before] + axes[:new] + axes[new + before :])


def take_along_axis(g: GraphBuilder, x: Value, axis: int, index: Value, *, wraps: bool) -> Value:
    """One element of `x` for each of `index`, which has as many axes."""
    indices = [
        g.reshape(g.add(Iota(size)), [size, *[1] * (x.type.rank - number - 1)])
        for number, size in enumerate(index.shape)
    ]
    indices[axis] = index
    return look_up(g, x, indices, wraps=wraps)


def put_where(
    g: GraphBuilder, x: Value, axis: int, mask: Value, number: Value, *, accumulate: bool = False
) -> Value:
    """`x` with one number put, or added, where `mask` holds. The mask's first axis is `axis`."""
    mask = g.reshape(mask, (*mask.shape, *[1] * (x.type.rank - axis - mask.type.rank)))
    number = g.cast(g.reshape(number, ()), x.dtype)
    return g.apply("where", mask, g.apply("add", x, number) if accumulate else number, x)
