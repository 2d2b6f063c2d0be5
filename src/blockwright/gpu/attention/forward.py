"""softmax(Q K.T) V for one tile of queries, with a running maximum and sum."""

import triton
import triton.language as tl

from blockwright.gpu.attention import scores as shared


@triton.jit
def attend(
    q,
    k,
    v,
    out,
    lse,
    q_strides,
    k_strides,
    v_strides,
    out_strides,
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
    own = shared.load_rows(
        shared.head_of(q, q_strides, batch, head),
        q_strides[2],
        queries,
        is_query,
        HEAD,
        PADDED_HEAD,
    )
    k = shared.head_of(k, k_strides, batch, head // group)
    v = shared.head_of(v, v_strides, batch, head // group)
    # Being finite, this maximum never makes inf - inf.
    most = tl.full((QUERIES,), -3.4028234663852886e38, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, PADDED_VALUE), tl.float32)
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
        scores = tl.dot(own, tl.trans(key_rows), input_precision=PRECISION) * scale
        scores = shared.modified(scores, softcap, slopes, number, query_at, key_at)[0]
        scores = tl.where(is_allowed, scores, float("-inf"))
        higher = tl.maximum(most, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(most - higher)
        most, total = higher, total * decay + tl.sum(weights, 1)
        if seed is not None:
            weights *= shared.kept(seed, dropout, number, query_at, key_at)
        value_rows = shared.load_rows(v, v_strides[2], keys, is_seen, VALUE, PADDED_VALUE)
        sums = tl.dot(
            weights.to(value_rows.dtype),
            value_rows,
            sums * decay[:, None],
            input_precision=PRECISION,
        )
    sees_nothing = total == 0
    total = tl.where(sees_nothing, 1.0, total)
    result = tl.where(sees_nothing[:, None], 0.0, sums / total[:, None])
    shared.store_rows(
        shared.head_of(out, out_strides, batch, head),
        out_strides[2],
        queries,
        is_query,
        result,
        VALUE,
    )
    log_total = tl.where(sees_nothing, float("-inf"), most + tl.log(total))
    tl.store(lse + number.to(tl.int64) * q_len + queries, log_total, is_query)
