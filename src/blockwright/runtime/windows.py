"""Reading all of a text that is past the length limit, in windows that overlap."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from blockwright.runtime.truncation import encode_whole

MOST_CHARACTERS = 2_000_000
"""A tokenizer takes 200 bytes for each."""


class WindowedText(NamedTuple):
    """Tokens are numbered within the text, without the special ones or the other text's."""

    windows: list[dict[str, np.ndarray]]
    """Each is an item for `Program.map`. A text with no tokens at all has none."""
    ranges: list[range]
    """The text's tokens in each window."""
    first_position: int
    """Where those begin in a window."""
    tokens: list[str]
    """An unknown token is given as the text has it."""
    offsets: np.ndarray
    """Each token's first character, and the one after its last."""
    words: np.ndarray
    """Each token's word, by number."""


def split_into_windows(
    tokenizer: Any,
    parts: Sequence[str],
    which: int,
    fields: Mapping[str, str],
    length: int,
    overlap: int,
) -> WindowedText:
    """`fields` has the encoding's name for each input."""
    if (longest := max(map(len, parts))) > MOST_CHARACTERS:
        raise ValueError(f"a text has {longest:,} characters, and the limit is {MOST_CHARACTERS:,}")
    encoding = encode_whole(tokenizer, parts, needs_offsets=True)
    places = np.flatnonzero([owner == which for owner in encoding.sequence_ids])
    count, first = len(places), int(places[0]) if len(places) else len(encoding)
    if (room := length - (len(encoding) - count)) < 1:
        raise ValueError(
            f"the text {parts[which - 1][:40]!r} leaves no room in a window of {length} tokens"
        )
    step = room - min(overlap, 3 * room // 4)
    starts = range(0, max(count - room, 0) + step, step) if len(encoding) else ()
    ranges = [range(start, min(start + room, count)) for start in starts]
    whole = {name: np.array(getattr(encoding, field), np.int64) for name, field in fields.items()}
    before, after = np.arange(first), np.arange(first + count, len(encoding))
    kept = (np.concatenate([before, places[part.start : part.stop], after]) for part in ranges)
    own = slice(first, first + count)
    offsets, unknown = encoding.offsets[own], getattr(tokenizer.model, "unk_token", None)
    return WindowedText(
        [{name: array[positions] for name, array in whole.items()} for positions in kept],
        ranges,
        first,
        [
            parts[which][start:end] if token == unknown else token
            for token, (start, end) in zip(encoding.tokens[own], offsets, strict=True)
        ],
        np.array(offsets, np.int64).reshape(-1, 2),
        np.array(encoding.word_ids[own], np.int64),
    )
