"""Embeddings, indexing by tensors, and scatters."""

from collections.abc import Sequence
from typing import Any

from blockwright.exporter.translation import Translation, translates
from blockwright.program.build import indexing
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.build.indexing import look_up, take, take_along_axis
from blockwright.program.graph import Value
from blockwright.program.sizes import product


@translates("embedding")
def embedding(t: Translation, table: Value, indices: Value, *_: Any, **__: Any) -> Value:
    return look_up(t, table, [indices], wraps=False)


@translates("index_select")
def index_select(t: Translation, x: Value, dim: int, indices: Value) -> Value:
    indices = t.reshape(indices, [product(indices.shape)])
    return take(t, x, {dim: indices}, wraps=False) if x.shape else x


@translates("index", "_unsafe_index")
def index(t: Translation, x: Value, indices: Sequence[Value | None]) -> Value:
    return take(t, x, {axis: index for axis, index in enumerate(indices) if index}, wraps=True)


@translates("gather")
def gather(t: Translation, x: Value, dim: int, indices: Value, **_: Any) -> Value:
    return take_along_axis(t, x, dim, indices, wraps=False) if x.shape else t.expand(x, t.shape)


@translates("index_put")
def index_put(
    t: Translation, x: Value, indices: Sequence[Any], values: Value, accumulate: bool = False
) -> Value:
    *skipped, mask = indices
    if mask is not None and mask.dtype == "bool":
        if any(skipped) or product(values.shape) != 1:
            raise UnsupportedError("where a mask says, only one number can be put")
        return indexing.put_where(t, x, len(skipped), mask, values, accumulate=accumulate)
    given = {axis: index for axis, index in enumerate(indices) if index}
    return indexing.put(t, x, given, values, "add" if accumulate else None)


_COMBINERS = {"add": "add", "sum": "add", "multiply": "mul", "prod": "mul"}
_COMBINERS |= {"mean": "add", "amax": "maximum", "amin": "minimum"}


@translates("scatter", "scatter_add", "scatter_reduce")
def scatter(
    t: Translation,
    x: Value,
    dim: int,
    indices: Value,
    updates: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    reduce = "add" if t.name == "scatter_add" else reduce
    x, indices = (t.reshape(value, value.shape or (1,)) for value in (x, indices))

    def put(table: Value, given: Any, combine: str | None = None) -> Value:
        values = t.as_value(given, t.dtype)
        return indexing.put_along_axis(t, table, dim, indices, values, combine, wraps=False)

    if not include_self:  # an element that gets an update starts from one, or from a neutral number
        x = put(x, {"sum": 0, "mean": 0, "prod": 1}.get(str(reduce), updates))
    y = put(x, updates, reduce and _COMBINERS[reduce])
    if reduce == "mean":
        counts = put(t.expand(t.as_value(int(include_self), t.dtype), x.shape), 1, "add")
        y = t.apply(
            "div" if t.dtype == "float32" else "floor_div", y, t.apply("maximum", counts, 1)
        )
    return t.as_result(y)


@translates("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    t: Translation,
    table: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Value]:
    t.refuse_later_results("counts")
    rows = look_up(t, table, [indices], wraps=False)
    rows = t.apply("mul", rows, t.reshape(weights, (*weights.shape, 1))) if weights else rows
    counts = None if padding_idx < 0 else t.apply("not", t.apply("equal", indices, padding_idx))
    function = ("sum", "mean", "max")[mode]
    return [indexing.pool_bags(t, rows, offsets, t.shape[0], function, counts)] * 4
