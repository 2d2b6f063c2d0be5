"""Making the bytes of int4 weights in registers. `weights/int4_dot.py` says how they lie."""

from collections.abc import Iterator

from blockwright.cpu.sparse.tiles import ForwardTile
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import i8, i16, i32
from blockwright.jit.values import Value
from blockwright.weights.int4_dot import PAIRS

_LOW_NIBBLES = 0x0F0F


def _load_grid(at: Pointer, lanes: int) -> tuple[Value, Value]:
    """Each output's step in both halves of its lane, and its base in all four bytes."""
    grid, firsts = at.load(lanes).cast("zext", i32).reinterpret(i8), range(0, 4 * lanes, 4)
    steps = grid.shuffle([first + i for first in firsts for i in (0, 2, 0, 2)])
    return steps.reinterpret(i16), grid.shuffle([first + 1 for first in firsts for _ in range(4)])


def read_group(
    tile: ForwardTile, weights: Pointer, strip: int, first_output: Value
) -> Iterator[list[Value]]:
    """The tile's vectors of each word in turn. `weights` is at its first output's first pair."""
    offsets = range(0, tile.width, tile.lanes)
    grids_at = (weights + (PAIRS * strip - first_output)).to(i16) + first_output
    grids = [_load_grid(grids_at + offset, tile.lanes) for offset in offsets]
    for pair in range(PAIRS):
        words = [(weights + (pair * strip + offset)).load_here(tile.lanes) for offset in offsets]
        for shift in 0, 4:
            # A nibble times a step fits in a byte, so a multiplication of 16 bits does two.
            halves = (word.reinterpret(i16) >> shift & _LOW_NIBBLES for word in words)
            yield [
                ((half * steps).reinterpret(i8) + bases).reinterpret(i32)
                for half, (steps, bases) in zip(halves, grids, strict=True)
            ]
