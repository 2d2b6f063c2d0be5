"""Attention's gradients: one kernel by tiles of queries and one by tiles of keys, with no atomics.

Both compute the scores again, and read the `statistics` that `prepare_statistics` wrote for each
query: a shift, the logarithm of a total, and a delta. A weight is e^(score - shift) / total, and
the delta is the weighted mean of the weights' gradients, less d_lse.
"""

import triton
import triton.language as tl

from blockwright.gpu.attention import masks, tokens
from blockwright.gpu.attention.scoring import (
    LOG2_E,
    LOWEST,
    add_bias,
    advance_softmax,
    compute_scores,
    draw_dropout,
)
from blockwright.gpu.attention.tokens import (
    fill_vector,
    load_rows,
    select_head,
    store_rows,
    zero_matrix,
)


@triton.jit
def prepare_statistics(
    lse,
    d_lse,
    statistics,
    trusted_lse,
    q,
    k,
    v,
    d_out,
    out,
    mask,
    scoring,
    sizes,
    SHAPE: tl.constexpr,
):
    """A large log-sum-exp is too coarse to give the weights, so its softmax is taken again."""
    queries, flat_head = tokens.locate_own(tl.program_id(0), sizes, sizes.queries, SHAPE)
    batch, head, exists = flat_head // sizes.heads, flat_head % sizes.heads, queries.exists
    offsets = tokens.locate_statistics(queries, flat_head, sizes)
    d_out_head, out_head = select_head(d_out, batch, head), select_head(out, batch, head)
    d_out_rows = load_rows(d_out_head, queries, exists, SHAPE.value_dim, SHAPE.padded_value)
    out_rows = load_rows(out_head, queries, exists, SHAPE.value_dim, SHAPE.padded_value)
    centre = tl.sum(out_rows.to(tl.float32) * d_out_rows.to(tl.float32), 1)
    lse_rows = tl.load(lse + offsets, exists, 0.0)
    lse_rows = tl.where(lse_rows == float("-inf"), 0.0, lse_rows)  # it sees no key
    maximum, total = lse_rows / scoring.unit, fill_vector(SHAPE.own, 1.0, tl.float32)
    if tl.max(tl.abs(lse_rows)) > trusted_lse:
        q_head, kv_head = select_head(q, batch, head), head // sizes.heads_per_kv_head
        q_rows = load_rows(q_head, queries, exists, SHAPE.head_dim, SHAPE.padded_head)
        k_head, v_head = select_head(k, batch, kv_head), select_head(v, batch, kv_head)
        maximum = fill_vector(SHAPE.own, LOWEST, tl.float32)
        total, centre = tl.zeros_like(total), tl.zeros_like(centre)
        first, _, end = masks.step_range(mask, queries, batch, head, sizes.keys, SHAPE)
        for step in range(first, end):
            keys, is_allowed, is_loaded = masks.locate_keys(
                step, queries, batch, mask, scoring.key_mask, sizes, SHAPE, False
            )
            k_rows = load_rows(k_head, keys, is_loaded, SHAPE.head_dim, SHAPE.padded_head)
            scores = compute_scores(q_rows, k_rows, queries, keys, flat_head, scoring, SHAPE)[0]
            scores = add_bias(
                scores, queries, keys, step, flat_head, mask, scoring, sizes, SHAPE, False
            )
            weights, decay, maximum, total = advance_softmax(
                scores, is_allowed, maximum, total, scoring.unit
            )
            v_rows = load_rows(v_head, keys, is_loaded, SHAPE.value_dim, SHAPE.padded_value)
            d_weights = tl.dot(d_out_rows, tl.trans(v_rows), input_precision=SHAPE.precision)
            if scoring.seed is not None:
                positions = queries.in_mask[:, None], keys.in_mask[None, :]
                d_weights *= draw_dropout(positions[0], positions[1], flat_head, scoring)
            centre = centre * decay + tl.sum(tl.where(is_allowed, weights * d_weights, 0.0), 1)
        total = tl.where(total == 0, 1.0, total)
        centre /= total
    tl.store(statistics[0] + offsets, maximum, exists)
    tl.store(statistics[1] + offsets, -tl.log2(total), exists)
    tl.store(statistics[2] + offsets, centre - tl.load(d_lse + offsets, exists, 0.0), exists)


@triton.jit
def load_statistics(statistics, queries, exists, flat_head, sizes, AXIS: tl.constexpr):
    """Each with a new `AXIS`, for the keys."""
    offsets = tokens.locate_statistics(queries, flat_head, sizes)
    return (
        tl.expand_dims(tl.load(statistics[0] + offsets, exists, 0.0), AXIS),
        tl.expand_dims(tl.load(statistics[1] + offsets, exists, 0.0), AXIS),
        tl.expand_dims(tl.load(statistics[2] + offsets, exists, 0.0), AXIS),
    )


@triton.jit
def differentiate_scores(scored, d_weights, statistics, is_allowed, positions, flat_head, scoring):
    """The weights after dropout, and the gradient of the scaled scores."""
    scores, derivative = scored
    shift, log_factor, delta = statistics
    # Another pass may have rounded a score otherwise, and a large one by more than e can take.
    excess = tl.minimum(scores - shift, 0.0, propagate_nan=tl.PropagateNan.ALL)
    weights = tl.exp2(tl.fma(excess, scoring.unit * LOG2_E, log_factor))
    dropped = weights
    if scoring.seed is not None:
        kept = draw_dropout(positions[0], positions[1], flat_head, scoring)
        dropped, d_weights = weights * kept, d_weights * kept
    d_scores = weights * (d_weights - delta) * derivative
    return tl.where(is_allowed, dropped, 0.0), tl.where(is_allowed, d_scores, 0.0)


@triton.jit
def _add_query_gradient(
    first, end, sums, operands, mask, scoring, sizes, SHAPE: tl.constexpr, IS_FULL: tl.constexpr
):
    queries, flat_head, q_rows, d_out_rows, statistics, k_head, v_head = operands
    for step in range(first, end):
        keys, is_allowed, is_loaded = masks.locate_keys(
            step, queries, flat_head // sizes.heads, mask, scoring.key_mask, sizes, SHAPE, IS_FULL
        )
        k_rows = load_rows(k_head, keys, is_loaded, SHAPE.head_dim, SHAPE.padded_head)
        v_rows = load_rows(v_head, keys, is_loaded, SHAPE.value_dim, SHAPE.padded_value)
        scores, derivative = compute_scores(
            q_rows, k_rows, queries, keys, flat_head, scoring, SHAPE
        )
        scores = add_bias(
            scores, queries, keys, step, flat_head, mask, scoring, sizes, SHAPE, False
        )
        scored = scores, derivative
        d_weights = tl.dot(d_out_rows, tl.trans(v_rows), input_precision=SHAPE.precision)
        positions = queries.in_mask[:, None], keys.in_mask[None, :]
        d_scores = differentiate_scores(
            scored, d_weights, statistics, is_allowed, positions, flat_head, scoring
        )[1]
        sums = tl.dot(d_scores.to(k_rows.dtype), k_rows, sums, input_precision=SHAPE.precision)
    return sums


@triton.jit
def query_gradient(statistics, q, k, v, d_out, dq, mask, scoring, sizes, SHAPE: tl.constexpr):
    queries, flat_head = tokens.locate_own(tl.program_id(0), sizes, sizes.queries, SHAPE)
    batch, head, exists = flat_head // sizes.heads, flat_head % sizes.heads, queries.exists
    kv_head = head // sizes.heads_per_kv_head
    operands = (
        queries,
        flat_head,
        load_rows(select_head(q, batch, head), queries, exists, SHAPE.head_dim, SHAPE.padded_head),
        load_rows(
            select_head(d_out, batch, head), queries, exists, SHAPE.value_dim, SHAPE.padded_value
        ),
        load_statistics(statistics, queries, exists, flat_head, sizes, 1),
        select_head(k, batch, kv_head),
        select_head(v, batch, kv_head),
    )
    sums = zero_matrix(SHAPE.own, SHAPE.padded_head, tl.float32)
    first, middle, end = masks.step_range(mask, queries, batch, head, sizes.keys, SHAPE)
    if SHAPE.has_full_loop:
        sums = _add_query_gradient(first, middle, sums, operands, mask, scoring, sizes, SHAPE, True)
        first = middle
    sums = _add_query_gradient(first, end, sums, operands, mask, scoring, sizes, SHAPE, False)
    store_rows(select_head(dq, batch, head), queries, sums * scoring.scale, SHAPE.head_dim)


@triton.jit
def _add_key_gradients(
    first, end, sums, operands, mask, scoring, sizes, SHAPE: tl.constexpr, IS_FULL: tl.constexpr
):
    """The scores are [key, query], so that no weight has to be transposed."""
    dk_sums, dv_sums = sums
    keys, flat_head, k_rows, v_rows, statistics, q_head, d_out_head = operands
    for step in range(first, end):
        queries, entry = masks.locate_step(step, mask, sizes.queries, SHAPE, IS_FULL)
        exists = queries.exists
        is_allowed = exists[None, :]
        if not IS_FULL:
            is_allowed = is_allowed & masks.read_pattern(mask, entry, keys, queries, SHAPE)
        q_rows = load_rows(q_head, queries, exists, SHAPE.head_dim, SHAPE.padded_head)
        d_out_rows = load_rows(d_out_head, queries, exists, SHAPE.value_dim, SHAPE.padded_value)
        of_queries = load_statistics(statistics, queries, exists, flat_head, sizes, 0)
        scores, derivative = compute_scores(
            k_rows, q_rows, keys, queries, flat_head, scoring, SHAPE
        )
        scores = add_bias(scores, queries, keys, step, flat_head, mask, scoring, sizes, SHAPE, True)
        scored = scores, derivative
        d_weights = tl.dot(v_rows, tl.trans(d_out_rows), input_precision=SHAPE.precision)
        positions = queries.in_mask[None, :], keys.in_mask[:, None]
        weights, d_scores = differentiate_scores(
            scored, d_weights, of_queries, is_allowed, positions, flat_head, scoring
        )
        weights, d_scores = weights.to(q_rows.dtype), d_scores.to(q_rows.dtype)
        dv_sums = tl.dot(weights, d_out_rows, dv_sums, input_precision=SHAPE.precision)
        dk_sums = tl.dot(d_scores, q_rows, dk_sums, input_precision=SHAPE.precision)
    return dk_sums, dv_sums


@triton.jit
def key_gradients(statistics, q, k, v, d_out, dk, dv, mask, scoring, sizes, SHAPE: tl.constexpr):
    """A program serves every head that shares its keys."""
    keys, flat_kv_head = tokens.locate_own(tl.program_id(0), sizes, sizes.keys, SHAPE)
    kv_heads = sizes.heads // sizes.heads_per_kv_head
    batch, kv_head = flat_kv_head // kv_heads, flat_kv_head % kv_heads
    is_key = masks.find_real_keys(scoring.key_mask, batch, keys, sizes)
    k_rows = load_rows(
        select_head(k, batch, kv_head), keys, is_key, SHAPE.head_dim, SHAPE.padded_head
    )
    v_rows = load_rows(
        select_head(v, batch, kv_head), keys, is_key, SHAPE.value_dim, SHAPE.padded_value
    )
    sums = (
        zero_matrix(SHAPE.own, SHAPE.padded_head, tl.float32),
        zero_matrix(SHAPE.own, SHAPE.padded_value, tl.float32),
    )
    for member in range(sizes.heads_per_kv_head):
        head = kv_head * sizes.heads_per_kv_head + member
        q_head, d_out_head = select_head(q, batch, head), select_head(d_out, batch, head)
        operands = keys, batch * sizes.heads + head, k_rows, v_rows, statistics, q_head, d_out_head
        first, middle, end = masks.step_range(mask, keys, batch, head, sizes.queries, SHAPE)
        if SHAPE.has_full_loop:
            sums = _add_key_gradients(
                first, middle, sums, operands, mask, scoring, sizes, SHAPE, True
            )
            first = middle
        sums = _add_key_gradients(first, end, sums, operands, mask, scoring, sizes, SHAPE, False)
    # Padding was not masked in the loops, where it reaches only its own rows.
    dk_rows = tl.where(is_key[:, None], sums[0] * scoring.scale, 0.0)
    store_rows(select_head(dk, batch, kv_head), keys, dk_rows, SHAPE.head_dim)
    dv_rows = tl.where(is_key[:, None], sums[1], 0.0)
    store_rows(select_head(dv, batch, kv_head), keys, dv_rows, SHAPE.value_dim)
