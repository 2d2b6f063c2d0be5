"""Sharing a layer's features out among ranks, so that each has as many blocks.

A unit is a run of `width` neighbouring features that stay together, such as a block row or a head.
Axis 0 is a layer's outputs, and axis 1 its inputs.
"""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockwright.layout import Layout
from blockwright.layout.geometry import Pair

IndexArray = NDArray[np.int64]


def assign_units(costs: NDArray[np.floating], ranks: int) -> IndexArray:
    """Each unit's rank. The costliest goes first, to whichever rank has least so far.

    A rank's units need not be neighbours: one very dense unit would unbalance contiguous ranges.
    """
    loads, owners = [(0.0, 0, rank) for rank in range(ranks)], np.empty(len(costs), np.int64)
    for unit in np.argsort(-costs, kind="stable"):
        load, count, rank = loads[0]
        owners[unit] = rank
        heapq.heapreplace(loads, (load + costs[unit], count + 1, rank))
    return owners


def features_of(units: IndexArray, width: int, total: int) -> IndexArray:
    """The features of these units. The layer's last unit may be short."""
    features = (units[:, None] * width + np.arange(width)).ravel()
    return features[features < total]


def _block_coordinates(layout: Layout) -> list[IndexArray]:
    return [layout.block_rows.astype(np.int64), layout.block_cols.astype(np.int64)]


def count_weights(units: int, matrix: Layout | Pair, axis: int, width: int) -> NDArray[Any]:
    """The weights in each unit of a sparse matrix, or of a dense one of this shape."""
    if not isinstance(matrix, Layout):
        return np.full(units, width * matrix[1 - axis])
    block_units = _block_coordinates(matrix)[axis] * matrix.block[axis] // width
    return np.bincount(block_units, minlength=units) * float(matrix.block[0] * matrix.block[1])


def _block_lines(features: IndexArray, side: int) -> IndexArray:
    """The block rows, or columns, that these whole units of features make."""
    return features[::side] // side


def select_part(layout: Layout, axis: int, features: IndexArray) -> tuple[Layout, IndexArray]:
    """The layout of these outputs, or inputs, and which of the whole's blocks it has."""
    coordinates, lines = _block_coordinates(layout), _block_lines(features, layout.block[axis])
    blocks = np.flatnonzero(np.isin(coordinates[axis], lines))
    coordinates, shape = [indices[blocks] for indices in coordinates], list(layout.shape)
    coordinates[axis], shape[axis] = np.searchsorted(lines, coordinates[axis]), len(features)
    return Layout.from_indices(coordinates[0], coordinates[1], shape, layout.block), blocks


def join_parts(parts: Sequence[Layout], axis: int, features: Sequence[IndexArray]) -> Layout:
    block, shape, all_coordinates = parts[0].block, list(parts[0].shape), []
    if any(part.block != block for part in parts):
        raise ValueError("the parts of a split layer have different block shapes")
    for part, part_features in zip(parts, features, strict=True):
        coordinates = _block_coordinates(part)
        coordinates[axis] = _block_lines(part_features, block[axis])[coordinates[axis]]
        all_coordinates.append(coordinates)
    rows, cols = np.concatenate(all_coordinates, 1)
    shape[axis] = sum(map(len, features))
    return Layout.from_indices(rows, cols, shape, block)
