"""Attention under a block-sparse pattern, with a learned bias."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from blockwright.cpu.attention.scores import table_places
from blockwright.program.graph import Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.operators.attention import Attention, AttentionOperands
from blockwright.program.operators.gather import Gather
from blockwright.program.sizes import broadcast, may_match


@dataclass(frozen=True)
class BiasedAttention(Attention):
    """Its last operand is `bw.attention`'s bias, except that each block of one is [key, query].

    Any mask hides only keys.
    """

    name = "biased_attention"

    def infer(  # type: ignore[override]
        self, q: Type, k: Type, v: Type, mask: Type | None, slopes: Type | None, bias: Type
    ) -> tuple[Type, Type]:
        result, pattern = super().infer(q, k, v, mask, slopes), self.pattern
        require(
            pattern is not None and bias.dtype == "float32", "it needs a pattern, and a real bias"
        )
        assert pattern is not None
        hides_keys = mask is None or (mask.dtype == "bool" and mask.shape[-3:-1] == (1, 1))
        require(hides_keys, "its mask must be bool, and the same for every head and query")
        if bias.rank == 2:
            size = bias.shape[1]
            require(isinstance(size, int) and size % 2, "a table by distance has a fixed, odd size")
            wanted = q.shape[1], size
        else:
            wanted = *q.shape[:2], pattern.blocks_per_head, *pattern.block[::-1]  # type: ignore[assignment]
            require(
                bias.rank == 5 and bias.shape[2:] == wanted[2:],
                "the bias lacks the pattern's blocks",
            )
        require(may_match(broadcast(wanted, bias.shape), wanted), "the bias does not fit the heads")
        return result

    def _spread_blocks(self, bias: np.ndarray, batch: int, heads: int) -> np.ndarray:
        """[batch, heads, queries, keys], over the whole pattern."""
        pattern = self.pattern
        assert pattern is not None
        bias, (height, width) = (
            np.broadcast_to(bias, (batch, heads, *bias.shape[2:])),
            pattern.block,
        )
        dense = np.zeros((batch, heads, pattern.grid[0], height, pattern.grid[1], width))
        for item, head in np.ndindex(batch, heads):
            layout = pattern.layout(batch=item % pattern.shape[0], head=head % pattern.shape[1])
            dense[item, head, layout.block_rows, :, layout.block_cols] = bias[
                item, head, : layout.nnz
            ].mT
        return dense.reshape(batch, heads, pattern.grid[0] * height, -1)

    def reference(self, *operands: Any) -> tuple[np.ndarray, np.ndarray]:
        q, k, v, mask, slopes, bias = operands
        rows = np.arange(q.shape[2])[:, None] + np.array(self.q_offset)
        cols = np.arange(k.shape[2]) + np.array(self.kv_offset)
        if bias.ndim == 2:
            added = bias[:, (cols - rows + bias.shape[1] // 2).clip(0, bias.shape[1] - 1)]
        else:
            added = self._spread_blocks(bias, *q.shape[:2])[:, :, rows, cols]
        return super().reference(
            q, k, v, added if mask is None else np.where(mask, added, -np.inf), slopes
        )

    def lower(self, lowering: Lowering, result: Any, *operands: Any) -> tuple[Region, Region]:
        *usual, bias = operands
        if len(bias.shape) == 2:
            places = lowering.constant(table_places(bias.shape[1]))
            by_place = Type("float32", (places.size, bias.shape[0]))
            bias = Gather().lower(lowering, by_place, bias.transpose((1, 0)), places, None)
            bias, each = bias.transpose((1, 0)), places.shape
        else:
            each = bias.shape[2:]
        learned = lowering.contiguous(bias).expand((*usual[0].shape[:2], *each))
        return self.lower_call(lowering, AttentionOperands(*usual)._replace(learned=learned))
