"""Attention's gradients: one kernel by tiles of queries and one by tiles of keys, with no atomics.

Both compute the scores again. `delta` is each query's out . d_out, less its d_lse.
"""

import triton
import triton.language as tl

from blockwright.gpu.attention import scores as shared


@triton.jit
def _weights_and_gradient(
    query_rows,
    key_rows,
    value_rows,
    grad_rows,
    log_total,
    delta,
    is_allowed,
    query_at,
    key_at,
    number,
    slopes,
    seed,
    scale,
    softcap,
    dropout,
    PRECISION: tl.constexpr,
):
    """The weights after dropout, and the gradient of the scaled scores."""
    scores = tl.dot(query_rows, tl.trans(key_rows), input_precision=PRECISION) * scale
    scores, derivative = shared.modified(scores, softcap, slopes, number, query_at, key_at)
    # A huge score may round above its own log-sum-exp.
    excess = scores - log_total[:, None]
    weights = tl.where(is_allowed, tl.exp(tl.where(excess > 0, 0.0, excess)), 0.0)
    d_weights = tl.dot(grad_rows, tl.trans(value_rows), input_precision=PRECISION)
    dropped = weights
    if seed is not None:
        factor = shared.kept(seed, dropout, number, query_at, key_at)
        dropped, d_weights = weights * factor, d_weights * factor
    d_scores = tl.where(is_allowed, weights * (d_weights - delta[:, None]) * derivative, 0.0)
    return dropped.to(query_rows.dtype), d_scores.to(query_rows.dtype)


@triton.jit
def query_gradient(
    q,
    k,
    v,
    d_out,
    lse,
    deltas,
    dq,
    q_strides,
    k_strides,
    v_strides,
    d_out_strides,
    dq_strides,
    starts,
    others,
    patterns,
    bits,
    key_mask,
    slopes,
    seed,
    scale,
    softcap,
    dropout,
    sizes,
    planes,
    first_block,
    block_count,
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
    heads, group, q_len, kv_len, q_offset, kv_offset = sizes
    row, start, number = shared.place(first_block, block_count, BLOCK_Q, QUERIES)
    batch, head = number // heads, number % heads
    _, query_at, queries, is_query = shared.run_in_block(
        row, start, q_offset, q_len, BLOCK_Q, QUERIES, INDEX
    )
    query_rows = shared.load_rows(
        shared.head_of(q, q_strides, batch, head),
        q_strides[2],
        queries,
        is_query,
        HEAD,
        PADDED_HEAD,
    )
    grad_rows = shared.load_rows(
        shared.head_of(d_out, d_out_strides, batch, head),
        d_out_strides[2],
        queries,
        is_query,
        VALUE,
        PADDED_VALUE,
    )
    at = number.to(tl.int64) * q_len + queries
    log_total, delta = tl.load(lse + at, is_query, 0.0), tl.load(deltas + at, is_query, 0.0)
    k = shared.head_of(k, k_strides, batch, head // group)
    v = shared.head_of(v, v_strides, batch, head // group)
    sums = tl.zeros((QUERIES, PADDED_HEAD), tl.float32)
    PARTS: tl.constexpr = (BLOCK_K + KEYS - 1) // KEYS
    starts += batch * planes[0] + head * planes[1] + row
    end = tl.load(starts + 1) * PARTS * tl.max(is_query.to(tl.int32))
    for step in range(tl.load(starts) * PARTS, end):
        within, key_at, keys, is_key = shared.run_in_block(
            tl.load(others + step // PARTS),
            step % PARTS * KEYS,
            kv_offset,
            kv_len,
            BLOCK_K,
            KEYS,
            INDEX,
        )
        is_key = shared.unpadded(key_mask, batch, keys, is_key, kv_len)
        is_allowed, is_seen = shared.allowed(
            bits,
            tl.load(patterns + step // PARTS),
            start,
            is_query,
            within,
            is_key,
            BLOCK_Q,
            BLOCK_K,
        )
        key_rows = shared.load_rows(k, k_strides[2], keys, is_seen, HEAD, PADDED_HEAD)
        value_rows = shared.load_rows(v, v_strides[2], keys, is_seen, VALUE, PADDED_VALUE)
        d_scores = _weights_and_gradient(
            query_rows,
            key_rows,
            value_rows,
            grad_rows,
            log_total,
            delta,
            is_allowed,
            query_at,
            key_at,
            number,
            slopes,
            seed,
            scale,
            softcap,
            dropout,
            PRECISION,
        )[1]
        sums = tl.dot(d_scores, key_rows, sums, input_precision=PRECISION)
    shared.store_rows(
        shared.head_of(dq, dq_strides, batch, head),
        dq_strides[2],
        queries,
        is_query,
        sums * scale,
        HEAD,
    )


@triton.jit
def key_gradients(
    q,
    k,
    v,
    d_out,
    lse,
    deltas,
    dk,
    dv,
    q_strides,
    k_strides,
    v_strides,
    d_out_strides,
    dk_strides,
    dv_strides,
    starts,
    others,
    patterns,
    bits,
    key_mask,
    slopes,
    seed,
    scale,
    softcap,
    dropout,
    sizes,
    planes,
    first_block,
    block_count,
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
    """The tables go by block column. A program serves every head that shares its keys."""
    heads, group, q_len, kv_len, q_offset, kv_offset = sizes
    col, start, number = shared.place(first_block, block_count, BLOCK_K, KEYS)
    batch, key_head = number // (heads // group), number % (heads // group)
    within, key_at, keys, exists = shared.run_in_block(
        col, start, kv_offset, kv_len, BLOCK_K, KEYS, INDEX
    )
    is_key = shared.unpadded(key_mask, batch, keys, exists, kv_len)
    key_rows = shared.load_rows(
        shared.head_of(k, k_strides, batch, key_head), k_strides[2], keys, is_key, HEAD, PADDED_HEAD
    )
    value_rows = shared.load_rows(
        shared.head_of(v, v_strides, batch, key_head),
        v_strides[2],
        keys,
        is_key,
        VALUE,
        PADDED_VALUE,
    )
    key_sums = tl.zeros((KEYS, PADDED_HEAD), tl.float32)
    value_sums = tl.zeros((KEYS, PADDED_VALUE), tl.float32)
    PARTS: tl.constexpr = (BLOCK_Q + QUERIES - 1) // QUERIES
    for member in range(group):
        head = key_head * group + member
        own_q, own_grad = (
            shared.head_of(q, q_strides, batch, head),
            shared.head_of(d_out, d_out_strides, batch, head),
        )
        edges = starts + batch * planes[0] + head * planes[1] + col
        for step in range(tl.load(edges) * PARTS, tl.load(edges + 1) * PARTS):
            first = step % PARTS * QUERIES
            _, query_at, queries, is_query = shared.run_in_block(
                tl.load(others + step // PARTS), first, q_offset, q_len, BLOCK_Q, QUERIES, INDEX
            )
            is_allowed = shared.allowed(
                bits,
                tl.load(patterns + step // PARTS),
                first,
                is_query,
                within,
                is_key,
                BLOCK_Q,
                BLOCK_K,
            )[0]
            query_rows = shared.load_rows(own_q, q_strides[2], queries, is_query, HEAD, PADDED_HEAD)
            grad_rows = shared.load_rows(
                own_grad, d_out_strides[2], queries, is_query, VALUE, PADDED_VALUE
            )
            at = (batch * heads + head).to(tl.int64) * q_len + queries
            log_total, delta = tl.load(lse + at, is_query, 0.0), tl.load(deltas + at, is_query, 0.0)
            weights, d_scores = _weights_and_gradient(
                query_rows,
                key_rows,
                value_rows,
                grad_rows,
                log_total,
                delta,
                is_allowed,
                query_at,
                key_at,
                batch * heads + head,
                slopes,
                seed,
                scale,
                softcap,
                dropout,
                PRECISION,
            )
            value_sums = tl.dot(tl.trans(weights), grad_rows, value_sums, input_precision=PRECISION)
            key_sums = tl.dot(tl.trans(d_scores), query_rows, key_sums, input_precision=PRECISION)
    shared.store_rows(
        shared.head_of(dk, dk_strides, batch, key_head),
        dk_strides[2],
        keys,
        exists,
        key_sums * scale,
        HEAD,
    )
    shared.store_rows(
        shared.head_of(dv, dv_strides, batch, key_head),
        dv_strides[2],
        keys,
        exists,
        value_sums,
        VALUE,
    )
