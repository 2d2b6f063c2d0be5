"""Putting examples into batches that need little padding."""

from collections.abc import Sequence


def group_into_batches(
    indices: Sequence[int], lengths: Sequence[int], tokens: int
) -> list[list[int]]:
    """In order. With its padding, a batch of several has at most this many tokens."""
    batches: list[list[int]] = []
    longest = 0
    for index in indices:
        longest = max(longest, lengths[index])
        if not batches or (len(batches[-1]) + 1) * longest > tokens:
            batches.append([])
            longest = lengths[index]
        batches[-1].append(index)
    return batches
