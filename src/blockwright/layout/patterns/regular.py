"""Patterns that follow a rule and leave nothing to chance."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.layout.geometry import BlockLike, as_block, as_shape, grid_of, offsets
from blockwright.layout.layout import Layout
from blockwright.layout.patterns.arguments import check_block_count
from blockwright.layout.patterns.nodes import GraphNodes, ranges


def dense(shape: Sequence[int], block: BlockLike) -> Layout:
    """Every block is present.

    Args:
        shape: The matrix's `(out, in)`.
        block: The size of a block, as an int or `(rows, cols)`, from 1 to 128 a side.

    Returns:
        The `Layout`.

    Raises:
        ValueError: A number is out of range, or the layout would have more than 2^31 - 1 blocks.
    """
    rows, cols = grid_of(as_shape(shape), as_block(block))
    check_block_count(rows * cols)
    block_cols = np.tile(np.arange(cols, dtype=np.int32), rows)
    return Layout.from_compressed(np.arange(rows + 1) * cols, block_cols, shape, block)


def banded(shape: Sequence[int], block: BlockLike, bandwidth: int) -> Layout:
    """A band along the diagonal.

    The diagonal runs from corner to corner, so that no input or output is left out.

    Args:
        shape: The matrix's `(out, in)`.
        block: The size of a block, as an int or `(rows, cols)`, from 1 to 128 a side.
        bandwidth: A block is present if it holds an element within this many columns of the
            diagonal.

    Returns:
        The `Layout`.

    Raises:
        ValueError: A number is out of range, or the layout would have more than 2^31 - 1 blocks.
    """
    shape, block = as_shape(shape), as_block(block)
    rows, cols = shape
    bandwidth = min(as_int(bandwidth, "bandwidth", 0), cols)
    top = np.arange(0, rows, block[0])
    bottom = np.minimum(top + block[0], rows)
    left = np.maximum(top * cols // max(rows, 1) - bandwidth, 0)
    right = np.minimum(-(-bottom * cols // max(rows, 1)) + bandwidth, cols)
    first = left // block[1]
    lengths = -(-right // block[1]) - first
    return Layout.from_compressed(offsets(lengths), ranges(first, lengths), shape, block)


def block_diagonal(shape: Sequence[int], block: BlockLike, groups: int | None = None) -> Layout:
    """Full rectangles along the diagonal, which share no input and no output.

    Args:
        shape: The matrix's `(out, in)`.
        block: The size of a block, as an int or `(rows, cols)`, from 1 to 128 a side.
        groups: How many rectangles, whose sides are whole blocks. The default, and the most, is one
            for each block along the grid's shorter side.

    Returns:
        The `Layout`.

    Raises:
        ValueError: A number is out of range, or the layout would have more than 2^31 - 1 blocks.
    """
    nodes = GraphNodes.finest(shape, block)
    if groups is not None:
        groups = as_int(groups, "groups", 1, max(nodes.count, 1), str(nodes))
        nodes = replace(nodes, count=min(groups, nodes.count))
    nodes.check_size(0)
    no_edges = np.empty(0, np.int64)
    return nodes.layout(no_edges, no_edges)


def butterfly(shape: Sequence[int], block: BlockLike, *, stage: int | None = None) -> Layout:
    """Each node is joined to itself, and to those whose numbers differ from it in one bit.

    The pattern is a symmetric graph that includes the diagonal. It has one node for each block
    along the grid's shorter side, and the longer side is shared evenly among the nodes.

    Args:
        shape: The matrix's `(out, in)`.
        block: The size of a block, as an int or `(rows, cols)`, from 1 to 128 a side.
        stage: If given, only this bit may differ, which gives one factor of a butterfly matrix.

    Returns:
        The `Layout`.

    Raises:
        ValueError: A number is out of range, or the layout would have more than 2^31 - 1 blocks.
    """
    nodes = GraphNodes.finest(shape, block)
    stages = max((nodes.count - 1).bit_length(), 1)
    bits = range(stages) if stage is None else [as_int(stage, "stage", 0, stages - 1, str(nodes))]
    nodes.check_size(sum(_count_with_bit(nodes.count, bit) for bit in bits))
    numbers = np.arange(nodes.count)
    upper = [numbers[numbers & (1 << bit) != 0] for bit in bits]
    lower = [ends - (1 << bit) for bit, ends in zip(bits, upper, strict=True)]
    return nodes.layout(np.concatenate(lower), np.concatenate(upper))


def _count_with_bit(limit: int, bit: int) -> int:
    """How many numbers below `limit` have this bit set."""
    periods, rest = divmod(limit, 2 << bit)
    return (periods << bit) + max(rest - (1 << bit), 0)
