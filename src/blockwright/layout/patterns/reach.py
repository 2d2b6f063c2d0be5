"""How quickly a stack of layers lets each input affect every output."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from blockwright.core.arguments import as_int
from blockwright.layout.layout import Layout
from blockwright.layout.patterns.arguments import make_generator
from blockwright.layout.patterns.sampled import sorted_sample

# Each feature carries a word, with one bit for each of the inputs being followed together.
_WORD_BITS = 64


def mixing(layouts: Iterable[Layout], *, samples: int = 4096, seed: int | None = 0) -> list[float]:
    """Measure how quickly a stack of sparse layers lets each input affect every output.

    Args:
        layouts: The layers' layouts, first to last.
        samples: The result is exact for up to this many inputs. Of more, this many are chosen at
            random.
        seed: Seeds that choice.

    Returns:
        For each layer, the mean share of its outputs that one input of the stack can affect.

    Raises:
        TypeError: `layouts` is not a list of `Layout`s.
        ValueError: A layer does not have as many inputs as the one before it has outputs.
    """
    layers = _as_stack(layouts)
    samples, rng = as_int(samples, "samples", 1), make_generator(seed)
    if not layers:
        return []
    inputs = layers[0].shape[1]
    sources = sorted_sample(rng, inputs, min(samples, inputs))
    reached = [0] * len(layers)
    for start in range(0, len(sources), _WORD_BITS):
        followed = sources[start : start + _WORD_BITS]
        words = np.zeros(inputs, np.uint64)
        words[followed] = np.uint64(1) << np.arange(len(followed), dtype=np.uint64)
        for depth, layer in enumerate(layers):
            words = _propagate(words, layer)
            reached[depth] += int(np.bitwise_count(words).sum())
    return [
        pairs / max(len(sources) * layer.shape[0], 1)
        for pairs, layer in zip(reached, layers, strict=True)
    ]


def _as_stack(layouts: Iterable[Layout]) -> list[Layout]:
    if not isinstance(layouts, Iterable):
        raise TypeError(
            f"layouts must be a list such as [layout] * depth, got {type(layouts).__name__}"
        )
    layers = list(layouts)
    for depth, layer in enumerate(layers):
        if not isinstance(layer, Layout):
            raise TypeError(f"layouts[{depth}] must be a Layout, got {type(layer).__name__}")
    for depth, (before, after) in enumerate(pairwise(layers)):
        if before.shape[0] != after.shape[1]:
            raise ValueError(
                f"layouts[{depth}] has {before.shape[0]} outputs, "
                f"but layouts[{depth + 1}] needs {after.shape[1]} inputs"
            )
    return layers


def _propagate(words: NDArray[np.uint64], layer: Layout) -> NDArray[np.uint64]:
    """Each output's word: the union of the words of the inputs that feed it."""
    by_row = np.zeros(layer.grid[0], np.uint64)
    by_col = np.bitwise_or.reduceat(words, np.arange(0, len(words), layer.block[1]))
    filled = np.flatnonzero(np.diff(layer.row_starts))
    by_row[filled] = np.bitwise_or.reduceat(by_col[layer.block_cols], layer.row_starts[filled])
    return np.repeat(by_row, layer.block[0])[: layer.shape[0]]
