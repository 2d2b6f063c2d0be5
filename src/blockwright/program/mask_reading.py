"""What a causal attention's mask does, found by computing some of its rows.

A model may make its mask in any way, and all of it would not fit in memory at a long context. So a
value with two axes of the length is computed only at a few places along the first, the queries'.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from blockwright.program import operators as ops
from blockwright.program.graph import Graph, Node, Value, require
from blockwright.program.sizes import Shape, Size
from blockwright.program.uniform import MASKED

_ALIGNED = ops.Elementwise, ops.Fused, ops.Expand, ops.Slice


class RelativeMask(NamedTuple):
    window: int | None
    bias: np.ndarray | None
    """[heads or 1, distances]"""


def _axes_of(length: Size, shape: Shape) -> list[int]:
    return [axis - len(shape) for axis, size in enumerate(shape) if size == length]


def compute_scores_added(
    mask: Value,
    inputs: Mapping[Value, Any],
    sizes: Mapping[str, int],
    length: Size,
    rows: np.ndarray,
) -> np.ndarray:
    """As [heads, rows, keys], where a size of 1 broadcasts. A hidden key gets -inf."""

    def compute(node: Node, operands: list[Any]) -> Any:
        require(
            all(x is not None for x, v in zip(operands, node.inputs, strict=True) if v),
            "a mask depends on the tokens",
        )
        op, axes = node.op.bind_sizes(sizes), _axes_of(length, node.outputs[0].shape)
        if len(axes) > 1:
            for number, value in enumerate(node.inputs if isinstance(op, _ALIGNED) else ()):
                if value and _axes_of(length, value.shape) == axes[:1]:
                    operands[number] = operands[number].take(rows, axes[0])
            if isinstance(op, ops.Reshape | ops.Expand):
                shape = list(op.shape)
                shape[axes[0]] = len(rows)
                op = replace(op, shape=tuple(shape))
        return op.reference(*operands)

    graph = Graph(tuple(inputs), (mask,))
    (found,) = graph.evaluate(list(inputs.values()), compute, lambda value: value.array)
    if _axes_of(length, mask.shape) == [-2]:
        found = found.take(rows, -2)
    found = np.reshape(found, (1, 1, 1, *np.shape(found))[-3:])
    if found.dtype == bool:
        return np.where(found, np.float32(0), np.float32(-np.inf))
    return np.where(found <= -MASKED, np.float32(-np.inf), found)


def sample_rows(longest: int) -> np.ndarray:
    """A few at each scale, so that they fall on both sides of any window's or chunk's edge."""
    spread = np.geomspace(1, longest, 16).astype(np.int64) - 1
    return np.unique(np.append(spread, [longest // 2, longest - 1]))


def read_relative(added: np.ndarray, rows: np.ndarray, *, is_causal: bool) -> RelativeMask:
    """From the `rows` of a mask, of which the last is that of the last position."""
    longest = int(rows[-1]) + 1
    added = np.broadcast_to(added, (len(added), len(rows), longest))
    by_distance = added[:, -1, ::-1]
    for number, row in enumerate(rows):
        require(
            is_causal or np.isneginf(added[:, number, row + 1 :]).all(), "a token sees later ones"
        )
        is_alike = np.allclose(added[:, number, row::-1], by_distance[:, : row + 1], 1e-6, 1e-6)
        require(is_alike, "a mask depends on more than the distance between two tokens")
    window = int(np.isfinite(by_distance[0]).sum())
    bias, is_hidden = by_distance[:, :window], np.isneginf(by_distance[:, window:]).all()
    require(window and np.isfinite(bias).all() and is_hidden, "a mask has gaps")
    changes = np.flatnonzero((bias != bias[:, -1:]).any(0))
    # A bias that is the same at every distance does not change a softmax.
    kept = np.ascontiguousarray(bias[:, : changes[-1] + 2]) if len(changes) else None
    return RelativeMask(window if window < longest else None, kept)
