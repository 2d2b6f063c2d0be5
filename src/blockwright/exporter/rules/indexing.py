"""Embeddings and indexing by tensors."""

from collections.abc import Sequence
from typing import Any

from blockwright.exporter.translation import Translation, translates
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.build.indexing import look_up, put_where, take, take_along_axis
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
    if mask is None or any(skipped) or mask.dtype != "bool" or product(values.shape) != 1:
        raise UnsupportedError("only one number can be put, where a mask says")
    return put_where(t, x, len(skipped), mask, values, accumulate=accumulate)
