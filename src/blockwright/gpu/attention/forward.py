"""softmax(Q K.T) V for one tile of queries, with a running maximum and sum."""

import triton
import triton.language as tl

from blockwright.gpu.attention import masks, tokens
from blockwright.gpu.attention.scoring import (
    LOWEST,
    add_bias,
    advance_softmax,
    compute_scores,
    draw_dropout,
    exponentiate,
)
from blockwright.gpu.attention.tokens import (
    fill_vector,
    load_rows,
    select_head,
    store_rows,
    zero_matrix,
)
from blockwright.gpu.common.splitting import arrives_last, load_part


@triton.jit
def _attend_to(
    first, end, state, operands, mask, scoring, sizes, SHAPE: tl.constexpr, IS_FULL: tl.constexpr
):
    maximum, total, sums = state
    queries, flat_head, q_rows, k_head, v_head = operands
    for step in range(first, end):
        keys, is_allowed, is_loaded = masks.locate_keys(
            step, queries, flat_head // sizes.heads, mask, scoring.key_mask, sizes, SHAPE, IS_FULL
        )
        k_rows = load_rows(k_head, keys, is_loaded, SHAPE.head_dim, SHAPE.padded_head)
        scores = compute_scores(q_rows, k_rows, queries, keys, flat_head, scoring, SHAPE)[0]
        scores = add_bias(
            scores, queries, keys, step, flat_head, mask, scoring, sizes, SHAPE, False
        )
        weights, decay, maximum, total = advance_softmax(
            scores, is_allowed, maximum, total, scoring.unit
        )
        if scoring.seed is not None:
            positions = queries.in_mask[:, None], keys.in_mask[None, :]
            weights *= draw_dropout(positions[0], positions[1], flat_head, scoring)
        v_rows = load_rows(v_head, keys, is_loaded, SHAPE.value_dim, SHAPE.padded_value)
        weights = weights.to(v_rows.dtype)
        sums = tl.dot(weights, v_rows, sums * decay[:, None], input_precision=SHAPE.precision)
    return maximum, total, sums


@triton.jit
def _merge_parts(state, exists, parts, counter, own, count, unit, SHAPE: tl.constexpr):
    """As `splitting.add_parts`, for softmaxes. A part is its sums, its maxima and its totals."""
    maximum, total, sums = state
    SUMS: tl.constexpr = SHAPE.own * SHAPE.padded_value
    SIZE: tl.constexpr = SUMS + 2 * SHAPE.own
    rows = tl.arange(0, SHAPE.own)
    of_sums = parts + rows[:, None] * SHAPE.padded_value + tl.arange(0, SHAPE.padded_value)[None, :]
    of_maxima, of_totals = parts + SUMS + rows, parts + SUMS + SHAPE.own + rows
    tl.store(of_sums + own * SIZE, sums, exists[:, None])
    tl.store(of_maxima + own * SIZE, maximum, exists)
    tl.store(of_totals + own * SIZE, total, exists)
    is_last = arrives_last(counter, count)
    if is_last:
        maximum = fill_vector(SHAPE.own, LOWEST, tl.float32)
        total, sums = tl.zeros_like(total), tl.zeros_like(sums)
        for part in range(count):
            part_maximum = load_part(of_maxima + part * SIZE, exists)
            new_maximum = tl.maximum(maximum, part_maximum)
            decay = exponentiate(maximum - new_maximum, unit)
            weight = exponentiate(part_maximum - new_maximum, unit)
            total = total * decay + load_part(of_totals + part * SIZE, exists) * weight
            part_sums = load_part(of_sums + part * SIZE, exists[:, None])
            maximum, sums = new_maximum, sums * decay[:, None] + part_sums * weight[:, None]
    return is_last, (maximum, total, sums)


@triton.jit
def attend(
    lse, parts, counters, part_count, q, k, v, out, mask, scoring, sizes, SHAPE: tl.constexpr
):
    """With `parts`, `part_count` programs share the keys of each tile."""
    program, part = tl.program_id(0) // part_count, tl.program_id(0) % part_count
    queries, flat_head = tokens.locate_own(program, sizes, sizes.queries, SHAPE)
    batch, head = flat_head // sizes.heads, flat_head % sizes.heads
    q_head, kv_head = select_head(q, batch, head), head // sizes.heads_per_kv_head
    q_rows = load_rows(q_head, queries, queries.exists, SHAPE.head_dim, SHAPE.padded_head)
    k_head, v_head = select_head(k, batch, kv_head), select_head(v, batch, kv_head)
    operands = queries, flat_head, q_rows, k_head, v_head
    state = (
        fill_vector(SHAPE.own, LOWEST, tl.float32),
        fill_vector(SHAPE.own, 0, tl.float32),
        zero_matrix(SHAPE.own, SHAPE.padded_value, tl.float32),
    )
    first, middle, end = masks.step_range(mask, queries, batch, head, sizes.keys, SHAPE)
    if parts is not None:
        share = tl.cdiv(end - first, part_count)
        first += part * share
        end = tl.minimum(first + share, end)
    elif SHAPE.has_full_loop:
        state = _attend_to(first, middle, state, operands, mask, scoring, sizes, SHAPE, True)
        first = middle
    state = _attend_to(first, end, state, operands, mask, scoring, sizes, SHAPE, False)
    is_finished = True
    if parts is not None:
        is_finished = part_count == 1
        if part_count > 1:
            slots = parts + program * part_count * (SHAPE.own * (SHAPE.padded_value + 2))
            counter, unit = counters + program, scoring.unit
            is_finished, state = _merge_parts(
                state, queries.exists, slots, counter, part, part_count, unit, SHAPE
            )
    if is_finished:
        maximum, total, sums = state
        sees_nothing = total == 0
        total = tl.where(sees_nothing, 1.0, total)
        result = tl.where(sees_nothing[:, None], 0.0, sums / total[:, None])
        store_rows(select_head(out, batch, head), queries, result, SHAPE.value_dim)
        lse_rows = tl.where(sees_nothing, float("-inf"), maximum * scoring.unit + tl.log(total))
        tl.store(
            lse + tokens.locate_statistics(queries, flat_head, sizes), lse_rows, queries.exists
        )
