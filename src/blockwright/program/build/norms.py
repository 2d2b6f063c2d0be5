"""Normalisation layers. `scale_and_shift` applies the weight and bias of those that take none."""

from blockwright.program.build.builder import GraphBuilder
from blockwright.program.build.elementwise import rsqrt
from blockwright.program.build.reductions import as_rows, centre_rows
from blockwright.program.graph import Value
from blockwright.program.operators import Reduce
from blockwright.program.sizes import product


def scale_and_shift(
    g: GraphBuilder, x: Value, weight: Value | None, bias: Value | None, later_axes: int = 0
) -> Value:
    """`later_axes` axes of `x` come after those that the weight and bias have."""
    for function, operand in (("mul", weight), ("add", bias)):
        if operand is not None:
            x = g.apply(function, x, g.reshape(operand, (*operand.shape, *[1] * later_axes)))
    return x


def _divide_by_rms(g: GraphBuilder, rows: Value, eps: float) -> Value:
    mean_square = g.add(Reduce("mean"), g.apply("mul", rows, rows))
    return g.apply("mul", rows, rsqrt(g, g.apply("add", mean_square, eps)))


def layer_norm(g: GraphBuilder, x: Value, last_axes: int, eps: float) -> Value:
    rows = centre_rows(g, as_rows(g, x, range(-last_axes, 0)))
    return g.reshape(_divide_by_rms(g, rows, eps), x.shape)


def rms_norm(g: GraphBuilder, x: Value, last_axes: int, eps: float) -> Value:
    return g.reshape(_divide_by_rms(g, as_rows(g, x, range(-last_axes, 0)), eps), x.shape)


def group_norm(g: GraphBuilder, x: Value, groups: int, eps: float) -> Value:
    """Of [batch, channel, ...]."""
    rows = g.reshape(x, (x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])))
    return g.reshape(_divide_by_rms(g, centre_rows(g, rows), eps), x.shape)


def batch_norm(
    g: GraphBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    eps: float,
) -> Value:
    """Of [batch, channel, ...], as one scale and one shift, which fold into a product before it."""
    scale = scale_and_shift(g, rsqrt(g, g.apply("add", variance, eps)), weight, None)
    shift = scale_and_shift(g, g.apply("neg", mean), scale, bias)
    return scale_and_shift(g, x, scale, shift, x.type.rank - 2)
