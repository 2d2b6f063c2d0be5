"""Shapes, views, joins, padding, and tensors made from nothing."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from blockwright.importer.tensors import dtype_of, type_name
from blockwright.importer.translation import Translation, translates
from blockwright.program import sizes
from blockwright.program.build import elementwise, shapes
from blockwright.program.build.builder import UnsupportedError, require_constant
from blockwright.program.build.indexing import arange_on, take
from blockwright.program.definition import LARGEST_SIZE
from blockwright.program.graph import Value, constant
from blockwright.program.sizes import Size, broadcast, product


@translates("Identity")
def identity(t: Translation, x: Any) -> Any:
    return x


@translates("Dropout")
def dropout(
    t: Translation, x: Value, ratio: Any = None, training_mode: Any = None, *, seed: int = 0
) -> Any:
    if training_mode and require_constant(training_mode, "mode").any():
        raise UnsupportedError("it is in training mode")
    return x, t.expand(constant(True), x.shape)


def _read_stored(t: Translation, tensor: Any) -> Value:
    name = type_name(tensor.data_type)
    dtype_of(tensor.data_type, is_stored=name != "double" or None not in t.consumers())
    return t.read_constant(tensor)


@translates("Constant")
def stored(t: Translation, **given: Any) -> Value:
    ((kind, value),) = given.items()
    if kind == "value":
        return _read_stored(t, value)
    if not kind.startswith(("value_int", "value_float")):
        raise UnsupportedError(f"it is a {kind}")
    return constant(value, "int64" if "int" in kind else "float32")


@translates("ConstantOfShape")
def fill(t: Translation, shape: Value, *, value: Any = None) -> Value:
    number = t.as_value(0.0) if value is None else t.reshape(_read_stored(t, value), ())
    return t.expand(number, t.sizes(shape, "shape"))


@translates("Shape")
def shape_of(t: Translation, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    t.state.shapes.dimensions.update(size for size in x.shape if not isinstance(size, int))
    return t.state.shapes.build(t, x.shape[start:end])


@translates("Size")
def size_of(t: Translation, x: Value) -> Value:
    return t.as_value(product(x.shape), "int64")


@translates("Reshape")
def reshape(t: Translation, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    wanted = t.sizes(shape, "shape")
    wanted = [x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(wanted)]
    if -1 in wanted:
        old, new = Counter(x.shape), Counter(size for size in wanted if size != -1)
        wanted[wanted.index(-1)] = product((old - new).elements()) // product(
            (new - old).elements()
        )
    return t.reshape(x, wanted)


@translates("Flatten")
def flatten(t: Translation, x: Value, *, axis: int = 1) -> Value:
    return t.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@translates("Squeeze")
def squeeze(t: Translation, x: Value, axes: Any = None) -> Value:
    if axes is None and not all(isinstance(size, int) for size in x.shape):
        raise UnsupportedError("it names no axes, and a size may or may not be 1")
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = ones if axes is None else t.axes(axes, x.type.rank)
    return t.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@translates("Unsqueeze")
def unsqueeze(t: Translation, x: Value, axes: Any) -> Value:
    shape = list(x.shape)
    for axis in sorted(t.axes(axes, x.type.rank + len(t.sizes(axes, "list of axes")))):
        shape.insert(axis, 1)
    return t.reshape(x, shape)


@translates("Transpose")
def transpose(t: Translation, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return t.transpose(x, range(x.type.rank)[::-1] if perm is None else perm)


@translates("Expand")
def expand(t: Translation, x: Value, shape: Value) -> Value:
    return t.expand(x, broadcast(x.shape, tuple(t.sizes(shape, "shape"))))


@translates("Tile")
def tile(t: Translation, x: Value, repeats: Value) -> Value:
    return shapes.tile(t, x, t.sizes(repeats, "number of repeats"))


@translates("Concat")
def concat(t: Translation, *parts: Value, axis: int) -> Value:
    (axis,) = t.axes(axis, parts[0].type.rank)
    return shapes.concat(t, [x for x in parts if x.shape[axis] != 0] or parts[:1], axis)


def _resolve_bound(t: Translation, bound: Size, size: Size) -> Size:
    if isinstance(bound, int):
        if bound >= 0 and t.state.shapes.is_not_negative(size - bound):
            return bound
        return (
            size if bound >= LARGEST_SIZE else shapes.resolve_bound(max(bound, -LARGEST_SIZE), size)
        )
    if not t.state.shapes.is_not_negative(bound):
        return shapes.resolve_bound(bound, size)
    # A table of positions is cut to a text's length. A longer text could not be run.
    is_within = isinstance(size, int) and t.assume_at_most(bound, size)
    return bound if is_within else sizes.call("min", bound, size)


def _slice_axis(t: Translation, x: Value, axis: int, start: Size, end: Size, step: int) -> Value:
    size = x.shape[axis]
    if step > 0:
        start, end = (_resolve_bound(t, bound, size) for bound in (start, end))
    elif isinstance(start, int) and isinstance(end, int):
        start = sizes.call("min", _resolve_bound(t, start, size), size - 1)
        end = -1 if end <= -LARGEST_SIZE else sizes.call("max", end + size, -1) if end < 0 else end
    else:
        raise UnsupportedError("it goes backwards between bounds that vary")
    count = (end - start + step - (1 if step > 0 else -1)) * (1 if step > 0 else -1) // abs(step)
    count = count if t.state.shapes.is_not_negative(count) else sizes.call("max", count, 0)
    return t.slice(x, axis, start, count, step)


@translates("Slice")
def slice_(
    t: Translation, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Value:
    starts, ends = t.sizes(starts, "start"), t.sizes(ends, "end")
    axes = range(len(starts)) if axes is None else t.axes(axes, x.type.rank)
    steps = [1] * len(starts) if steps is None else t.integers(steps, "step")
    for bounds in zip(axes, starts, ends, steps, strict=True):
        x = _slice_axis(t, x, *bounds)
    return x


def _cut(t: Translation, x: Value, axis: int, counts: Sequence[Size]) -> list[Value]:
    return [t.slice(x, axis, sum(counts[:i]), count) for i, count in enumerate(counts)]


@translates("Split")
def split_(
    t: Translation, x: Value, split: Any = None, *, axis: int = 0, num_outputs: int = 0
) -> Any:
    size, parts = x.shape[axis], num_outputs or len(t.node.output)
    each = (size + parts - 1) // parts
    even = [*[each] * (parts - 1), size - each * (parts - 1)]
    return tuple(_cut(t, x, axis, even if split is None else t.sizes(split, "list of sizes")))


@translates("SplitToSequence")
def split_to_list(
    t: Translation, x: Value, split: Any = None, *, axis: int = 0, keepdims: int = 1
) -> Any:
    if split is not None and split.shape:
        return _cut(t, x, axis, t.sizes(split, "list of sizes"))
    size, each = t.integers(x.shape[axis], "length")[0], t.integers(split or 1, "size")[0]
    parts = _cut(t, x, axis, [min(each, size - start) for start in range(0, size, each)])
    return parts if keepdims or split else [squeeze(t, part, [axis]) for part in parts]


@translates("SequenceConstruct")
def make_list(t: Translation, *parts: Value) -> list[Value]:
    return list(parts)


@translates("SequenceAt")
def pick_from_list(t: Translation, parts: list[Value], position: Value) -> Value:
    return parts[t.integers(position, "position")[0]]


@translates("ConcatFromSequence")
def concat_list(t: Translation, parts: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    return concat(t, *(unsqueeze(t, x, [axis]) if new_axis else x for x in parts), axis=axis)


def _extend_axis(
    t: Translation, x: Value, axis: int, before: Size, after: Size, mode: str
) -> Value:
    size = x.shape[axis]
    at, last = shapes.arange(t, -before, before + size + after, 1, "int64"), t.as_value(size - 1)
    if mode == "edge":
        at = elementwise.clamp(t, at, 0, last)
    elif mode == "wrap":
        at = elementwise.remainder(t, at, t.as_value(size))
    elif mode == "reflect":
        at = elementwise.remainder(t, at, t.as_value(sizes.call("max", 2 * size - 2, 1)))
        at = t.apply("sub", last, t.apply("abs", t.apply("sub", at, last)))
    else:
        raise UnsupportedError(f"its mode is {mode!r}")
    return take(t, x, {axis: at}, wraps=False)


@translates("Pad")
def pad(
    t: Translation,
    x: Value,
    pads: Value,
    value: Any = None,
    axes: Any = None,
    *,
    mode: str = "constant",
) -> Value:
    margins, rank = t.sizes(pads, "padding"), x.type.rank
    padded = list(range(rank)) if axes is None else t.axes(axes, rank)
    halves = margins[: len(padded)], margins[len(padded) :]
    before, after = (
        [half[padded.index(i)] if i in padded else 0 for i in range(rank)] for half in halves
    )
    if mode == "constant":
        only_adds = all(map(t.state.shapes.is_not_negative, margins))
        number = t.reshape(value, ()) if value and product(value.shape) else 0
        return (shapes.pad if only_adds else shapes.pad_or_crop)(t, x, before, after, number)
    if not all(map(t.state.shapes.is_not_negative, margins)):
        raise UnsupportedError(f"it crops in the mode {mode!r}")
    for axis in (axis for axis in padded if (before[axis], after[axis]) != (0, 0)):
        x = _extend_axis(t, x, axis, before[axis], after[axis], mode)
    return x


@translates("Range")
def arange(
    t: Translation, start: Value, limit: Value, delta: Value, *, stash_type: int = 1
) -> Value:
    if delta.array is None and delta.dtype != "float32":
        (first,), (end,), (stride,) = (t.sizes(x, "range") for x in (start, limit, delta))
        if t.state.shapes.is_not_negative(stride):
            steps = sizes.call("max", (end - first + stride - 1) // stride, 0)
            return shapes.arange(t, t.reshape(start, ()), steps, t.reshape(delta, ()), start.dtype)
    step = require_constant(delta, "step").item()
    if start.array is not None and limit.array is not None:
        count: Size = max(math.ceil((limit.array.item() - start.array.item()) / step), 0)
    elif start.dtype == "float32" and not all(map(_is_whole, (start, limit, delta))):
        raise UnsupportedError("its length depends on real numbers")
    else:
        span = (t.sizes(limit, "end")[0] - t.sizes(start, "start")[0]) * int(np.sign(step))
        count = (span + abs(int(step)) - 1) // abs(int(step))
        count = count if t.state.shapes.is_not_negative(count) else sizes.call("max", count, 0)
    return shapes.arange(t, t.reshape(start, ()), count, step, start.dtype)


def _is_whole(x: Value) -> bool:
    return (
        getattr(x.op, "name", "") == "to_float32"
        if x.array is None
        else x.array.item().is_integer()
    )


def _diagonal_offsets(t: Translation, x: Value) -> Value:
    """Each element's column less its row."""
    return t.apply("sub", arange_on(t, x.shape[-1], 0), arange_on(t, x.shape[-2], 1))


@translates("Trilu")
def triangle(t: Translation, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    limit = t.reshape(k, ()) if k else t.as_value(0)
    is_kept = elementwise.compare(t, "ge" if upper else "le", _diagonal_offsets(t, x), limit)
    return t.apply("where", is_kept, x, 0)


@translates("EyeLike")
def eye(t: Translation, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    return t.cast(
        t.apply("equal", _diagonal_offsets(t, x), k), dtype_of(dtype) if dtype else x.dtype
    )


@translates("DepthToSpace")
def depth_to_space(t: Translation, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, rows, cols), n = x.shape, blocksize
    depth = channels // n**2
    split, order = (
        ((n, n, depth), (3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, n, n), (1, 4, 2, 5, 3))
    )
    y = t.transpose(t.reshape(x, (batch, *split, rows, cols)), (0, *order))
    return t.reshape(y, (batch, depth, rows * n, cols * n))


@translates("SpaceToDepth")
def space_to_depth(t: Translation, x: Value, *, blocksize: int) -> Value:
    (batch, channels, rows, cols), n = x.shape, blocksize
    y = t.transpose(t.reshape(x, (batch, channels, rows // n, n, cols // n, n)), (0, 3, 5, 1, 2, 4))
    return t.reshape(y, (batch, channels * n * n, rows // n, cols // n))
