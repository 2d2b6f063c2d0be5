"""The operators that work across the tokens of unpadded sequences.

Only `program/unpadding.py` makes them. They trust their table of `SequenceRecord`s, which the
runtime builds, so a program's text cannot name them.
"""

from dataclasses import dataclass, replace
from typing import Any

from blockwright.program.graph import Operator, Type, as_tuple
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.operators.attention import Attention, AttentionOperands, Sequences
from blockwright.program.operators.reductions import Reduce
from blockwright.program.sizes import Size


@dataclass(frozen=True)
class UnpaddedAttention(Operator):
    """`attention` within each sequence. Its operands are that operator's, and then the table.

    Keys and values are [1, heads, tokens, size]. So are the queries if it `holds_queries`;
    otherwise they have a batch axis. Any mask is as for sequences padded to `longest`.
    """

    attention: Attention
    longest: Size
    holds_queries: bool

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.attention.name

    @classmethod
    def names(cls) -> list[str]:
        return []

    def infer(
        self, q: Type, k: Type, v: Type, mask: Type | None, slopes: Type | None, table: Type
    ) -> Type:
        def padded(x: Type) -> Type:
            return x.with_shape([table.shape[0], x.shape[1], self.longest, x.shape[3]])

        self.attention.infer(
            padded(q) if self.holds_queries else q, padded(k), padded(v), mask, slopes
        )
        return replace(q, shape=(*q.shape[:3], v.shape[3]))

    def lower(self, lowering: Lowering, result: Type, *operands: Any) -> Region:
        assert isinstance(self.longest, int)
        sequences = Sequences(operands[-1], self.longest, self.holds_queries)
        given = AttentionOperands(*operands[:-1])._replace(sequences=sequences)
        out: Region = as_tuple(self.attention.lower_call(lowering, given))[0]
        return out


@dataclass(frozen=True)
class PoolSequences(Operator):
    """From float32 [tokens, ...] and the table to a reduction of each sequence's real tokens."""

    function: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.function

    @classmethod
    def names(cls) -> list[str]:
        return []

    def infer(self, x: Type, table: Type) -> Type:
        return x.with_shape([table.shape[0], *x.shape[1:]])

    def lower(self, lowering: Lowering, result: Type, x: Region, table: Region) -> Region:
        return Reduce(self.function).pool(lowering, result, x, table)
