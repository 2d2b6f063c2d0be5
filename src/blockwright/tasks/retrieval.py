"""Search quality, for embedders and rerankers. A prediction is each query's best ten documents."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from blockwright.formats.beir import SearchSet, read_search_set
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.tasks.measures import Measure
from blockwright.tasks.model import Model
from blockwright.tasks.vectors import DOCUMENT_PROMPTS, QUERY_PROMPTS, compare, find_prompt

Rankings = Sequence[Sequence[str]]
Grades = Sequence[Mapping[str, int]]

_DEPTH = 10
DISCOUNTS = 1 / np.log2(np.arange(2, _DEPTH + 2))
_DOCUMENTS_AT_ONCE = 1024
_BM25_K1, _BM25_B = 1.2, 0.75


def _discounted_gain(grades: Iterable[int]) -> float:
    return float(sum(max(g, 0) * d for g, d in zip(grades, DISCOUNTS, strict=False)))


def _ndcgs(rankings: Rankings, grades: Grades) -> np.ndarray:
    """As trec_eval has it, with the grade itself as the gain."""
    return np.array(
        [
            _discounted_gain(row.get(name, 0) for name in ranked)
            / (_discounted_gain(sorted(row.values(), reverse=True)) or 1)
            for ranked, row in zip(rankings, grades, strict=True)
        ]
    )


def _recalls(rankings: Rankings, grades: Grades) -> np.ndarray:
    return _overlaps(rankings, [[name for name in row if row[name] > 0] for row in grades])


def _overlaps(rankings: Rankings, wanted: Rankings) -> np.ndarray:
    pairs = zip(rankings, wanted, strict=True)
    return np.array([len({*ours} & {*theirs}) / max(len(theirs), 1) for ours, theirs in pairs])


QUALITY = (
    Measure("nDCG@10", _ndcgs, is_share=True),
    Measure("recall@10", _recalls, is_share=True),
)
AGREEMENT = (Measure("top-10 overlap", _overlaps, is_share=True),)


def _read(folder: Path, options: DataOptions) -> SearchSet:
    encoding, wants_grades = options.columns.encoding, options.wants_labels
    found = read_search_set(folder, options.split, encoding, wants_grades=wants_grades)
    return found._replace(queries=dict(options.choose(list(found.queries.items()))))


def _make_dataset(
    found: SearchSet, items: Sequence[Any], rank: Callable[[Model], Rankings], note: str = ""
) -> Dataset:
    grades = found.grades and [found.grades[name] for name in found.queries]
    quality = QUALITY if grades else ()
    return Dataset(items, rank, quality, AGREEMENT, grades, found.summary + note, "queries")


def _check_finite(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise ValueError("the model's outputs are not finite, so they give no ranking")
    return scores


def best_first(scores: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-scores, kind="stable")[..., :count]


def _search(model: Model, found: SearchSet) -> Rankings:
    """Documents are embedded a few at a time, and only the best are kept."""
    notes, names = model.notes, list(found.documents)
    prompts = find_prompt(notes, QUERY_PROMPTS), find_prompt(notes, DOCUMENT_PROMPTS)
    queries = np.stack(list(model.first_outputs(found.queries.values(), prompt=prompts[0])))
    vectors = model.first_outputs(found.documents.values(), prompt=prompts[1])
    scores, best = np.empty((len(queries), 0)), np.empty((len(queries), 0), int)
    for first in range(0, len(names), _DOCUMENTS_AT_ONCE):
        documents = np.stack(list(islice(vectors, _DOCUMENTS_AT_ONCE)))
        new = _check_finite(compare(queries, documents, notes.similarity))
        numbers = np.broadcast_to(first + np.arange(len(documents)), new.shape)
        scores, best = np.hstack([scores, new]), np.hstack([best, numbers])
        order = best_first(scores, _DEPTH + 1)
        scores, best = (np.take_along_axis(side, order, 1) for side in (scores, best))
    # Some sets have their queries among the documents, and BEIR does not count such a match.
    return [
        [names[number] for number in row if names[number] != query][:_DEPTH]
        for query, row in zip(found.queries, best, strict=True)
    ]


def read_for_embedder(folder: Path, options: DataOptions) -> Dataset:
    found = _read(folder, options)
    texts = [(text,) for side in (found.documents, found.queries) for text in side.values() if text]
    return _make_dataset(found, texts, lambda model: _search(model, found))


def _split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def find_candidates(found: SearchSet, count: int) -> list[list[str]]:
    """Each query's best documents by BM25, with Lucene's weights for words, and no stemming."""
    queries = [_split_words(text) for text in found.queries.values()]
    wanted, names = {word for words in queries for word in words}, list(found.documents)
    postings, lengths = defaultdict[str, list[tuple[int, int]]](list), np.zeros(len(names))
    for number, text in enumerate(found.documents.values()):
        words = _split_words(text)
        lengths[number] = len(words)
        for word, times in Counter(filter(wanted.__contains__, words)).items():
            postings[word].append((number, times))
    damping = _BM25_K1 * (1 - _BM25_B + _BM25_B * lengths / max(lengths.mean(), 1))
    arrays = {word: np.array(pairs).T for word, pairs in postings.items()}
    candidates = []
    for query, words in zip(found.queries, queries, strict=True):
        scores = np.zeros(len(names))
        for numbers, counts in (arrays[word] for word in words if word in arrays):
            rarity = np.log1p((len(names) - len(numbers) + 0.5) / (len(numbers) + 0.5))
            scores[numbers] += rarity * counts / (counts + damping[numbers])
        best = (names[number] for number in best_first(scores, count + 1))
        candidates.append([name for name in best if name != query][:count])
    return candidates


def read_for_reranker(folder: Path, options: DataOptions) -> Dataset:
    found = _read(folder, options)
    candidates = find_candidates(found, options.candidates)
    groups = [
        (names, [(query, found.documents[name]) for name in names])
        for query, names in zip(found.queries.values(), candidates, strict=True)
    ]

    def rerank(model: Model) -> Rankings:
        rankings = []
        for names, results in model.map_groups(groups):
            scores = _check_finite(np.array([next(iter(one.values()))[0] for one in results]))
            rankings.append([names[number] for number in best_first(scores, _DEPTH)])
        return rankings

    note = f"; each query's {options.candidates} best by BM25 are reranked"
    return _make_dataset(found, [pair for _, pairs in groups for pair in pairs], rerank, note)
