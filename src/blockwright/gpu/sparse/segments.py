"""Finding the inputs and weights of one step along a tile (`schedule.TiledLayout`).

No kernel uses a scalar as a mask, which Triton's interpreter broadcasts wrongly.
"""

import triton
import triton.language as tl


@triton.jit
def locate_columns(
    cols,
    blocks,
    gate,
    first,
    end,
    lanes,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIPS: tl.constexpr,
    STEP: tl.constexpr,
    GATHERS: tl.constexpr,
):
    """Locate the `STEP` columns from `first`, counting along a tile's blocks laid end to end.

    Returns each column's input, which past `end` is larger than any, and its index in its block.
    Then, to broadcast against [column, lane]: the block, whether that is present, and its gate.
    A step within one block has a scalar for a gate.
    """
    if GATHERS:
        columns = first + tl.arange(0, STEP)
        entry, col_in_block, is_before_end = columns // WIDTH, columns % WIDTH, columns < end
        inputs = tl.load(cols + entry, is_before_end, 0) * WIDTH + col_in_block
        inputs = tl.where(is_before_end, inputs, 2**31 - 1)
        entries, is_listed = entry[:, None], is_before_end[:, None]
    else:
        # One entry for the whole step lets the compiler see that its inputs lie together.
        entries, is_listed = first // WIDTH, tl.full((1, 1), 1, tl.int1)
        col_in_block = tl.multiple_of(first % WIDTH, STEP) + tl.arange(0, STEP)
        inputs = tl.load(cols + entries) * WIDTH + col_in_block
    if STRIPS == 1:
        block = tl.load(blocks + entries, is_listed, 0) if GATHERS else tl.load(blocks + entries)
        is_present = is_listed
    else:
        strip = lanes[None, :] // HEIGHT
        block = tl.load(blocks + entries * STRIPS + strip, is_listed & (strip < STRIPS), -1)
        is_present = block >= 0
    factor = 1.0
    if gate is not None:
        if STRIPS == 1 and not GATHERS:
            factor = tl.load(gate + block)
        else:
            factor = tl.load(gate + block, is_present, 0.0)
    return inputs, col_in_block, block, is_present, factor
