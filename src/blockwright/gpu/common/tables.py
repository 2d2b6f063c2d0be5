"""Index tables on a device, made once for each layout or mask."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from blockwright.layout import Layout, Mask

Tables = TypeVar("Tables")


class _TableCache(dict[object, Any]):
    """Equal layouts share one, since a registered operator builds a new `Layout` from tensors."""


_caches = WeakValueDictionary[object, _TableCache]()


def copy_to_device(array: Any, device: torch.device) -> Tensor:
    """As int32. The tensor is never empty, so that it has an address."""
    flat = np.asarray(array, np.int32).ravel()
    with torch.inference_mode(False):
        return torch.from_numpy(np.append(flat, np.int32(0))).to(device)


def get_or_make(
    pattern: Layout | Mask, key: tuple[object, ...], make: Callable[[], Tables]
) -> Tables:
    if (cache := pattern._derived.get(_TableCache)) is None:
        content = pattern._table if isinstance(pattern, Mask) else pattern._identity()
        cache = pattern._derived[_TableCache] = _caches.setdefault(content, _TableCache())
    if key not in cache:
        cache[key] = make()
    return cache[key]  # type: ignore[no-any-return]
