"""Gathers and scatters."""

from blockwright.importer.translation import Translation, translates
from blockwright.program.build import indexing
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.graph import Value

_COMBINERS = {"none": None, "add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}


def _combiner(reduction: str) -> str | None:
    if reduction not in _COMBINERS:
        raise UnsupportedError(f"its reduction is {reduction!r}")
    return _COMBINERS[reduction]


@translates("Gather")
def gather(t: Translation, x: Value, indices: Value, *, axis: int = 0) -> Value:
    (axis,) = t.axes(axis, x.type.rank)
    if indices.array is None or indices.array.size != 1:
        return indexing.take(t, x, {axis: indices}, wraps=True)
    # As a slice, so that the rows that are not read are never computed.
    index = indices.array.item()
    y = t.slice(x, axis, index + x.shape[axis] * (index < 0), 1)
    return t.reshape(y, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@translates("GatherElements")
def gather_elements(t: Translation, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.take_along_axis(t, x, axis, indices, wraps=True)


def _split_coordinates(t: Translation, indices: Value) -> list[Value]:
    (count,) = t.integers(indices.shape[-1], "number of indexed axes")
    return [t.reshape(t.slice(indices, -1, i, 1), indices.shape[:-1]) for i in range(count)]


@translates("GatherND")
def gather_nd(t: Translation, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    later = indices.type.rank - 2
    batches = [indexing.arange_on(t, x.shape[axis], later - axis) for axis in range(batch_dims)]
    return indexing.look_up(t, x, [*batches, *_split_coordinates(t, indices)], wraps=True)


@translates("ScatterElements")
def scatter_elements(
    t: Translation,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Value:
    return indexing.put_along_axis(t, x, axis, indices, updates, _combiner(reduction), wraps=True)


@translates("ScatterND")
def scatter_nd(
    t: Translation, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    coordinates = _split_coordinates(t, indices)
    return indexing.update(t, x, coordinates, updates, _combiner(reduction), wraps=True)


@translates("OneHot")
def one_hot(
    t: Translation, indices: Value, depth: Value, values: Value, *, axis: int = -1
) -> Value:
    (classes,), at = (
        t.sizes(depth, "depth"),
        t.reshape(t.cast(indices, "int64"), (*indices.shape, 1)),
    )
    at = t.apply("where", t.apply("less", at, 0), t.apply("add", at, t.as_value(classes)), at)
    off, on = (t.slice(values, 0, number, 1) for number in (0, 1))
    is_on = t.apply("equal", at, indexing.arange_on(t, classes, 0))
    return t.move_axis(t.apply("where", is_on, on, off), -1, axis)
