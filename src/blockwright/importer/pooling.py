"""What a sentence-transformers model does after its encoder, as part of a graph."""

import math

from blockwright.formats import mapped
from blockwright.formats.sentence_setup import Pooling, SavedModule
from blockwright.program.build import norms, reductions
from blockwright.program.build.builder import GraphBuilder
from blockwright.program.build.products import matmul
from blockwright.program.build.shapes import arange, concat
from blockwright.program.graph import Value, constant

_ACTIVATIONS = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "Sigmoid": "sigmoid",
    "SiLU": "silu",
}
_BEYOND_POSITIONS = 1 << 21  # and still exact in float32


def _pool_tokens(
    g: GraphBuilder, hidden: Value, mask: Value, mode: str, includes_prompt: bool
) -> Value:
    batch, length, width = hidden.shape

    def over_tokens(function: str, x: Value) -> Value:
        return g.reshape(reductions.reduce(g, function, x, 1), (batch, x.shape[2]))

    def where_largest(priority: Value) -> Value:
        top = g.reshape(over_tokens("max", priority), (batch, 1, 1))
        return g.cast(g.apply("equal", priority, top), "float32")

    weights = g.reshape(g.cast(mask, "float32"), (batch, length, 1))
    places = g.reshape(arange(g, 1, length, 1, "float32"), (length, 1))
    if mode == "cls" and includes_prompt:
        return g.reshape(g.slice(hidden, 1, 0, 1), (batch, width))
    if mode == "max":
        return over_tokens("max", g.apply("where", g.apply("equal", weights, 0), -math.inf, hidden))
    if mode == "cls":  # the first token after the prompt
        weights = where_largest(g.apply("sub", g.apply("mul", weights, _BEYOND_POSITIONS), places))
    elif mode == "lasttoken":
        weights = g.apply("mul", where_largest(g.apply("mul", places, weights)), weights)
    elif mode == "weightedmean":
        weights = g.apply("mul", places, weights)
    total = g.apply("maximum", over_tokens("sum", weights), 1e-9)
    total = g.apply("sqrt", total) if mode == "mean_sqrt_len_tokens" else total
    return g.apply("div", over_tokens("sum", g.apply("mul", hidden, weights)), total)


def _apply_module(g: GraphBuilder, x: Value, saved: SavedModule) -> Value:
    if saved.weights is None:
        return g.apply("div", x, g.apply("maximum", reductions.vector_norm(g, x, -1, 2), 1e-12))
    if saved.weights.suffix != ".safetensors":
        raise ValueError(f"the weights of its module {saved.folder} are in PyTorch's own format")
    weights = {
        name: constant(array, "float32") for name, array in mapped.read(saved.weights)[0].items()
    }
    if ("norm.weight" if saved.kind == "LayerNorm" else "linear.weight") not in weights:
        raise ValueError(f"the weights of its module {saved.folder} do not fit its config.json")
    if saved.kind == "LayerNorm":
        y = norms.layer_norm(g, x, 1, 1e-5)
        return norms.scale_and_shift(g, y, weights["norm.weight"], weights.get("norm.bias"))
    *_, activation, has_residual = saved.settings
    if activation not in _ACTIVATIONS:
        raise ValueError(f"its activation_function, {activation}, is not supported")
    y = matmul(g, x, g.move_axis(weights["linear.weight"], 0, 1), weights.get("linear.bias"))
    y = g.apply(name, y) if (name := _ACTIVATIONS[activation]) else y
    if projection := weights.get("residual.weight"):
        x = matmul(g, x, g.move_axis(projection, 0, 1))
    return g.apply("add", y, x) if has_residual else y


def pool(hidden: Value, mask: Value, pooling: Pooling) -> Value:
    """`mask` marks the tokens to pool."""
    g = GraphBuilder()
    g.layer = "pooling"
    y = concat(
        g,
        [_pool_tokens(g, hidden, mask, mode, pooling.includes_prompt) for mode in pooling.modes],
        1,
    )
    for saved in pooling.modules:
        y = _apply_module(g, y, saved)
    return g.slice(y, 1, 0, min(pooling.truncate_dim or y.type.dims[1], y.type.dims[1]))
