"""openai/blocksparse's order of blocks."""

import numpy as np
from numpy.typing import NDArray


def blocksparse_order(ins: NDArray[np.integer], outs: NDArray[np.integer]) -> NDArray[np.intp]:
    """Each block's place when they are sorted by their coordinates' bits, interleaved."""
    key = np.zeros(len(ins), np.int64)
    for bit in range(int(max(ins.max(initial=0), outs.max(initial=0))).bit_length()):
        key |= ((ins >> bit & 1) + 2 * (outs >> bit & 1)).astype(np.int64) << 2 * bit
    return np.argsort(np.argsort(key))
