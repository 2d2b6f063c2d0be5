"""New texts from a user's own: runs of their words, mixtures, and queries that they answer."""

import math
import random
import re
from collections.abc import Sequence

Item = tuple[str, ...]

QUERY_WORDS = 6, 24
_WORD = re.compile(r"\S{1,16}\s*")  # bounded, for scripts that have no spaces
_SENTENCE = re.compile(r".+?(?:[.!?]\s+|[\u3002\n]|$)", re.DOTALL)


def count_words(text: str) -> int:
    return len(_WORD.findall(text))


def cut_excerpt(text: str, rng: random.Random) -> str:
    """Each doubling of the length is as likely as the next, since short texts teach cheaply."""
    words = _WORD.findall(text)
    if len(words) < 2:
        return text
    least = min(QUERY_WORDS[0], len(words) // 2)
    count = round(math.exp(rng.uniform(math.log(least), math.log(len(words)))))
    first = rng.randint(0, len(words) - count)
    return "".join(words[first : first + count]).strip()


def take_sentences(text: str, words: int, rng: random.Random) -> str:
    """Whole sentences from a random one on, until they have at least half as many words."""
    sentences, taken = _SENTENCE.findall(text) or [text], ""
    for sentence in sentences[rng.randrange(len(sentences)) :]:
        if 2 * count_words(taken := taken + sentence) >= words:
            break
    return taken.strip()


def make_queries(text: str, count: int, rng: random.Random) -> tuple[list[str], str]:
    """Up to `count` of its sentences, and the text without them, which keeps over half.

    A text of one or two sentences gives an excerpt, and stays whole.
    """
    sentences = _SENTENCE.findall(text)
    fitting = [n for n, one in enumerate(sentences) if count_words(one) >= QUERY_WORDS[0]]
    chosen = rng.sample(fitting, min(count, len(fitting), max(len(sentences) - 1, 0) // 2))
    queries = ["".join(_WORD.findall(sentences[n])[: QUERY_WORDS[1]]).strip() for n in chosen]
    rest = "".join(one for n, one in enumerate(sentences) if n not in chosen)
    return queries or [cut_excerpt(text, rng)], rest.strip()


def vary_texts(items: Sequence[Item], count: int, rng: random.Random) -> list[Item]:
    """Excerpts, sentences, and mixtures of two. In a pair, the second text varies."""
    varied = []
    for _ in range(count):
        (*firsts, last), other = rng.choice(items), rng.choice(items)[-1]
        parts = rng.sample([last, other], 2) if rng.random() < 0.5 else [last]
        pieces = (
            cut_excerpt(part, rng) if rng.random() < 0.5 else make_queries(part, 1, rng)[0][0]
            for part in parts
        )
        varied.append((*firsts, " ".join(pieces)))
    return varied
