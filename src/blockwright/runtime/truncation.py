"""Cutting texts to a number of tokens, in memory that follows the tokens that are kept.

`tokenizers` would tokenise a whole text first, and keep what it cuts off: for a pair, every
combination of the two texts' remainders. So it is given only one end of a long text, and the tokens
are cut here, by its rule.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

# Where a text is split, its last word may get other tokens. WordPiece's words have at most 100.
_SPARE_TOKENS = 128
_USUAL_CHARACTERS_A_TOKEN = 8
# No more of a text is read than the larger of these allows, however few tokens it makes.
_MOST_CHARACTERS, _MOST_CHARACTERS_A_TOKEN = 1 << 18, 64


class Truncation(NamedTuple):
    limit: int
    """The most tokens of a text or a pair, with the special ones."""
    side: str
    """Where tokens are lost: "left" or "right"."""


def describe_cuts(count: int) -> str:
    return f"{count:,} text{'s were' if count > 1 else ' was'} cut at the length limit"


def keep_enough(text: str, truncation: Truncation, count_tokens: Callable[[str], int]) -> str:
    """The text, or as much of the end that stays as gives more tokens than the limit."""
    enough = truncation.limit + _SPARE_TOKENS
    most = max(_MOST_CHARACTERS, _MOST_CHARACTERS_A_TOKEN * truncation.limit)
    characters = _USUAL_CHARACTERS_A_TOKEN * enough
    while characters < len(text):
        end = text[-characters:] if truncation.side == "left" else text[:characters]
        if characters >= most or count_tokens(end) >= enough:
            return end
        characters = min(4 * characters, most)
    return text


def encode_whole(
    tokenizer: Any, parts: Sequence[str], *, needs_offsets: bool = False, **options: bool
) -> Any:
    """As a batch of one, since `encode` holds the GIL, which the threads that run batches need."""
    # A lone surrogate, as from a bad byte in an argument, is no UTF-8.
    first, *second = (part.encode(errors="replace").decode() for part in parts)
    # The fast one leaves out offsets, and a pair's type ids unless a post-processor sets them.
    encode = tokenizer.encode_batch if needs_offsets or second else tokenizer.encode_batch_fast
    return encode([(first, *second) if second else first], **options)[0]


def _share_budget(lengths: Sequence[float], budget: int) -> list[int]:
    """The shorter of a pair keeps up to half, and the other has the rest."""
    if len(lengths) == 1:
        return [budget]
    shorter = int(min(*lengths, budget // 2))
    return [budget - shorter, shorter] if lengths[0] > lengths[1] else [shorter, budget - shorter]


def encode_within(
    tokenizer: Any, parts: Sequence[str], truncation: Truncation
) -> tuple[Any, np.ndarray | None]:
    """An encoding of a text or a pair, and which of its tokens stay. None if nothing is cut."""
    limit, side = truncation
    pieces = [
        keep_enough(part, truncation, lambda end: len(encode_whole(tokenizer, [end])))
        for part in parts
    ]
    encoding = encode_whole(tokenizer, pieces)
    if len(encoding) <= limit and pieces == list(parts):
        return encoding, None
    owners = np.array([-1 if owner is None else owner for owner in encoding.sequence_ids])
    places = [np.flatnonzero(owners == number) for number in range(len(parts))]
    # Exact for a whole text. For the rest, it decides only who gets an odd budget's last token.
    lengths = [
        len(positions) * len(part) / max(len(piece), 1)
        for positions, part, piece in zip(places, parts, pieces, strict=True)
    ]
    is_kept = owners < 0
    budget = max(limit - int(is_kept.sum()), 0)
    for positions, count in zip(places, _share_budget(lengths, budget), strict=True):
        is_kept[(positions[::-1] if side == "left" else positions)[:count]] = True
    return encoding, is_kept
