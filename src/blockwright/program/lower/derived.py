"""Arrays that are worked out from a stored weight, once for all the plans that need them."""

import weakref
from collections.abc import Callable, Hashable

import numpy as np

from blockwright.program.lower.regions import Region

_derived: dict[tuple[int, Hashable], np.ndarray] = {}


def stored_array(region: Region) -> np.ndarray | None:
    """The whole constant that a region is, if it is one."""
    array = region.buffer.array
    is_whole = array is not None and array.shape == region.shape and region.is_contiguous
    return array if is_whole else None


def derive(stored: np.ndarray, purpose: Hashable, make: Callable[[], np.ndarray]) -> np.ndarray:
    """What `make` gives, kept for as long as `stored` lives."""
    if (key := (id(stored), purpose)) not in _derived:
        _derived[key] = make()
        weakref.finalize(stored, _derived.pop, key, None)
    return _derived[key]
