"""Embeddings and indexing, all as one lookup of rows."""

from collections.abc import Sequence
from typing import Any

from blockwright.exporter.symbols import UnsupportedError
from blockwright.exporter.translation import Translation, translates
from blockwright.program.build.simplify import is_arange
from blockwright.program.graph import Value
from blockwright.program.operators import Gather, Iota
from blockwright.program.sizes import Size, product


@translates("embedding")
def embedding(t: Translation, table: Value, indices: Value, *_: Any, **__: Any) -> Value:
    return t.add(Gather(), table, indices, None)


@translates("index_select")
def index_select(t: Translation, x: Value, dim: int, indices: Value) -> Value:
    if not x.shape:
        return x
    rows = t.reshape(indices, [product(indices.shape)])
    return t.move(t.add(Gather(), t.move(x, dim, 0), rows, None), 0, dim)


def _at(t: Translation, x: Value, indices: Sequence[Value], *, wraps: bool) -> Value:
    """`x` at an index for each of its first axes."""
    if len(indices) == 1:
        return t.add(Gather(wraps), x, indices[0], None)

    def checked(index: Value, size: Size) -> Value:
        if is_arange(index) and product(index.shape) == size:
            return index
        # Looking an index up among the valid ones checks it, before it can spill into the next.
        return t.add(Gather(wraps), t.add(Iota(size)), index, None)

    flat = checked(indices[0], x.shape[0])
    for index, size in zip(indices[1:], x.shape[1:], strict=False):
        flat = t.apply("add", t.apply("mul", flat, t.value(size, "int64")), checked(index, size))
    rows = t.reshape(x, (product(x.shape[: len(indices)]), *x.shape[len(indices) :]))
    return t.add(Gather(), rows, flat, None)


@translates("index", "_unsafe_index")
def index(t: Translation, x: Value, indices: Sequence[Value | None]) -> Value:
    given = {axis: own for axis, own in enumerate(indices) if own is not None}
    if any(own.dtype in ("bool", "uint8") for own in given.values()):
        raise UnsupportedError("a size depends on the data")
    others = [axis for axis in range(x.type.rank) if axis not in given]
    found = _at(t, t.transpose(x, [*given, *others]), list(given.values()), wraps=True)
    # As in NumPy, indices that stand together leave their axes in that place.
    before = min(given) if max(given) - min(given) < len(given) else 0
    new = found.type.rank - len(others)
    axes = list(range(found.type.rank))
    return t.transpose(found, axes[new : new + before] + axes[:new] + axes[new + before :])


@translates("gather")
def gather(t: Translation, x: Value, dim: int, indices: Value, **_: Any) -> Value:
    if not x.shape:
        return t.expand(x, t.shape)
    rank = x.type.rank
    places = [
        t.reshape(t.add(Iota(size)), [size, *[1] * (rank - axis - 1)])
        for axis, size in enumerate(indices.shape)
    ]
    places[dim] = indices
    return _at(t, x, places, wraps=False)


@translates("index_put")
def index_put(
    t: Translation,
    x: Value,
    indices: Sequence[Value | None],
    values: Value,
    accumulate: bool = False,
) -> Value:
    *skipped, mask = indices
    if mask is None or any(skipped) or mask.dtype != "bool" or product(values.shape) != 1:
        raise UnsupportedError("only one number can be put, where a mask says")
    after = x.type.rank - len(skipped) - mask.type.rank
    mask, value = (
        t.reshape(mask, (*mask.shape, *[1] * after)),
        t.cast(t.reshape(values, ()), x.dtype),
    )
    return t.apply("where", mask, t.apply("add", x, value) if accumulate else value, x)
