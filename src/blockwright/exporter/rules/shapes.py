"""Views, copies, joins, and tensors made from nothing."""

from collections.abc import Sequence
from typing import Any

from blockwright.exporter.translation import Translation, require_size, translates
from blockwright.program.build import shapes
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.build.indexing import take
from blockwright.program.graph import Value
from blockwright.program.sizes import Size, is_never_negative

translates("flip")(shapes.flip)


@translates("clone", "alias", "detach", "lift_fresh_copy", "lift_fresh", "contiguous")
def identity(t: Translation, x: Value, **_: Any) -> Value:
    return x


@translates("_assert_tensor_metadata", "_assert_scalar", "_assert_async")
@translates("sym_constrain_range", "sym_constrain_range_for_size")
def skip_assertion(t: Translation, *_: Any, **__: Any) -> None:
    """Those on sizes are among the program's conditions."""


@translates("sym_size", "sym_numel")
def refuse_size(t: Translation, *_: Any) -> None:
    """A size that follows from the inputs' shapes never gets here."""
    raise UnsupportedError("a size depends on the data")


@translates("python.getitem")
def getitem(t: Translation, results: Sequence[Any], index: int) -> Any:
    return results[index]


@translates("dropout")
def dropout(t: Translation, x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise UnsupportedError("it is random, since it is in training mode")
    return x


@translates("view", "_unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze")
@translates("_local_scalar_dense", "item")
def reshape(t: Translation, x: Value, *_: Any) -> Value:
    if str(t.node.target).endswith(".dtype"):
        raise UnsupportedError("it reads bits as another dtype")
    return t.cast(t.reshape(x, t.shape), t.dtype)


@translates("permute")
def permute(t: Translation, x: Value, axes: Sequence[int]) -> Value:
    return t.transpose(x, [axis % x.type.rank for axis in axes])


@translates("transpose")
def transpose(t: Translation, x: Value, first: int, second: int) -> Value:
    if axes := list(range(x.type.rank)):
        axes[first], axes[second] = axes[second], axes[first]
    return t.transpose(x, axes)


@translates("expand", "expand_as")
def expand(t: Translation, x: Value, *_: Any, **__: Any) -> Value:
    return t.expand(x, t.shape)


@translates("copy", "full", "full_like")
def fill(t: Translation, _: Any, source: Any, *__: Any, **___: Any) -> Value:
    return t.expand(t.as_value(source, t.dtype), t.shape)


@translates("empty", "empty_strided", "empty_permuted", "empty_like")
def empty(t: Translation, *_: Any, **__: Any) -> Value:
    return fill(t, None, 0)


@translates("new_ones")
def ones(t: Translation, *_: Any, **__: Any) -> Value:
    return fill(t, None, 1)


def _resolve_start(start: Any, size: Size) -> Size:
    return shapes.resolve_bound(require_size(start or 0), size)


@translates("slice")
def slice_(
    t: Translation, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    if not isinstance(step, int):
        raise UnsupportedError("its step varies")
    return t.slice(x, dim, _resolve_start(start, x.shape[dim]), t.shape[dim], step)


@translates("select")
def select(t: Translation, x: Value, dim: int, index: Any) -> Value:
    if isinstance(index, Value):
        return take(t, x, {dim: index}, wraps=True)
    is_negative = is_never_negative(-1 - index)
    return t.reshape(t.slice(x, dim, index + x.shape[dim] * is_negative, 1), t.shape)


@translates("split_with_sizes")
def split(t: Translation, x: Value, counts: Sequence[Size], dim: int = 0) -> list[Value]:
    return [t.slice(x, dim, sum(counts[:i]), require_size(n)) for i, n in enumerate(counts)]


@translates("split")
def split_evenly(t: Translation, x: Value, _: Any, dim: int = 0) -> list[Value]:
    return split(t, x, [t.type_of(part).shape[dim] for part in t.node.meta["val"]], dim)


@translates("cat")
def cat(t: Translation, parts: Sequence[Value], dim: int = 0) -> Value:
    kept = [t.cast(part, t.dtype) for part in parts if part.shape != (0,)]
    return shapes.concat(t, kept or parts[:1], dim)


@translates("repeat")
def repeat(t: Translation, x: Value, counts: Sequence[Size]) -> Value:
    return shapes.tile(t, x, list(map(require_size, counts)))


@translates("slice_scatter")
def slice_scatter(
    t: Translation,
    x: Value,
    part: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Value:
    start = _resolve_start(start, x.shape[dim])
    return shapes.assign_slice(t, x, t.cast(part, x.dtype), dim, start, step)


@translates("select_scatter")
def select_scatter(t: Translation, x: Value, part: Value, dim: int, index: Any) -> Value:
    shape = list(x.shape)
    shape[dim] = 1
    return slice_scatter(t, x, t.reshape(part, shape), dim, index)


@translates("constant_pad_nd")
def pad(t: Translation, x: Value, margins: Sequence[Size], value: Any = 0) -> Value:
    # They come in pairs, from the last axis backwards.
    margins = [*map(require_size, margins), *[0] * (2 * x.type.rank - len(margins))]
    return shapes.pad_or_crop(t, x, margins[-2::-2], margins[::-2], value)


@translates("arange")
def arange(t: Translation, *bounds: Any, **_: Any) -> Value:
    start, _end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return shapes.arange(t, start, t.shape[0], step, t.dtype)
