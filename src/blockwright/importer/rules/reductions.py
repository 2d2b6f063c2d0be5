"""Reductions, softmax, sorting and normalisation layers, with ONNX Runtime's fused ones."""

from collections.abc import Callable
from typing import Any

from blockwright.importer.translation import Translation, translates
from blockwright.program.build import norms, reductions, shapes
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.build.indexing import arange_on, look_up
from blockwright.program.graph import Value
from blockwright.program.sizes import product

Reducer = Callable[[Translation, Value], Value]
"""Of rows."""


def _plain(function: str) -> Reducer:
    return lambda t, rows: reductions.reduce(t, function, rows, -1)


def _sum(t: Translation, rows: Value) -> Value:
    return reductions.reduce(t, "sum", rows, -1)


def _log_sum_exp(t: Translation, rows: Value) -> Value:
    top = reductions.reduce(t, "max", rows, -1)
    top = t.apply("where", t.apply("equal", t.apply("abs", top), float("inf")), 0, top)
    return t.apply("add", t.apply("log", _sum(t, t.apply("exp", t.apply("sub", rows, top)))), top)


_REDUCERS: dict[str, Reducer] = {
    **{f"Reduce{name}": _plain(name.lower()) for name in ("Sum", "Mean", "Max", "Min")},
    "ReduceProd": _plain("product"),
    "ReduceL1": lambda t, rows: reductions.vector_norm(t, rows, -1, 1),
    "ReduceL2": lambda t, rows: reductions.vector_norm(t, rows, -1, 2),
    "ReduceSumSquare": lambda t, rows: _sum(t, t.apply("mul", rows, rows)),
    "ReduceLogSum": lambda t, rows: t.apply("log", _sum(t, rows)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _restore_axes(t: Translation, y: Value, x: Value, axes: list[int], keepdims: int) -> Value:
    kept = (1 if i in axes else size for i, size in enumerate(x.shape) if keepdims or i not in axes)
    return t.reshape(y, list(kept))


@translates(*_REDUCERS)
def reduce(
    t: Translation, x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    axes = [] if axes is None else t.axes(axes, x.type.rank)
    axes = axes or ([] if noop_with_empty_axes else list(range(x.type.rank)))
    rows = reductions.as_rows(t, *((x, axes) if axes else (t.reshape(x, (*x.shape, 1)), -1)))
    return _restore_axes(t, t.cast(_REDUCERS[t.name](t, rows), x.dtype), x, axes, keepdims)


@translates("ArgMax", "ArgMin")
def arg_extreme(
    t: Translation, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    axes = t.axes(axis, x.type.rank)
    y = reductions.find_extreme(
        t, t.name[3:].lower(), shapes.flip(t, x, axes * select_last_index), axes
    )
    y = t.apply("sub", t.as_value(x.shape[axis] - 1), y) if select_last_index else y
    return _restore_axes(t, y, x, axes, keepdims)


@translates("CumSum")
def cumsum(t: Translation, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    axes = t.axes(axis, x.type.rank)
    y = reductions.cumsum(t, shapes.flip(t, x, axes * reverse), axes[0])
    shift = [int(exclusive and i in axes) for i in range(x.type.rank)]
    return shapes.flip(t, shapes.pad_or_crop(t, y, shift, [-n for n in shift]), axes * reverse)


@translates("TopK")
def top_k(
    t: Translation, x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Any:
    return reductions.sort(t, x, axis, t.sizes(k, "k")[0], descending=bool(largest))


@translates("Softmax", "LogSoftmax", "Hardmax")
def softmax(t: Translation, x: Value, *, axis: int | None = None) -> Value:
    is_old, shape = t.opset < 13, x.shape
    (axis,) = t.axes((1 if is_old else -1) if axis is None else axis, x.type.rank)
    x = t.reshape(x, (*shape[:axis], product(shape[axis:]))) if is_old else x
    if t.name != "Hardmax":
        return t.reshape(reductions.softmax(t, x, axis, log=t.name == "LogSoftmax"), shape)
    is_first = t.apply(
        "equal", reductions.find_extreme(t, "max", x, axis), arange_on(t, x.shape[axis], 0)
    )
    return t.reshape(t.move_axis(t.cast(is_first, x.dtype), -1, axis), shape)


@translates("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(
    t: Translation,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    if t.consumers(1) or t.consumers(2):
        return NotImplemented
    normalise = norms.layer_norm if t.name == "LayerNormalization" else norms.rms_norm
    y = normalise(t, x, x.type.rank - t.axes(axis, x.type.rank)[0], epsilon)
    return norms.scale_and_shift(t, y, scale, bias)


@translates(
    "com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization"
)
def skip_norm(
    t: Translation, x: Value, skip: Value, scale: Value, *biases: Any, epsilon: float = 1e-12
) -> Any:
    is_rms = "Simplified" in t.name
    shift, bias = (*[None] * is_rms, *biases, None, None)[:2]
    if t.consumers(1) or t.consumers(2):
        raise UnsupportedError("its statistics are used")
    total = t.apply("add", t.apply("add", x, bias) if bias else x, skip)
    y = (norms.rms_norm if is_rms else norms.layer_norm)(t, total, 1, epsilon)
    return norms.scale_and_shift(t, y, scale, shift), None, None, total


@translates("com.microsoft.EmbedLayerNormalization")
def embed_and_norm(
    t: Translation, *inputs: Any, epsilon: float = 1e-12, mask_index_type: int = 1
) -> Any:
    given: tuple[Any, ...] = (*inputs, None, None)
    ids, type_ids, words, places, types, scale, shift, mask, positions = given[:9]
    t.assume_at_most(ids.shape[1], places.shape[0])
    positions = positions or arange_on(t, ids.shape[1], 0)
    pairs = (words, ids), (types, type_ids), (places, positions)
    total = t.combine("add", [look_up(t, table, [at], wraps=False) for table, at in pairs if at])
    y = norms.scale_and_shift(t, norms.layer_norm(t, total, 1, epsilon), scale, shift)
    if mask is None:
        return y, t.expand(t.as_value(0, "int32"), ids.shape[:1]), total
    lengths = t.reshape(reductions.reduce(t, "sum", mask, -1), ids.shape[:1])
    t.state.masks_of_lengths[lengths] = mask
    return y, lengths, total


@translates("BatchNormalization")
def batch_norm(
    t: Translation,
    x: Value,
    *statistics: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Value:
    if training_mode:
        raise UnsupportedError("it is in training mode")
    scale, shift, mean, variance = statistics
    return norms.batch_norm(t, x, scale, shift, mean, variance, epsilon)


@translates("InstanceNormalization")
def instance_norm(
    t: Translation, x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5
) -> Value:
    pixel_axes = x.type.rank - 2
    return norms.scale_and_shift(
        t, norms.layer_norm(t, x, pixel_axes, epsilon), scale, shift, pixel_axes
    )


@translates("LpNormalization")
def unit_length(t: Translation, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    length = _restore_axes(
        t, reductions.vector_norm(t, x, axis, p), x, t.axes(axis, x.type.rank), 1
    )
    return t.apply("where", t.apply("equal", length, 0), 0, t.apply("div", x, length))
