"""Patterns drawn at random to a given density."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from blockwright.core.arguments import as_share
from blockwright.core.integers import ceil_div
from blockwright.layout.geometry import BlockLike, as_block, as_shape, grid_of
from blockwright.layout.layout import Layout
from blockwright.layout.patterns.arguments import check_block_count, make_generator


def random(
    shape: Sequence[int], block: BlockLike, density: float, *, seed: int | None = None
) -> Layout:
    """Blocks chosen uniformly at random.

    Args:
        shape: The matrix's `(out, in)`.
        block: The size of a block, as an int or `(rows, cols)`, from 1 to 128 a side.
        density: From 0 to 1. Exactly `round(density * blocks)` are present.
        seed: The same seed gives the same layout under one version of NumPy. None gives a new one.

    Returns:
        The `Layout`.

    Raises:
        ValueError: A number is out of range, or the layout would have more than 2^31 - 1 blocks.
    """
    shape, block = as_shape(shape), as_block(block)
    rows, cols = grid_of(shape, block)
    count = round(as_share(density, "density") * (rows * cols))
    check_block_count(count)
    positions = sorted_sample(make_generator(seed), rows * cols, count)
    row_starts = np.searchsorted(positions, np.arange(rows + 1, dtype=np.int64) * cols)
    return Layout.from_compressed(row_starts, positions % max(cols, 1), shape, block)


def balanced_random(
    shape: Sequence[int], block: BlockLike, density: float, *, seed: int | None = None
) -> Layout:
    """Random blocks, with the same number in every block row.

    The numbers in the block columns differ by at most one.

    Args:
        shape: The matrix's `(out, in)`.
        block: The size of a block, as an int or `(rows, cols)`, from 1 to 128 a side.
        density: From 0 to 1. Each block row has `round(density * block columns)` blocks.
        seed: The same seed gives the same layout under one version of NumPy. None gives a new one.

    Returns:
        The `Layout`.

    Raises:
        ValueError: A number is out of range, or the layout would have more than 2^31 - 1 blocks.
    """
    shape, block = as_shape(shape), as_block(block)
    rows, cols = grid_of(shape, block)
    per_row = round(as_share(density, "density") * cols)
    check_block_count(rows * per_row)
    rng = make_generator(seed)
    hands = rng.permutation(_deal(rng, rows, per_row, cols))
    hands.sort(axis=1)
    return Layout.from_compressed(np.arange(rows + 1) * per_row, hands.ravel(), shape, block)


def sorted_sample(rng: np.random.Generator, total: int, count: int) -> NDArray[np.int64]:
    """A uniform choice of `count` numbers below `total`, in memory proportional to `count`."""
    if 2 * count > total:
        # Few draws would be new, so choose the numbers to leave out instead.
        absent = sorted_sample(rng, total, total - count)
        ranks = np.arange(count, dtype=np.int64)
        return ranks + np.searchsorted(absent - np.arange(len(absent)), ranks, side="right")
    chosen = np.empty(0, np.int64)
    while len(chosen) < count:
        drawn = np.sort(rng.integers(total, size=count - len(chosen)))
        chosen = np.concatenate([chosen, drawn])
        chosen.sort(kind="stable")  # merges the two sorted runs in linear time
        chosen = chosen[np.concatenate([[True], chosen[1:] != chosen[:-1]])]
    return chosen


def _deal(rng: np.random.Generator, hands: int, hand_size: int, cards: int) -> NDArray[np.int32]:
    """Deal hands of distinct cards from a deck that is reshuffled whenever it runs out."""
    needed = hands * hand_size
    if needed == 0:
        return np.empty((hands, hand_size), np.int32)
    decks = ceil_div(needed, cards)
    # Once a hand and a deck end together, the deal starts afresh. Such rounds run side by side.
    decks_per_round = min(hand_size // math.gcd(hand_size, cards), decks)
    rounds = ceil_div(decks, decks_per_round)
    dealt = np.empty((rounds, decks_per_round, cards), np.int32)
    deck = np.tile(np.arange(cards, dtype=np.int32), (rounds, 1))
    for turn in range(decks_per_round):
        # The open hand holds the last deck's final cards, so it must be filled from the others.
        held = turn * cards % hand_size
        for part in deck[:, : cards - held], deck[:, hand_size - held :]:
            rng.permuted(part, axis=1, out=part)
        dealt[:, turn] = deck
    return dealt.ravel()[:needed].reshape(hands, hand_size)
