"""Running a padded batch through a program's unpadded graph.

Sizes are rounded up, so that a few plans serve all batches. Further rows repeat the first and have
no tokens, and a few *filler* tokens, which nothing attends to, follow a row's real ones.
"""

import functools
from collections.abc import Sequence

import numpy as np

from blockwright.core.errors import LayerError
from blockwright.core.integers import next_power_of_two, round_up
from blockwright.jit.target import cache_bytes
from blockwright.program.definition import Definition
from blockwright.program.graph import Graph
from blockwright.program.notes import MASK
from blockwright.program.operators import Linear, RoutedLinear
from blockwright.program.unpadding import TOKENS, TokenTables, UnpaddedGraph
from blockwright.runtime.engine import Cancellation, Engine, RequestResults

# Rows, length and step of tokens. A server's batches are of every size, and a plan takes 15 ms.
_LEAST_ALONE, _LEAST_TOGETHER = (1, 16, 2), (16, 64, 8)
# In tokens. Each batch reads all the weights, and costs about a millisecond of Python.
_LEAST_BATCH, _MOST_BATCH = 384, 2048
_L2S_IN_A_BATCH = 3  # beyond the first, activations wait in L3, from where the kernels prefetch
_COUNTS_IN_A_DOUBLING = 16  # so under 3% of the tokens are filler, on average


def round_tokens(tokens: int, least_step: int = 2) -> int:
    step = next_power_of_two(tokens) // (2 * _COUNTS_IN_A_DOUBLING)
    return round_up(tokens, max(step, least_step))


def _count_tokens_in_cache(graph: Graph) -> int:
    """How many tokens make the best batch, by the inputs and results of the widest layer."""
    layers = [node for node in graph.nodes if isinstance(node.op, Linear)]
    if any(isinstance(node.op, RoutedLinear) for node in layers):
        return _MOST_BATCH  # each expert sees only a few of them
    widths = [sum(node.op.weight(*node.inputs).matrix_shape) for node in layers]  # type: ignore[attr-defined]
    tokens = _L2S_IN_A_BATCH * cache_bytes(2) // (4 * max(widths, default=1))
    return min(max(tokens, _LEAST_BATCH), _MOST_BATCH)


class UnpaddedRunner:
    def __init__(self, definition: Definition, unpadded: UnpaddedGraph) -> None:
        self.unpadded, self._mask = unpadded, definition.input_names.index(MASK)
        self._fills = [definition.notes.padding.get(name) for name in definition.input_names]
        self._most_rows = definition.ranges[unpadded.batch][1]
        self._shortest, self._longest = definition.ranges[unpadded.length]
        self.tokens_in_cache = _count_tokens_in_cache(unpadded.graph)
        self._sizes_for = functools.lru_cache(1024)(definition.sizes_for)

    def _count_real_tokens(self, arrays: Sequence[np.ndarray]) -> np.ndarray | None:
        """None unless the padding is what export tried: at the right, and of the usual fills."""
        mask = arrays[self._mask]
        is_real = mask == 1
        real: np.ndarray = is_real.sum(1)
        if is_real.all():
            return real
        is_padding = np.arange(mask.shape[1]) >= real[:, None]
        pairs = zip(arrays, self._fills, strict=True)
        is_usual = all(fill is None or (array[is_padding] == fill).all() for array, fill in pairs)
        return real if is_usual and real.min() >= self._shortest else None

    def _resize(self, array: np.ndarray, fill: int | None, batch: int, length: int) -> np.ndarray:
        shape = (batch, *array.shape[1:]) if fill is None else (batch, length, *array.shape[2:])
        if shape == array.shape:
            return array
        resized, rows = np.full(shape, fill or 0, array.dtype), len(array)
        part = () if fill is None else (slice(min(length, array.shape[1])),)
        resized[:rows, *part] = array[:, *part]
        resized[rows:] = resized[0]
        return resized

    def run(
        self,
        engine: Engine,
        arrays: Sequence[np.ndarray],
        cancellation: Cancellation | None,
        *,
        keeps_padding: bool,
        timed: bool,
    ) -> RequestResults | None:
        """None if the padded graph must take these inputs.

        Unless it `keeps_padding`, the padded places of an output hold zeros.
        """
        try:
            sizes = self._sizes_for(tuple(array.shape for array in arrays))
        except ValueError:
            return None
        if (real := self._count_real_tokens(arrays)) is None:
            return None
        unpadded, wanted = self.unpadded, real
        rows, given_length = arrays[self._mask].shape[:2]
        if keeps_padding and any(unpadded.is_per_token) and real.min() < given_length:
            if not unpadded.can_give_padding:
                return None
            wanted = np.full(rows, given_length)
        batch, length = rows, given_length
        least_rows, least_length, least_step = _LEAST_ALONE if rows == 1 else _LEAST_TOGETHER
        if not unpadded.needs_exact_length:
            batch = min(max(next_power_of_two(rows), least_rows), self._most_rows)
            length = min(max(next_power_of_two(int(wanted.max())), least_length), self._longest)
        tables = _make_tables(real, wanted, batch, length, least_step)
        sizes = sizes | {unpadded.batch: batch, unpadded.length: length, TOKENS: len(tables.rows)}
        try:
            plan = engine.unpadded_plan(unpadded.graph, sizes)
        except (ValueError, OverflowError):
            return None
        pairs = zip(arrays, self._fills, strict=True)
        inputs = [self._resize(array, fill, batch, length) for array, fill in pairs]
        results, timings = engine.run(plan, [*inputs, *tables], cancellation, timed=timed)
        for number, result in enumerate(results):
            if isinstance(result, LayerError):
                return None  # It may have asked for padding, which the padded graph has.
            if unpadded.is_per_token[number]:
                results[number] = _pad_rows(
                    result[0], tables.sequences[:rows, 0], wanted, given_length
                )
            elif batch > rows:
                results[number] = result[:rows].copy()
        return RequestResults(results, timings)


def _make_tables(
    real: np.ndarray, wanted: np.ndarray, batch: int, length: int, least_step: int
) -> TokenTables[np.ndarray]:
    counts, tokens = wanted.tolist(), int(wanted.sum())
    spare = round_tokens(tokens, least_step) - tokens
    for row in reversed(range(len(counts))):
        added = min(spare, length - counts[row])
        counts[row], spare = counts[row] + added, spare - added
    sequences, first = [], 0
    for keys, count in zip(real.tolist(), counts, strict=True):
        sequences.append((first, keys, count))
        first += count
    table = np.array(sequences + [(0, sequences[0][1], 0)] * (batch - len(counts)), np.int64)
    rows = np.arange(batch, dtype=np.int64).repeat(table[:, 2])
    # Filler stays at positions that the batch has, since the model may have no others.
    positions = np.minimum(np.arange(first) - table[:, 0].repeat(table[:, 2]), wanted.max() - 1)
    return TokenTables(table, rows, positions, rows * length + positions)


def _pad_rows(
    tokens: np.ndarray, firsts: np.ndarray, counts: np.ndarray, length: int
) -> np.ndarray:
    shape = len(counts), length, *tokens.shape[1:]
    if counts.min() == length and firsts[-1] == (len(counts) - 1) * length:
        return tokens[: len(counts) * length].reshape(shape)
    padded = np.zeros(shape, tokens.dtype)
    for row, first, count in zip(padded, firsts, counts, strict=True):
        row[:count] = tokens[first : first + count]
    return padded
