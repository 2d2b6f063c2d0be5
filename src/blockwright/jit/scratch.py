"""Working memory for kernels, kept from call to call by each Python thread."""

import ctypes
import functools
import mmap
import threading
from collections.abc import Callable

HUGE_PAGE = 2 << 20


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask the system, where it listens, to back this memory with huge pages when it is touched."""
    start, end = address + -address % HUGE_PAGE, (address + size) // HUGE_PAGE * HUGE_PAGE
    if start < end and hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise()(start, end - start, mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))


class Scratch:
    """At least `size` bytes at `address`, for as long as this object lives."""

    def __init__(self, size: int) -> None:
        self.size = -(-max(size, 1) // HUGE_PAGE) * HUGE_PAGE
        try:
            # Private, or a forked child would share it with its parent.
            self._memory = mmap.mmap(-1, self.size + HUGE_PAGE, access=mmap.ACCESS_COPY)
        except (OSError, OverflowError):
            raise MemoryError(f"cannot allocate {size} bytes of working memory") from None
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.address = start + -start % HUGE_PAGE
        # Only a physically contiguous panel spreads evenly over the L2 cache's sets.
        prefer_huge_pages(self.address, self.size)


class _ThreadLocalScratch(threading.local):
    scratch: Scratch | None = None


_thread_local = _ThreadLocalScratch()


def borrow(size: int) -> Scratch:
    """This thread's scratch. Hold the result until the kernel returns."""
    scratch = _thread_local.scratch
    if scratch is None or scratch.size < size:
        scratch = _thread_local.scratch = Scratch(size)
    return scratch
