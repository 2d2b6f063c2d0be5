"""Attention's gradients: one kernel by tiles of queries and one by tiles of keys, with no atomics.

Both compute the scores again, and read what `prepare_statistics` wrote for each query. A weight is
e^(score - shift) * factor, and `delta` is the weighted mean of the weights' gradients, less d_lse.
"""

import triton
import triton.language as tl

from blockwright.gpu.attention import shared
from blockwright.gpu.attention.shared import load_rows, select_head, store_rows


@triton.jit
def prepare_statistics(
    lse,
    d_lse,
    shift,
    factor,
    delta,
    q,
    k,
    v,
    d_out,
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
    TRUSTED_LSE: tl.constexpr,
):
    """A large log-sum-exp is too coarse to give the weights, so its softmax is taken again."""
    queries, flat_head, batch, head = shared.locate_queries(sizes, BLOCK_Q, QUERIES, INDEX)
    offsets = flat_head.to(tl.int64) * sizes.q_len + queries.in_tensor
    d_out_head, out_head = select_head(d_out, batch, head), select_head(out, batch, head)
    d_out_rows = load_rows(d_out_head, queries, queries.exists, VALUE, PADDED_VALUE)
    out_rows = load_rows(out_head, queries, queries.exists, VALUE, PADDED_VALUE)
    centre = tl.sum(out_rows.to(tl.float32) * d_out_rows.to(tl.float32), 1)
    maximum = tl.load(lse + offsets, queries.exists, 0.0)
    maximum = tl.where(maximum == float("-inf"), 0.0, maximum)  # it sees no key
    total = tl.full((QUERIES,), 1.0, tl.float32)
    if tl.max(tl.abs(maximum)) > TRUSTED_LSE:
        q_rows = load_rows(select_head(q, batch, head), queries, queries.exists, HEAD, PADDED_HEAD)
        kv_head = head // sizes.heads_per_kv_head
        k_head, v_head = select_head(k, batch, kv_head), select_head(v, batch, kv_head)
        maximum = tl.full((QUERIES,), -3.4028234663852886e38, tl.float32)
        total, centre = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES,), tl.float32)
        first, end = shared.key_step_range(mask, queries, batch, head, BLOCK_K, KEYS)
        for step in range(first, end):
            keys, is_allowed, is_seen = shared.locate_keys(
                step, queries, batch, mask, scoring, sizes, BLOCK_Q, BLOCK_K, KEYS, INDEX
            )
            k_rows = load_rows(k_head, keys, is_seen, HEAD, PADDED_HEAD)
            scores = shared.compute_scores(
                q_rows, k_rows, queries, keys, flat_head, scoring, PRECISION
            )
            weights, decay, maximum, total = shared.advance_softmax(
                scores[0], is_allowed, maximum, total
            )
            v_rows = load_rows(v_head, keys, is_seen, VALUE, PADDED_VALUE)
            d_weights = tl.dot(d_out_rows, tl.trans(v_rows), input_precision=PRECISION)
            if scoring.seed is not None:
                d_weights *= shared.draw_dropout(queries, keys, flat_head, scoring)
            centre = centre * decay + tl.sum(tl.where(is_allowed, weights * d_weights, 0.0), 1)
        total = tl.where(total == 0, 1.0, total)
        centre /= total
    tl.store(shift + offsets, maximum, queries.exists)
    tl.store(factor + offsets, 1 / total, queries.exists)
    centre -= tl.load(d_lse + offsets, queries.exists, 0.0)
    tl.store(delta + offsets, centre, queries.exists)


@triton.jit
def _load_statistics(shift, factor, delta, queries, flat_head, sizes):
    offsets = flat_head.to(tl.int64) * sizes.q_len + queries.in_tensor
    return (
        tl.load(shift + offsets, queries.exists, 0.0)[:, None],
        tl.load(factor + offsets, queries.exists, 0.0)[:, None],
        tl.load(delta + offsets, queries.exists, 0.0)[:, None],
    )


@triton.jit
def _differentiate_scores(
    rows, statistics, is_allowed, queries, keys, flat_head, scoring, PRECISION: tl.constexpr
):
    """The weights after dropout, and the gradient of the scaled scores."""
    q_rows, k_rows, v_rows, d_out_rows = rows
    shift, factor, delta = statistics
    scores, derivative = shared.compute_scores(
        q_rows, k_rows, queries, keys, flat_head, scoring, PRECISION
    )
    # Clamping first keeps the subtraction from fusing with a product that is not yet rounded.
    scores = tl.where(scores > shift, shift, scores)
    weights = tl.where(is_allowed, tl.exp(scores - shift) * factor, 0.0)
    d_weights = tl.dot(d_out_rows, tl.trans(v_rows), input_precision=PRECISION)
    dropped = weights
    if scoring.seed is not None:
        kept = shared.draw_dropout(queries, keys, flat_head, scoring)
        dropped, d_weights = weights * kept, d_weights * kept
    d_scores = tl.where(is_allowed, weights * (d_weights - delta) * derivative, 0.0)
    return dropped.to(q_rows.dtype), d_scores.to(q_rows.dtype)


@triton.jit
def query_gradient(
    shift,
    factor,
    delta,
    q,
    k,
    v,
    d_out,
    dq,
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
    d_out_head = select_head(d_out, batch, head)
    d_out_rows = load_rows(d_out_head, queries, queries.exists, VALUE, PADDED_VALUE)
    statistics = _load_statistics(shift, factor, delta, queries, flat_head, sizes)
    kv_head = head // sizes.heads_per_kv_head
    k_head, v_head = select_head(k, batch, kv_head), select_head(v, batch, kv_head)
    sums = tl.zeros((QUERIES, PADDED_HEAD), tl.float32)
    first, end = shared.key_step_range(mask, queries, batch, head, BLOCK_K, KEYS)
    for step in range(first, end):
        keys, is_allowed, is_seen = shared.locate_keys(
            step, queries, batch, mask, scoring, sizes, BLOCK_Q, BLOCK_K, KEYS, INDEX
        )
        k_rows = load_rows(k_head, keys, is_seen, HEAD, PADDED_HEAD)
        v_rows = load_rows(v_head, keys, is_seen, VALUE, PADDED_VALUE)
        rows = q_rows, k_rows, v_rows, d_out_rows
        d_scores = _differentiate_scores(
            rows, statistics, is_allowed, queries, keys, flat_head, scoring, PRECISION
        )[1]
        sums = tl.dot(d_scores, k_rows, sums, input_precision=PRECISION)
    store_rows(select_head(dq, batch, head), queries, sums * scoring.scale, HEAD)


@triton.jit
def key_gradients(
    shift,
    factor,
    delta,
    q,
    k,
    v,
    d_out,
    dk,
    dv,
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
    """`mask` goes by block column. A program serves every head that shares its keys."""
    block_col, start, flat_kv_head = shared.locate_program(sizes, BLOCK_K, KEYS)
    kv_heads = sizes.heads // sizes.heads_per_kv_head
    batch, kv_head = flat_kv_head // kv_heads, flat_kv_head % kv_heads
    keys = shared.locate_tokens(
        block_col, start, sizes.kv_offset, sizes.kv_len, BLOCK_K, KEYS, INDEX
    )
    is_key = shared.find_real_keys(scoring.key_mask, batch, keys, sizes.kv_len)
    k_rows = load_rows(select_head(k, batch, kv_head), keys, is_key, HEAD, PADDED_HEAD)
    v_rows = load_rows(select_head(v, batch, kv_head), keys, is_key, VALUE, PADDED_VALUE)
    dk_sums = tl.zeros((KEYS, PADDED_HEAD), tl.float32)
    dv_sums = tl.zeros((KEYS, PADDED_VALUE), tl.float32)
    PARTS: tl.constexpr = (BLOCK_Q + QUERIES - 1) // QUERIES
    for member in range(sizes.heads_per_kv_head):
        head = kv_head * sizes.heads_per_kv_head + member
        q_head, d_out_head = select_head(q, batch, head), select_head(d_out, batch, head)
        starts = mask.starts + batch * mask.batch_stride + head * mask.head_stride + block_col
        for step in range(tl.load(starts) * PARTS, tl.load(starts + 1) * PARTS):
            q_start, block_row = step % PARTS * QUERIES, tl.load(mask.others + step // PARTS)
            queries = shared.locate_tokens(
                block_row, q_start, sizes.q_offset, sizes.q_len, BLOCK_Q, QUERIES, INDEX
            )
            is_allowed = shared.read_mask(
                mask, step // PARTS, queries, keys, is_key, BLOCK_Q, BLOCK_K
            )[0]
            q_rows = load_rows(q_head, queries, queries.exists, HEAD, PADDED_HEAD)
            d_out_rows = load_rows(d_out_head, queries, queries.exists, VALUE, PADDED_VALUE)
            rows, flat_head = (q_rows, k_rows, v_rows, d_out_rows), batch * sizes.heads + head
            statistics = _load_statistics(shift, factor, delta, queries, flat_head, sizes)
            weights, d_scores = _differentiate_scores(
                rows, statistics, is_allowed, queries, keys, flat_head, scoring, PRECISION
            )
            dv_sums = tl.dot(tl.trans(weights), d_out_rows, dv_sums, input_precision=PRECISION)
            dk_sums = tl.dot(tl.trans(d_scores), q_rows, dk_sums, input_precision=PRECISION)
    store_rows(select_head(dk, batch, kv_head), keys, dk_sums * scoring.scale, HEAD)
    store_rows(select_head(dv, batch, kv_head), keys, dv_sums, VALUE)
