"""A layout from lists of the inputs and outputs that are connected."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.layout.arrays import to_numpy
from blockwright.layout.geometry import Pair, as_indices
from blockwright.layout.layout import Layout

Groups = Iterable[tuple[Any, Any]]
_HEIGHTS = 32, 16, 8, 4, 2, 1


def from_groups(groups: Groups, shape: Pair) -> Layout:
    """Each (inputs, outputs) is fully connected. Blocks are the tallest that add no connection."""
    if not isinstance(groups, Iterable) or hasattr(groups, "shape"):
        raise TypeError(
            "layout must be a blockwright.Layout, or pairs of (input channels, output channels), "
            f"got {type(groups).__name__}"
        )
    (outs, ins), pairs = shape, [np.empty(0, np.int64)]
    for number, group in enumerate(groups):
        if not isinstance(group, tuple | list) or len(group) != 2:
            raise TypeError(f"group {number} must be a pair (input channels, output channels)")
        inputs, outputs = (
            as_indices(to_numpy(channels, name), name, limit).astype(np.int64)
            for channels, limit, name in (
                (group[0], ins, f"the input channels of group {number}"),
                (group[1], outs, f"the output channels of group {number}"),
            )
        )
        pairs.append((outputs[:, None] * ins + inputs).ravel())
    rows, cols = np.divmod(np.unique(np.concatenate(pairs)), max(ins, 1))
    for height in (height for height in _HEIGHTS if height < 2 * outs or height == 1):
        layout = Layout.from_indices(rows // height, cols, shape, (height, 1))
        in_last = np.count_nonzero(layout.block_rows == ceil_div(outs, height) - 1)
        if layout.nnz * height - in_last * (-outs % height) == len(rows):
            break
    return layout
