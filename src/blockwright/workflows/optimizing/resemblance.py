"""How often to train on each of the further texts, by how much it is like the user's own."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

_COMMON_WORDS, _LEAST_COUNT = 300, 5
_PRIOR_WORDS = 1000  # the further texts count as so many of the user's, who may have few
_COUNTED_TEXTS, _READ_CHARACTERS = 20_000, 2000
_RANK_POWER = 3  # the closest quarter gets two thirds of the draws


def _read_words(text: str) -> list[str]:
    words = re.findall(r"\w+", text[:_READ_CHARACTERS])
    return [word if place else word.lower() for place, word in enumerate(words)]


def weigh_by_resemblance(texts: Sequence[str], own: Sequence[str]) -> np.ndarray:
    """By a ratio of two unigram models, in which a rare word is only a name, a number or neither.

    So a few of the user's texts are enough, and their style counts for more than their topics.
    """
    samples = [side[:: len(side) // _COUNTED_TEXTS + 1] for side in (texts, own)]
    counts = Counter(word for text in samples[0] for word in _read_words(text))
    common = {word for word, count in counts.most_common(_COMMON_WORDS) if count >= _LEAST_COUNT}

    def read_kinds(text: str) -> list[str | tuple[bool, bool]]:
        words = _read_words(text)
        return [
            word if word in common else (word[0].isupper(), word[0].isdigit()) for word in words
        ]

    further, users = (Counter(x for text in side for x in read_kinds(text)) for side in samples)
    shares = {kind: count / further.total() for kind, count in further.items()}
    gains = {
        kind: math.log((users[kind] / share + _PRIOR_WORDS) / (users.total() + _PRIOR_WORDS))
        for kind, share in shares.items()
    }
    scores = [
        sum(gains.get(kind, 0) for kind in kinds) / (len(kinds) + 3)
        for kinds in map(read_kinds, texts)
    ]
    ranks = np.argsort(np.argsort(scores, kind="stable")) + 1
    return np.asarray((ranks / len(texts)) ** _RANK_POWER * [len(text) + 1 for text in texts])
