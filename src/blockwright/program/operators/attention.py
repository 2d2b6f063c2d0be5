"""Attention, with a block-sparse mask fixed at export or a dense one computed by the program."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from blockwright.cpu.attention import launch
from blockwright.cpu.attention.arguments import MAX_HEAD_SIZE, AttentionSpec, CallArguments
from blockwright.jit.scalars import f32
from blockwright.layout import Mask, masks
from blockwright.program.graph import Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.lower.steps import Own, Word
from blockwright.program.operators.elementwise import Elementwise
from blockwright.program.sizes import Size, broadcast, may_equal, may_match, may_rise

_SMALLEST, _LARGEST = map(float, (np.finfo(np.float32).tiny, np.finfo(np.float32).max))
_MOST_KEYS = 1 << 18  # a full pattern has a block for each 64 x 64 of them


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
        require(
            all((own.dtype, own.rank) == ("float32", 4) for own in (q, k, v)),
            "it takes 4 real axes",
        )
        (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
        fits = may_match(k.shape, (batch, key_heads, keys, size)) and may_match(
            k.shape[:3], v.shape[:3]
        )
        require(
            fits and key_heads != 0 and may_equal(heads // key_heads * key_heads, heads),
            "q, k and v differ",
        )
        for own in (size, v.shape[3]):
            require(
                may_rise(1, own, MAX_HEAD_SIZE), f"a head's size must be from 1 to {MAX_HEAD_SIZE}"
            )
        require(abs(self.scale) <= _LARGEST, "the scale must be finite")
        require(
            self.softcap is None or _SMALLEST <= self.softcap <= _LARGEST,
            "softcap must be positive",
        )
        scores = batch, heads, queries, keys
        if mask is not None:
            require(mask.dtype in ("bool", "float32"), "the mask must be bool or float32")
            require(may_match(broadcast(scores, mask.shape), scores), "the mask does not fit")
        require(
            slopes is None or (slopes.dtype == "float32" and may_match(slopes.shape, scores[:2])),
            "each head needs one slope",
        )
        self._check_pattern(*scores)
        return q.with_shape([*scores[:3], v.shape[3]]), q.with_shape([batch, heads, 2, queries])

    def _check_pattern(self, batch: Size, heads: Size, queries: Size, keys: Size) -> None:
        require(may_rise(1, keys), "there are no keys")
        if self.pattern is None:
            require((self.q_offset, self.kv_offset) == (0, 0), "offsets need a pattern")
            for length in (queries, keys):
                require(may_rise(length, _MOST_KEYS), f"the limit is {_MOST_KEYS:,} tokens")
            return
        shape = self.pattern.shape
        fits = all(
            own == 1 or may_equal(own, n) for own, n in zip(shape, (batch, heads), strict=False)
        )
        for offset, length, most in (
            (self.q_offset, queries, shape[2]),
            (self.kv_offset, keys, shape[3]),
        ):
            fits = fits and may_rise(0, offset, most - length)
        require(fits and not self.causal, f"the pattern's shape, {shape}, does not fit")

    def reference(
        self,
        q: np.ndarray,
        k: np.ndarray,
        v: np.ndarray,
        mask: np.ndarray | None,
        slopes: np.ndarray | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        k, v = (np.repeat(own.astype(float), q.shape[1] // k.shape[1], 1) for own in (k, v))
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
            most = scores.max(-1, keepdims=True).clip(-_LARGEST)
            shares = np.exp(scores - most)
            total = shares.sum(-1, keepdims=True)
            out = np.where(total == 0, 0, shares @ v / total)
        return out.astype(np.float32), np.concatenate([most, total], -1).mT.astype(np.float32)

    def lower(
        self,
        plan: Lowering,
        result: tuple[Type, Type],
        q: Region,
        k: Region,
        v: Region,
        mask: Region | None,
        slopes: Region | None,
    ) -> tuple[Region, Region]:
        (batch, heads, queries, size), keys = q.shape, k.shape[2]
        # Heads lie within positions, so that merging them copies nothing.
        out = plan.empty(Type("float32", (batch, queries, heads, v.shape[3]))).transposed(
            (0, 2, 1, 3)
        )
        tensors = [*map(plan.with_contiguous_rows, (q, k, v)), out, plan.empty(result[1])]
        key_mask = None
        if mask is not None:
            mask = mask.expanded((batch, heads, queries, keys)).unexpanded()
            if mask.dtype == "bool" and mask.shape[1:3] == (1, 1):
                key_mask = plan.contiguous(mask.expanded((batch, 1, 1, keys)))
            else:
                bias = plan.once((_as_bias, mask, queries), lambda: _as_bias(plan, mask, queries))
                tensors.append(bias.expanded((batch, heads, keys, queries)))

        longest = 1 << (max(queries, keys, 64) - 1).bit_length()
        pattern = self.pattern or _plain_pattern(longest, self.causal)
        q_offset, kv_offset = self.q_offset, self.kv_offset
        assert isinstance(q_offset, int) and isinstance(kv_offset, int)  # noqa: PT018
        form = AttentionSpec(
            f32, size, v.shape[3], bool(slopes), bool(self.softcap), bias=len(tensors) > 5
        )
        rows = launch.block_rows_touched(pattern, q_offset, queries)
        call = launch.AttentionCall(
            pattern, form, batch, heads, k.shape[1], queries, rows, self.scale, self.softcap or 1
        )
        ready = launch.forward(call, plan.machine)
        plan.kept.append(pattern)
        slopes = slopes and plan.contiguous(slopes)
        moment = CallArguments[Word | None](keys, q_offset, kv_offset, key_mask, slopes, None)
        words: list[Any] = [
            Own.SCRATCH,
            *moment,
            *(word for own in tensors for word in (own, *own.strides[:3])),
        ]
        cost = int(batch * heads * queries * keys * (size + v.shape[3] + 16) * pattern.density)
        plan.call(ready.fixed, words, tensors[3:5], cost, scratch_bytes=ready.scratch_bytes)
        return out, tensors[4]


def _as_bias(plan: Lowering, mask: Region, queries: int) -> Region:
    """What the kernel adds: [key][query], with every query written out."""
    turned = mask.transposed((0, 1, 3, 2))
    bias = plan.empty(kind := Type("float32", (*turned.shape[:3], queries)))
    if mask.dtype != "bool":
        return plan.copy(turned, bias)
    choices = [plan.constant(np.float32(number)) for number in (0, -math.inf)]
    return plan.rows((Elementwise("where").instruction(kind, (0, 1, 2)),), [turned, *choices], bias)
