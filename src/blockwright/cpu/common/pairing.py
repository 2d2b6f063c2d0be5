"""Register tiles in which one broadcast serves two rows.

A tile of one vector loads an input for every FMA, so a CPU with two FMA units waits for loads.
Here the inputs of two rows are broadcast together, and multiplied by the even weights doubled and
by the odd ones doubled. That takes 10 loads to 16 FMAs, in place of 17, and gives the same bits.
The two sums hold the rows' results with each 2x2 square transposed.
"""

from collections.abc import Sequence

from blockwright.jit.pointers import Pointer
from blockwright.jit.values import Value


def load_doubled(weights: Pointer, lanes: int) -> list[Value]:
    """The even lanes twice each, and the odd ones.

    Each has its own load, which doubles for free. On Intel a shuffle would take an FMA's turn.
    """
    patterns = [[lane & ~1 | odd for lane in range(lanes)] for odd in (0, 1)]
    return [weights.load_here(lanes).shuffle(pattern) for pattern in patterns]


def broadcast_pair(inputs: Pointer, lanes: int) -> Value:
    return inputs.load(2).shuffle([0, 1] * (lanes // 2))


def exchange_pairs(rows: Sequence[Value]) -> list[Value]:
    """From rows to sums in pairs, and back again."""
    lanes = rows[0].lanes
    patterns = [[(lane & ~1 | odd) + lane % 2 * lanes for lane in range(lanes)] for odd in (0, 1)]
    pairs = zip(rows[::2], rows[1::2], strict=True)
    return [a.shuffle(pattern, b) for a, b in pairs for pattern in patterns]
