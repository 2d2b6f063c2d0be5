"""softmax(Q K.T) V for one tile of queries, with a running maximum and sum."""

import triton
import triton.language as tl

from blockwright.gpu.attention import shared
from blockwright.gpu.attention.shared import load_rows, select_head, store_rows


@triton.jit
def attend(
    lse,
    q,
    k,
    v,
    out,
    mask,
    scoring,
    sizes,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
):
    queries, flat_head, batch, head = shared.locate_queries(sizes, BLOCK_Q, QUERIES, INDEX)
    q_rows = load_rows(select_head(q, batch, head), queries, queries.exists, HEAD, PADDED_HEAD)
    kv_head = head // sizes.heads_per_kv_head
    k_head, v_head = select_head(k, batch, kv_head), select_head(v, batch, kv_head)
    # Being finite, this maximum never makes inf - inf.
    maximum = tl.full((QUERIES,), -3.4028234663852886e38, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, PADDED_VALUE), tl.float32)
    first, end = shared.key_step_range(mask, queries, batch, head, BLOCK_K, KEYS)
    for step in range(first, end):
        keys, is_allowed, is_seen = shared.locate_keys(
            step, queries, batch, mask, scoring, sizes, BLOCK_Q, BLOCK_K, KEYS, INDEX
        )
        k_rows = load_rows(k_head, keys, is_seen, HEAD, PADDED_HEAD)
        scores = shared.compute_scores(q_rows, k_rows, queries, keys, flat_head, scoring, PRECISION)
        weights, decay, maximum, total = shared.advance_softmax(
            scores[0], is_allowed, maximum, total
        )
        if scoring.seed is not None:
            weights *= shared.draw_dropout(queries, keys, flat_head, scoring)
        v_rows = load_rows(v_head, keys, is_seen, VALUE, PADDED_VALUE)
        weights = weights.to(v_rows.dtype)
        sums = tl.dot(weights, v_rows, sums * decay[:, None], input_precision=PRECISION)
    sees_nothing = total == 0
    total = tl.where(sees_nothing, 1.0, total)
    result = tl.where(sees_nothing[:, None], 0.0, sums / total[:, None])
    store_rows(select_head(out, batch, head), queries, result, VALUE)
    lse_rows = tl.where(sees_nothing, float("-inf"), maximum + tl.log(total))
    pointers = lse + flat_head.to(tl.int64) * sizes.q_len + queries.in_tensor
    tl.store(pointers, lse_rows, queries.exists)
