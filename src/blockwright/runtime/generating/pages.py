"""Which pages of the cache are in use, and which hold a beginning that a later prompt may share."""

import hashlib
import heapq
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np


def digest_page(previous: bytes, tokens: Sequence[int]) -> bytes:
    """It stands for these tokens and all before them. Two prompts cannot be made to collide."""
    return hashlib.sha256(previous + np.array(tokens, np.int64).tobytes()).digest()


class PagePool:
    """A page that nothing uses is *idle* if it has a digest, and otherwise free.

    The lowest free page is taken first, and at most `most_idle` are kept, since a page that has
    never been written takes no memory.
    """

    def __init__(self, count: int, most_idle: int) -> None:
        self._free, self._users, self._most_idle = list(range(count)), [0] * count, most_idle
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._users) - len(self._free) - len(self._idle)

    def _forget_oldest(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digests.pop(page)]
        heapq.heappush(self._free, page)

    def take(self) -> int:
        if not self._free:
            self._forget_oldest()
        return self.share(heapq.heappop(self._free))

    def share(self, page: int) -> int:
        self._users[page] += 1
        self._idle.pop(page, None)
        return page

    def is_shared(self, page: int) -> bool:
        return self._users[page] > 1

    def release(self, pages: np.ndarray) -> None:
        """They become -1. The last go first, since a page is of no use without those before it."""
        for page in pages[pages >= 0][::-1].tolist():
            self._users[page] -= 1
            if not self._users[page] and page in self._digests:
                self._idle[page] = None
            elif not self._users[page]:
                heapq.heappush(self._free, page)
        pages[:] = -1
        while len(self._idle) > self._most_idle:
            self._forget_oldest()

    def remember(self, page: int, digest: bytes) -> None:
        """The page is full, and will not be written again."""
        if digest not in self._by_digest and page not in self._digests:
            self._by_digest[digest], self._digests[page] = page, digest

    def find(self, digest: bytes) -> int | None:
        return self._by_digest.get(digest)
