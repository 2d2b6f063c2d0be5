"""Attention, with a block-sparse mask fixed at export or a dense one computed by the program."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from blockwright.cpu.attention import launch
from blockwright.cpu.attention.arguments import MAX_HEAD_SIZE, AttentionSpec, CallArguments, Strided
from blockwright.jit.call import Argument
from blockwright.jit.scalars import f32
from blockwright.layout import Mask, masks
from blockwright.program.graph import Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.operators.elementwise import Elementwise
from blockwright.program.sizes import Size, broadcast, may_be_ascending, may_equal, may_match

_FLOAT32_TINY, _FLOAT32_MAX = map(float, (np.finfo(np.float32).tiny, np.finfo(np.float32).max))
_MAX_KEYS = 1 << 18  # a full pattern has a block for each 64 x 64 of them


@functools.lru_cache(maxsize=32)
def _plain_pattern(length: int, causal: bool) -> Mask:
    return masks.causal(length) if causal else masks.full(length)


@dataclass(frozen=True)
class Attention(Operator):
    """`bw.attention`. A bool `mask` says what may be seen, and a real one is added to the scores.

    It also gives each query's greatest score and its sum of weights, as [batch, heads, 2, queries].
    """

    name = "attention"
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
        (batch, heads, queries, size), keys = q.shape, k.shape[2]
        # Heads lie within positions, so that merging them copies nothing.
        out = lowering.empty(Type("float32", (batch, queries, heads, v.shape[3])))
        out = out.transpose((0, 2, 1, 3))
        tensors = [*map(lowering.with_contiguous_rows, (q, k, v)), out, lowering.empty(result[1])]
        key_mask = None
        if mask is not None:
            mask = mask.expand((batch, heads, queries, keys)).unexpand()
            if mask.dtype == "bool" and mask.shape[1:3] == (1, 1):
                key_mask = lowering.contiguous(mask.expand((batch, 1, 1, keys)))
            else:
                bias = lowering.memoize(
                    (_mask_to_bias, mask, queries), lambda: _mask_to_bias(lowering, mask, queries)
                )
                tensors.append(bias.expand((batch, heads, keys, queries)))

        longest = 1 << (max(queries, keys, 64) - 1).bit_length()
        pattern = self.pattern or _plain_pattern(longest, self.causal)
        q_offset, kv_offset = self.q_offset, self.kv_offset
        assert isinstance(q_offset, int) and isinstance(kv_offset, int)  # noqa: PT018
        spec = AttentionSpec(
            f32, size, v.shape[3], bool(slopes), bool(self.softcap), bias=len(tensors) > 5
        )
        rows = launch.block_rows_touched(pattern, q_offset, queries)
        call = launch.AttentionCall(
            pattern, spec, batch, heads, k.shape[1], queries, rows, self.scale, self.softcap or 1
        )
        slopes = slopes and lowering.contiguous(slopes)
        arguments = CallArguments[Argument](keys, q_offset, kv_offset, key_mask, slopes, 0)
        strided = [Strided(region, *region.strides[:3]) for region in tensors]
        bound = launch.forward(call, lowering.machine).bind(arguments, strided)
        cost = int(batch * heads * queries * keys * (size + v.shape[3] + 16) * pattern.density)
        lowering.add_step(bound, tensors[3:5], cost)
        return out, tensors[4]


def _mask_to_bias(lowering: Lowering, mask: Region, queries: int) -> Region:
    """What the kernel adds: [key][query], with every query written out."""
    by_key = mask.transpose((0, 1, 3, 2))
    bias = lowering.empty(bias_type := Type("float32", (*by_key.shape[:3], queries)))
    if mask.dtype != "bool":
        return lowering.copy(by_key, bias)
    choices = [lowering.constant(np.float32(number)) for number in (0, -math.inf)]
    where = Elementwise("where").instruction(bias_type, (0, 1, 2))
    return lowering.fuse((where,), [by_key, *choices], bias)
