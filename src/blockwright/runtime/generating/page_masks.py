"""A `bw.Mask` as the paged attention takes it: for each query, a word of bits for each page."""

import numpy as np

from blockwright.cpu.attention.pages import PAGE_TOKENS
from blockwright.layout import Mask


class PageMask:
    """`last_reader` has the last block of queries that needs each page. So a sequence never holds
    more than `most_pages`."""

    def __init__(self, mask: Mask) -> None:
        if not isinstance(mask, Mask):
            raise TypeError(f"mask must be a bw.Mask, got {type(mask).__name__}")
        if mask.block != (PAGE_TOKENS,) * 2 or mask.shape[:2] != (1, 1):
            raise ValueError(
                f"the mask must be the same for all heads, in blocks of {PAGE_TOKENS}; got {mask!r}"
            )
        self._mask, self._layout, self.length = mask, mask.layout(), min(mask.shape[2:])
        self._words: dict[int, np.ndarray] = {}
        self.last_reader = np.arange(mask.grid[1])
        np.maximum.at(self.last_reader, self._layout.block_cols, self._layout.block_rows)
        freed = np.bincount(self.last_reader + 1).cumsum()[: mask.grid[1]]
        self.most_pages = int((np.arange(len(freed)) + 1 - freed).max(initial=1))

    def words(self, position: int, width: int) -> np.ndarray:
        if (row := position // PAGE_TOKENS) not in self._words:
            first, end = self._layout.row_starts[row : row + 2]
            blocks = self._mask._dense_blocks(self._mask._patterns(0, 0)[first:end])
            packed = np.packbits(np.ascontiguousarray(blocks), -1, "little").view(np.int64)[..., 0]
            words = np.zeros((PAGE_TOKENS, max(width, self._mask.grid[1])), np.int64)
            words[:, self._layout.block_cols[first:end]] = packed.T
            self._words = {row: words}
        return np.asarray(self._words[row][position % PAGE_TOKENS, :width])
