"""Sharing a layer's features out among ranks, so that each has as many blocks."""

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from blockwright.layout import Layout

Numbers = NDArray[np.int64]


def balanced(costs: NDArray[np.floating], ranks: int) -> Numbers:
    """Each unit's rank. The costliest goes first, to whichever rank has least so far.

    Units of a rank need not be neighbours: a cut beside a hub could not be moved by less than it.
    """
    loads, owners = [(0.0, 0, rank) for rank in range(ranks)], np.empty(len(costs), np.int64)
    for unit in np.argsort(-costs, kind="stable"):
        load, count, rank = loads[0]
        owners[unit] = rank
        heapq.heapreplace(loads, (load + costs[unit], count + 1, rank))
    return owners


def features_of(units: Numbers, width: int, total: int) -> Numbers:
    """The last unit of all may be cut short."""
    features = (units[:, None] * width + np.arange(width)).ravel()
    return features[features < total]


def _places(layout: Layout) -> list[Numbers]:
    return [layout.block_rows.astype(np.int64), layout.block_cols.astype(np.int64)]


def weights_by_unit(layout: Layout, axis: int, width: int, units: int) -> NDArray[np.floating]:
    owners = _places(layout)[axis] * layout.block[axis] // width
    return np.bincount(owners, minlength=units) * float(layout.block[0] * layout.block[1])


def _lines(features: Numbers, side: int) -> Numbers:
    """The block rows, or columns, that these whole units of features make."""
    return features[::side] // side


def part_of(layout: Layout, axis: int, features: Numbers) -> tuple[Layout, Numbers]:
    """The layout of these outputs, or inputs, and which of the whole's blocks it has."""
    places, lines = _places(layout), _lines(features, layout.block[axis])
    blocks = np.flatnonzero(np.isin(places[axis], lines))
    places, shape = [own[blocks] for own in places], list(layout.shape)
    places[axis], shape[axis] = np.searchsorted(lines, places[axis]), len(features)
    return Layout.from_indices(places[0], places[1], shape, layout.block), blocks


def whole_of(parts: Sequence[Layout], axis: int, features: Sequence[Numbers]) -> Layout:
    block, shape, found = parts[0].block, list(parts[0].shape), []
    if any(own.block != block for own in parts):
        raise ValueError("the parts of a split layer have different block shapes")
    for part, own in zip(parts, features, strict=True):
        places = _places(part)
        places[axis] = _lines(own, block[axis])[places[axis]]
        found.append(places)
    rows, cols = np.concatenate(found, 1)
    shape[axis] = sum(map(len, features))
    return Layout.from_indices(rows, cols, shape, block)
