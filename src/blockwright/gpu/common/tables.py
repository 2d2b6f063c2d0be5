"""Index tables on a device, made once for each layout or mask, and freed only when that is safe."""

from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import accumulate
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from blockwright.gpu.common import device
from blockwright.layout import Layout, Mask

Derived = TypeVar("Derived")

_MASKS_KEPT = 64
_WORDS_PER_LOAD = 4


class DeviceTables:
    """What has been worked out from one pattern, for one device. Equal patterns share it."""

    def __init__(self, place: torch.device) -> None:
        self.device = place
        self._derived: dict[Hashable, Any] = {}
        self._uploads: list[Tensor] = []
        self._streams: set[int] = set()
        self._is_in_a_graph = False

    def get_or_make(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]  # type: ignore[no-any-return]

    def upload(self, *arrays: Any) -> list[Tensor]:
        """As int32 vectors, in one copy. Each is aligned, and has an address even if empty."""
        if device.is_capturing(self.device):
            raise RuntimeError(
                "a CUDA graph cannot capture the first call with a layout, a mask or a shape, "
                "which copies tables to the device; make the same call once before the capture"
            )
        parts = [np.asarray(array, np.int32).ravel() for array in arrays]
        parts = [np.pad(part, (0, _WORDS_PER_LOAD - len(part) % _WORDS_PER_LOAD)) for part in parts]
        edges = list(accumulate(map(len, parts)))[:-1]
        with torch.inference_mode(False):
            self._uploads.append(torch.from_numpy(np.concatenate(parts)).to(self.device))
            self._streams.clear()
            return list(self._uploads[-1].tensor_split(edges))

    def hold(self) -> None:
        """Call it at each launch, so that the tables outlast the kernel and any graph it is in."""
        if self._is_in_a_graph:
            return
        if device.is_capturing(self.device):
            # Nothing tells us when a graph dies.
            self._is_in_a_graph = True
            _in_graphs.append(self)
        elif (stream := device.current_stream(self.device)) not in self._streams:
            self._streams.add(stream)
            for table in self._uploads if self.device.type == "cuda" else ():
                table.record_stream(torch.cuda.current_stream(self.device))


_by_content = WeakValueDictionary[Hashable, DeviceTables]()
_in_graphs: list[DeviceTables] = []
# A mask is often made anew for each call, and would take its tables with it.
_of_latest_masks = deque[DeviceTables](maxlen=_MASKS_KEPT)


def tables_of(pattern: Layout | Mask, place: torch.device) -> DeviceTables:
    if (tables := pattern._derived.get((DeviceTables, place))) is None:
        content = pattern._table if isinstance(pattern, Mask) else pattern._identity()
        tables = _by_content.setdefault((content, place), DeviceTables(place))
        pattern._derived[DeviceTables, place] = tables
        if isinstance(pattern, Mask):
            with suppress(ValueError):
                _of_latest_masks.remove(tables)
            _of_latest_masks.append(tables)
    return tables
