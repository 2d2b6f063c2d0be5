"""The word error rate: the words to change, add or drop, as a share of the true words."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from blockwright.tasks.measures import Measure, ratio


def split_words(text: str) -> list[str]:
    """In lower case, and without punctuation, except for an apostrophe within a word."""
    folded = (
        unicodedata.normalize("NFKC", text)
        .casefold()
        .replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    )
    kept = (
        char if char == "'" or unicodedata.category(char)[0] not in "PS" else " " for char in folded
    )
    return re.findall(r"[^\s']+(?:'[^\s']+)*", "".join(kept))


def count_edits(found: Sequence[str], wanted: Sequence[str]) -> int:
    words, steps = np.array(wanted, object), np.arange(len(wanted) + 1)
    costs = steps.copy()
    for word in found:
        costs = np.append(costs[0] + 1, np.minimum(costs[1:] + 1, costs[:-1] + (words != word)))
        costs = np.minimum.accumulate(costs - steps) + steps
    return int(costs[-1])


def _count_errors(found: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    pairs = zip(map(split_words, found), map(split_words, wanted), strict=True)
    return np.array([(count_edits(ours, theirs), len(theirs)) for ours, theirs in pairs])


def _rate(counts: np.ndarray) -> float:
    return ratio(counts) if counts[:, 1].any() else float(counts[:, 0].any())


def word_error_rate(found: Sequence[str], wanted: Sequence[str]) -> float:
    return _rate(_count_errors(found, wanted))


WORD_ERROR_RATE = Measure(
    "word error rate", _count_errors, _rate, is_share=True, lower_is_better=True
)
