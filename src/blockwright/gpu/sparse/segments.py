"""Finding the inputs and weights of one step along a tile's depth. See `schedule.Tiling`.

No kernel uses a scalar as a mask, which Triton's interpreter broadcasts wrongly.
"""

import triton
import triton.language as tl


@triton.jit
def columns(
    cols,
    blocks,
    gate,
    first,
    end,
    ins,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIPS: tl.constexpr,
    OUTS: tl.constexpr,
    STEP: tl.constexpr,
    GATHERS: tl.constexpr,
):
    """For `STEP` places from `first`: each one's input, its column in its block, and whether it
    is inside the matrix. Then, to broadcast against [place, output], the block, whether that is
    there at all, and its gate."""
    if GATHERS:
        places = first + tl.arange(0, STEP)
        entry, within, is_there = places // WIDTH, places % WIDTH, places < end
        inputs = tl.load(cols + entry, is_there, 0) * WIDTH + within
        is_inside = is_there & (inputs < ins)
        entries, is_listed = entry[:, None], is_there[:, None]
    else:
        # One entry for the whole step lets the compiler see that its inputs lie together.
        entries, is_listed = first // WIDTH, tl.full((1, 1), 1, tl.int1)
        within = tl.multiple_of(first % WIDTH, STEP) + tl.arange(0, STEP)
        inputs = tl.load(cols + entries) * WIDTH + within
        is_inside = inputs < ins
    if STRIPS == 1:
        block = tl.load(blocks + entries, is_listed, 0) if GATHERS else tl.load(blocks + entries)
        is_present = is_listed
    else:
        strip = tl.arange(0, OUTS)[None, :] // HEIGHT
        block = tl.load(blocks + entries * STRIPS + strip, is_listed & (strip < STRIPS), -1)
        is_present = block >= 0
    factor = 1.0
    if gate is not None:
        factor = tl.load(gate + block + tl.zeros((1, 1), tl.int32), is_present, 0.0)
    return inputs, within, is_inside, block, is_present, factor
