"""Views, copies, joins, and tensors made from nothing."""

from collections.abc import Sequence
from typing import Any

from blockwright.exporter.symbols import UnsupportedError
from blockwright.exporter.translation import Translation, known, translates
from blockwright.program import sizes
from blockwright.program.graph import Value
from blockwright.program.operators import Concat, Gather, Iota, Pad
from blockwright.program.sizes import Size


@translates("clone", "alias", "detach", "lift_fresh_copy", "lift_fresh", "contiguous")
def same(t: Translation, x: Value, **_: Any) -> Value:
    return x


@translates(
    "_assert_tensor_metadata",
    "_assert_scalar",
    "_assert_async",
    "sym_constrain_range",
    "sym_constrain_range_for_size",
)
def assertion(t: Translation, *_: Any, **__: Any) -> None:
    """Those on sizes are among the program's conditions."""


@translates("sym_size", "sym_numel")
def unknown_size(t: Translation, *_: Any) -> None:
    """Any size that is known never gets here."""
    raise UnsupportedError("a size depends on the data")


@translates("python.getitem")
def getitem(t: Translation, results: Sequence[Any], index: int) -> Any:
    return results[index]


@translates(
    "view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "_local_scalar_dense", "item"
)
def reshape(t: Translation, x: Value, *rest: Any) -> Value:
    if t.node.target._overloadname == "dtype":  # type: ignore[union-attr]
        raise UnsupportedError("it reads bits as another dtype")
    return t.cast(t.reshape(x, t.shape), t.result.dtype)


@translates("permute")
def permute(t: Translation, x: Value, axes: Sequence[int]) -> Value:
    return t.transpose(x, [axis % x.type.rank for axis in axes])


@translates("expand")
def expand(t: Translation, x: Value, *_: Any, **__: Any) -> Value:
    return t.expand(x, t.shape)


@translates("copy")
def copy(t: Translation, _: Value, source: Any, *__: Any) -> Value:
    return t.expand(t.value(source, t.result.dtype), t.shape)


def _position(index: Any, size: Size, default: Size) -> Size:
    """Where Python's slices put an index."""
    index = default if index is None else known(index)
    if isinstance(index, int) and index >= 2**62:
        return size
    if not sizes.is_never_negative(index):
        # Its sign may depend on the sizes.
        is_negative = (
            1
            if sizes.is_never_negative(-1 - index)
            else -sizes.call("max", sizes.call("min", index, 0), -1)
        )
        index = sizes.call("max", index + size * is_negative, 0)
    return sizes.call("min", index, size)


@translates("slice")
def slice_(
    t: Translation, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    if not isinstance(step, int):
        raise UnsupportedError("its step varies")
    return t.slice(x, dim, _position(start, x.shape[dim], 0), t.shape[dim], step)


@translates("select")
def select(t: Translation, x: Value, dim: int, index: Any) -> Value:
    if isinstance(index, Value):
        return t.add(Gather(wraps=True), t.move(x, dim, 0), index, None)
    is_negative = sizes.is_never_negative(-1 - index)
    return t.reshape(t.slice(x, dim, index + x.shape[dim] * is_negative, 1), t.shape)


@translates("split_with_sizes")
def split(t: Translation, x: Value, counts: Sequence[Size], dim: int = 0) -> list[Value]:
    return [t.slice(x, dim, sum(counts[:i]), known(count)) for i, count in enumerate(counts)]


@translates("flip")
def flip(t: Translation, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if x.shape else ():
        x = t.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@translates("cat")
def cat(t: Translation, parts: Sequence[Value], dim: int = 0) -> Value:
    kept = [t.cast(own, t.result.dtype) for own in parts if own.shape != (0,)] or parts[:1]
    return kept[0] if len(kept) == 1 else t.add(Concat(dim % t.result.rank), *kept)


@translates("repeat")
def repeat(t: Translation, x: Value, counts: Sequence[Size]) -> Value:
    x = t.reshape(x, (1,) * (len(counts) - x.type.rank) + x.shape)
    for axis, count in enumerate(map(known, counts)):
        before, (size, *after) = x.shape[:axis], x.shape[axis:]
        spread = t.expand(t.reshape(x, (*before, 1, size, *after)), (*before, count, size, *after))
        x = t.reshape(spread, (*before, count * size, *after))
    return x


@translates("slice_scatter", "select_scatter")
def scatter(
    t: Translation,
    x: Value,
    part: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
    index: Any = None,
) -> Value:
    axis, size = dim % x.type.rank, x.shape[dim]
    if t.name == "select_scatter":
        part = t.reshape(part, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    first, count = _position(start if index is None else index, size, 0), part.shape[axis]
    part = t.cast(part, x.dtype)
    if step != 1:
        return _scatter_with_step(t, x, part, axis, first, step)
    rest = t.slice(x, axis, first + count, size - first - count)
    return cat(
        t,
        [own for own in (t.slice(x, axis, 0, first), part, rest) if own.shape[axis] != 0] or [x],
        axis,
    )


def _scatter_with_step(
    t: Translation, x: Value, part: Value, axis: int, first: Size, step: int
) -> Value:
    distance = t.apply("sub", t.add(Iota(x.shape[axis])), t.value(first, "int64"))
    last = t.value(part.shape[axis] - 1, "int64")
    source = t.apply("minimum", t.apply("maximum", t.apply("floor_div", distance, step), 0), last)
    is_hit = t.apply("equal", t.apply("mul", source, step), distance)
    spread = t.move(t.add(Gather(), t.move(part, axis, 0), source, None), 0, axis)
    return t.apply(
        "where", t.reshape(is_hit, (x.shape[axis], *[1] * (x.type.rank - axis - 1))), spread, x
    )


def padded(
    t: Translation, x: Value, before: Sequence[Size], after: Sequence[Size], fill: Any
) -> Value:
    if all(own == 0 for own in (*before, *after)):
        return x
    return t.add(Pad(tuple(before), tuple(after)), x, t.value(fill, x.dtype))


@translates("constant_pad_nd")
def pad(t: Translation, x: Value, margins: Sequence[Size], value: Any = 0) -> Value:
    margins = [*map(known, margins), *[0] * (2 * x.type.rank - len(margins))]
    before, after = margins[-2::-2], margins[::-2]
    for axis, pair in enumerate(zip(before, after, strict=True)):
        cut = [-sizes.call("min", own, 0) for own in pair]
        x = t.slice(x, axis, cut[0], x.shape[axis] - sum(cut))
    before, after = ([sizes.call("max", own, 0) for own in side] for side in (before, after))
    return padded(t, x, before, after, value)


@translates("full", "full_like")
def full(t: Translation, _: Any, fill: Any, **__: Any) -> Value:
    return t.expand(t.value(fill, t.result.dtype), t.shape)


@translates("scalar_tensor")
def scalar_tensor(t: Translation, number: Any, **_: Any) -> Value:
    return t.value(number, t.result.dtype)


@translates("empty", "empty_strided", "empty_permuted", "empty_like")
def empty(t: Translation, *_: Any, **__: Any) -> Value:
    return full(t, None, 0)


@translates("arange")
def arange(t: Translation, *ends: Any, **_: Any) -> Value:
    start, _end, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    dtype = "float32" if t.result.dtype == "float32" else "int64"
    steps = t.apply("mul", t.cast(t.add(Iota(t.shape[0])), dtype), t.value(step, dtype))
    return t.cast(t.apply("add", steps, t.value(start, dtype)), t.result.dtype)
