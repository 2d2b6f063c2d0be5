"""The gradients of a learned bias and of ALiBi's slopes, by tiles of queries and with no atomics.

Each program has sums of its own, which the launcher adds up.
"""

import triton
import triton.language as tl

from blockwright.gpu.attention import masks, tokens
from blockwright.gpu.attention.backward import differentiate_scores, load_statistics
from blockwright.gpu.attention.scoring import add_bias, compute_scores, locate_in_blocks
from blockwright.gpu.attention.tokens import fill_vector, load_rows, select_head


@triton.jit
def _add_by_distance(table, d_scores, queries, keys, reach, OWN: tl.constexpr, STEP: tl.constexpr):
    """Each diagonal of a tile has one distance. The table's two ends are left to the caller."""
    DIAGONALS: tl.constexpr = 2 * (OWN if OWN > STEP else STEP)
    shifts = tl.arange(0, DIAGONALS) - (OWN - 1)
    columns = tl.arange(0, OWN)[:, None] + shifts[None, :]
    is_inside = (columns >= 0) & (columns < STEP)
    skewed = tl.gather(d_scores, tl.where(is_inside, columns, 0), 1)
    sums = tl.sum(tl.where(is_inside, skewed, 0.0), 0)
    distances = tl.min(keys.in_mask) - tl.min(queries.in_mask) + shifts
    is_near = (distances > -reach) & (distances < reach)
    pointers = table + reach + distances
    tl.store(pointers, tl.load(pointers, is_near, 0.0) + sums, is_near)
    tl.debug_barrier()  # in the next step, other threads read these sums
    is_before = distances <= -reach
    return tl.sum(tl.where(is_before, sums, 0.0)), tl.sum(tl.where(is_near | is_before, 0.0, sums))


@triton.jit
def bias_gradients(
    statistics,
    d_slopes,
    d_bias,
    head_size,
    q,
    k,
    v,
    d_out,
    mask,
    scoring,
    sizes,
    SHAPE: tl.constexpr,
):
    """`d_slopes` is [batch, heads, queries]. `d_bias` starts as zeros, with `head_size` for a head.

    That is the head's blocks, or a table for each tile of its queries.
    """
    queries, flat_head = tokens.locate_own(tl.program_id(0), sizes, sizes.queries, SHAPE)
    batch, head, exists = flat_head // sizes.heads, flat_head % sizes.heads, queries.exists
    kv_head, reach = head // sizes.heads_per_kv_head, scoring.bias_reach
    q_head, d_out_head = select_head(q, batch, head), select_head(d_out, batch, head)
    q_rows = load_rows(q_head, queries, exists, SHAPE.head_dim, SHAPE.padded_head)
    d_out_rows = load_rows(d_out_head, queries, exists, SHAPE.value_dim, SHAPE.padded_value)
    k_head, v_head = select_head(k, batch, kv_head), select_head(v, batch, kv_head)
    of_queries = load_statistics(statistics, queries, exists, flat_head, sizes, 1)
    TILES: tl.constexpr = (SHAPE.own_block + SHAPE.own - 1) // SHAPE.own
    tile = queries.block * TILES + queries.start // SHAPE.own - sizes.first_tile
    of_head = flat_head.to(tl.int64) * head_size
    of_tile = of_head + tile.to(tl.int64) * (2 * reach + 1)
    slope_sums, before, after = fill_vector(SHAPE.own, 0, tl.float32), 0.0, 0.0
    first, _, end = masks.step_range(mask, queries, batch, head, sizes.keys, SHAPE)
    for step in range(first, end):
        keys, is_allowed, is_loaded = masks.locate_keys(
            step, queries, batch, mask, scoring.key_mask, sizes, SHAPE, False
        )
        k_rows = load_rows(k_head, keys, is_loaded, SHAPE.head_dim, SHAPE.padded_head)
        v_rows = load_rows(v_head, keys, is_loaded, SHAPE.value_dim, SHAPE.padded_value)
        scores = compute_scores(q_rows, k_rows, queries, keys, flat_head, scoring, SHAPE)[0]
        scores = add_bias(
            scores, queries, keys, step, flat_head, mask, scoring, sizes, SHAPE, False
        )
        d_weights = tl.dot(d_out_rows, tl.trans(v_rows), input_precision=SHAPE.precision)
        positions = queries.in_mask[:, None], keys.in_mask[None, :]
        is_counted = is_allowed & exists[:, None]
        d_scores = differentiate_scores(
            (scores, 1.0), d_weights, of_queries, is_counted, positions, flat_head, scoring
        )[1]
        if d_slopes is not None:
            slope_sums -= tl.sum(d_scores * tl.abs(positions[0] - positions[1]).to(tl.float32), 1)
        if d_bias is not None:
            if scoring.block_bias is not None:
                places = locate_in_blocks(queries, keys, step, mask, SHAPE, False)
                tl.store(
                    d_bias + of_head + places, d_scores, exists[:, None] & keys.exists[None, :]
                )
            else:
                far = _add_by_distance(
                    d_bias + of_tile, d_scores, queries, keys, reach, SHAPE.own, SHAPE.step
                )
                before, after = before + far[0], after + far[1]
    if d_slopes is not None:
        tl.store(d_slopes + tokens.locate_statistics(queries, flat_head, sizes), slope_sums, exists)
    if d_bias is not None and scoring.distance_bias is not None:
        # With no reach, both ends are the one element.
        tl.store(d_bias + of_tile, before + tl.where(reach == 0, after, 0.0))
        if reach > 0:
            tl.store(d_bias + of_tile + 2 * reach, after)
