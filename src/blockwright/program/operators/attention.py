"""Attention, with a block-sparse mask fixed at export or a dense one computed by the program."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from blockwright.core.integers import next_power_of_two
from blockwright.cpu.attention import integer, launch
from blockwright.cpu.attention.arguments import (
    MAX_HEAD_SIZE,
    AttentionSpec,
    BiasArguments,
    CallArguments,
    Strided,
)
from blockwright.cpu.attention.block_row import OUT, K, Q, V
from blockwright.cpu.attention.forward import STATISTICS
from blockwright.jit.call import Argument, Call
from blockwright.jit.scalars import f32
from blockwright.layout import Mask, masks
from blockwright.program.graph import Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.operators.elementwise import Elementwise
from blockwright.program.sizes import Size, broadcast, may_be_ascending, may_equal, may_match

_FLOAT32_TINY, _FLOAT32_MAX = map(float, (np.finfo(np.float32).tiny, np.finfo(np.float32).max))
_MAX_KEYS = 1 << 18  # a full pattern has a block for each 64 x 64 of them
_FEW_QUERIES = 8  # up to here, rounding the keys and values takes longer than it saves


@functools.lru_cache(maxsize=32)
def _plain_pattern(length: int, causal: bool) -> Mask:
    return masks.causal(length) if causal else masks.full(length)


class Sequences(NamedTuple):
    """How keys and values, and perhaps queries, that have no batch axis divide into sequences."""

    table: Region
    longest: int
    holds_queries: bool


class AttentionOperands(NamedTuple):
    q: Region
    k: Region
    v: Region
    mask: Region | None
    slopes: Region | None
    sequences: Sequences | None = None
    learned: Region | None = None
    """A learned bias as the kernel reads it: [batch, heads, table], or blocks."""

    @property
    def scores_shape(self) -> tuple[int, int, int, int]:
        """As if the sequences were padded."""
        batch, heads, queries, _ = self.q.shape
        if self.sequences is None:
            return batch, heads, queries, self.k.shape[2]
        table, longest, holds_queries = self.sequences
        return table.shape[0], heads, longest if holds_queries else queries, longest

    @property
    def unpadded(self) -> tuple[int, ...]:
        if self.sequences is None:
            return ()
        return (Q, K, V, OUT, STATISTICS) if self.sequences.holds_queries else (K, V)

    @property
    def products(self) -> int:
        """An exponential counts as 16."""
        for_each_score = self.q.shape[3] + self.v.shape[3] + 16
        return math.prod(self.q.shape[:3]) * self.scores_shape[3] * for_each_score

    def empty_result(self, lowering: Lowering) -> Region:
        """Heads lie within positions, so that merging them copies nothing."""
        batch, heads, queries, _ = self.q.shape
        out = lowering.empty(Type("float32", (batch, queries, heads, self.v.shape[3])))
        return out.transpose((0, 2, 1, 3))

    def bind(
        self,
        prepared: launch.AttentionLaunch,
        arguments: CallArguments[Argument],
        tensors: list[Region],
    ) -> Call:
        strided = [Strided(region, *region.strides[:3]) for region in tensors]
        for number in self.unpadded:
            if number < len(tensors):
                token_stride = tensors[number].strides[3 if number == STATISTICS else 2]
                strided[number] = strided[number]._replace(batch=token_stride)
        learned = None
        if (bias := self.learned) is not None:
            (batch, head), size = bias.strides[:2], math.prod(bias.shape[2:])
            learned = BiasArguments[Argument](bias, batch, head, size, None, None, 1)
        return prepared.bind(arguments, strided, self.sequences and self.sequences.table, learned)


@dataclass(frozen=True)
class Attention(Operator):
    """`bw.attention`. A bool `mask` says what may be seen, and a real one is added to the scores.

    It also gives each query's greatest score and its sum of weights, as [batch, heads, 2, queries].
    """

    name = "attention"
    rounds_to_bfloat16: ClassVar[bool] = False
    scale: float
    causal: bool = False
    pattern: Mask | None = None
    q_offset: Size = 0
    kv_offset: Size = 0
    softcap: float | None = None

    def infer(
        self, q: Type, k: Type, v: Type, mask: Type | None, slopes: Type | None
    ) -> tuple[Type, Type]:
        are_real = all((operand.dtype, operand.rank) == ("float32", 4) for operand in (q, k, v))
        require(are_real, "it takes 4 real axes")
        (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
        fits = may_match(k.shape, (batch, key_heads, keys, size))
        fits = fits and may_match(k.shape[:3], v.shape[:3]) and key_heads != 0
        require(fits and may_equal(heads // key_heads * key_heads, heads), "q, k and v differ")
        fits = may_be_ascending(1, size, MAX_HEAD_SIZE) and may_be_ascending(
            1, v.shape[3], MAX_HEAD_SIZE
        )
        require(fits, f"a head's size must be from 1 to {MAX_HEAD_SIZE}")
        require(abs(self.scale) <= _FLOAT32_MAX, "the scale must be finite")
        if self.softcap is not None:
            require(_FLOAT32_TINY <= self.softcap <= _FLOAT32_MAX, "softcap must be positive")
        scores = batch, heads, queries, keys
        if mask is not None:
            require(mask.dtype in ("bool", "float32"), "the mask must be bool or float32")
            require(may_match(broadcast(scores, mask.shape), scores), "the mask does not fit")
        if slopes is not None:
            fits = slopes.dtype == "float32" and may_match(slopes.shape, scores[:2])
            require(fits, "each head needs one slope")
        self._check_pattern(*scores)
        return q.with_shape([*scores[:3], v.shape[3]]), q.with_shape([batch, heads, 2, queries])

    def _check_pattern(self, batch: Size, heads: Size, queries: Size, keys: Size) -> None:
        require(may_be_ascending(1, keys), "there are no keys")
        if self.pattern is None:
            require((self.q_offset, self.kv_offset) == (0, 0), "offsets need a pattern")
            for length in (queries, keys):
                require(may_be_ascending(length, _MAX_KEYS), f"the limit is {_MAX_KEYS:,} tokens")
            return
        shape = self.pattern.shape
        fits = (
            (shape[0] == 1 or may_equal(shape[0], batch))
            and (shape[1] == 1 or may_equal(shape[1], heads))
            and may_be_ascending(0, self.q_offset, shape[2] - queries)
            and may_be_ascending(0, self.kv_offset, shape[3] - keys)
        )
        require(fits and not self.causal, f"the pattern's shape, {shape}, does not fit")

    def reference(
        self,
        q: np.ndarray,
        k: np.ndarray,
        v: np.ndarray,
        mask: np.ndarray | None,
        slopes: np.ndarray | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        k, v = (np.repeat(array.astype(float), q.shape[1] // k.shape[1], 1) for array in (k, v))
        rows = np.arange(q.shape[2])[:, None] + np.array(self.q_offset)
        cols = np.arange(k.shape[2]) + np.array(self.kv_offset)
        allowed = cols <= rows if self.causal else np.array(True)
        if self.pattern is not None:
            allowed = self.pattern.to_dense().reshape(self.pattern.shape)[:, :, rows, cols]
        with np.errstate(all="ignore"):
            scores = q @ k.mT * self.scale
            if self.softcap is not None:
                scores = np.tanh(scores / self.softcap) * self.softcap
            if slopes is not None:
                scores = scores - slopes[..., None, None] * abs(rows - cols)
            if mask is not None:
                allowed, scores = (
                    (allowed & mask, scores) if mask.dtype == bool else (allowed, scores + mask)
                )
            scores = np.where(allowed, scores, -math.inf)
            peak = scores.max(-1, keepdims=True).clip(-_FLOAT32_MAX)
            weights = np.exp(scores - peak)
            total = weights.sum(-1, keepdims=True)
            out = np.where(total == 0, 0, weights @ v / total)
        return out.astype(np.float32), np.concatenate([peak, total], -1).mT.astype(np.float32)

    def lower(
        self,
        lowering: Lowering,
        result: tuple[Type, Type],
        q: Region,
        k: Region,
        v: Region,
        mask: Region | None,
        slopes: Region | None,
    ) -> tuple[Region, Region]:
        return self.lower_call(lowering, AttentionOperands(q, k, v, mask, slopes))

    def lower_call(self, lowering: Lowering, operands: AttentionOperands) -> tuple[Region, Region]:
        q, _, v, mask, slopes, _, learned = operands
        batch, heads, queries, keys = operands.scores_shape
        out = operands.empty_result(lowering)
        statistics = lowering.empty(Type("float32", (*q.shape[:2], 2, q.shape[2])))
        tensors = [*map(lowering.with_contiguous_rows, operands[:3]), out, statistics]
        key_mask = None
        if mask is not None:
            mask = mask.expand((batch, heads, queries, keys)).unexpand()
            if mask.dtype == "bool" and mask.shape[1:3] == (1, 1) and not operands.sequences:
                key_mask = lowering.contiguous(mask.expand((batch, 1, 1, keys)))
            else:
                bias = lowering.memoize(
                    (_mask_to_bias, mask, queries), lambda: _mask_to_bias(lowering, mask, queries)
                )
                tensors.append(bias.expand((batch, heads, keys, queries)))

        sizes = q.shape[3], v.shape[3]
        spec = AttentionSpec(f32, *sizes, bool(slopes), bool(self.softcap), bias=len(tensors) > 5)
        if learned is not None:
            spec = replace(
                spec, distance_bias=len(learned.shape) == 3, block_bias=len(learned.shape) == 5
            )
        call = self._describe_call(replace(spec, dots=self.rounds_to_bfloat16), operands)
        slopes = slopes and lowering.contiguous(slopes)
        offsets: Any = self.q_offset, self.kv_offset
        arguments = CallArguments[Argument](keys, offsets[0], offsets[1], key_mask, slopes, 0)
        bound = operands.bind(launch.forward(call, lowering.machine), arguments, tensors)
        lowering.add_step(bound, tensors[3:5], int(operands.products * call.mask.density))
        return out, statistics

    def _describe_call(
        self, spec: AttentionSpec, operands: AttentionOperands
    ) -> launch.AttentionCall:
        batch, heads, queries, keys = operands.scores_shape
        longest = next_power_of_two(max(queries, keys, 64))
        pattern = self.pattern or _plain_pattern(longest, self.causal)
        assert isinstance(self.q_offset, int)
        rows = launch.block_rows_touched(pattern, self.q_offset, queries)
        spec, key_heads = replace(spec, unpadded=operands.unpadded), operands.k.shape[1]
        return launch.AttentionCall(
            pattern, spec, batch, heads, key_heads, queries, rows, self.scale, self.softcap or 1
        )


@dataclass(frozen=True)
class IntegerAttention(Attention):
    """Attention whose two products may be taken in bytes. It gives no statistics.

    They are where no mask is left, and there are enough queries to fill the vectors. The reference
    does not round.
    """

    name = "integer_attention"

    def infer(  # type: ignore[override]
        self, q: Type, k: Type, v: Type, mask: Type | None, slopes: Type | None
    ) -> Type:
        is_plain = not (self.causal or self.pattern or self.softcap or slopes)
        require(is_plain, "it cannot be causal, or have a pattern, a softcap or slopes")
        return super().infer(q, k, v, mask, slopes)[0]

    def reference(self, *operands: Any) -> np.ndarray:  # type: ignore[override]
        return super().reference(*operands)[0]

    def lower_call(self, lowering: Lowering, operands: AttentionOperands) -> Region:  # type: ignore[override]
        q, _, v, mask, *_ = operands
        _, _, queries, keys = operands.scores_shape
        has_few_queries = queries <= _FEW_QUERIES and Q not in operands.unpadded
        if mask or has_few_queries or not integer.takes_sizes(q.shape[3], v.shape[3]):
            return super().lower_call(lowering, operands)[0]
        out = operands.empty_result(lowering)
        tensors = [*map(lowering.with_contiguous_rows, operands[:3]), out]
        call = self._describe_call(AttentionSpec(f32, q.shape[3], v.shape[3]), operands)
        prepared = launch.integer_forward(call, keys, lowering.machine)
        bound = operands.bind(prepared, CallArguments[Argument](keys, 0, 0, None, None, 0), tensors)
        lowering.add_step(bound, [out], operands.products // 3)
        return out


@dataclass(frozen=True)
class BFloat16Attention(Attention):
    """Its two products are taken in bfloat16 where the CPU gains by that.

    They are not for so few queries that they would not fill a vector. The reference does not round.
    """

    name = "bfloat16_attention"
    rounds_to_bfloat16 = True


def _mask_to_bias(lowering: Lowering, mask: Region, queries: int) -> Region:
    """What the kernel adds: [key][query], with every query written out."""
    by_key = mask.transpose((0, 1, 3, 2))
    bias = lowering.empty(bias_type := Type("float32", (*by_key.shape[:3], queries)))
    if mask.dtype != "bool":
        return lowering.copy(by_key, bias)
    choices = [lowering.constant(np.float32(number)) for number in (0, -math.inf)]
    where = Elementwise("where").instruction(bias_type, (0, 1, 2))
    return lowering.fuse((where,), [by_key, *choices], bias)
