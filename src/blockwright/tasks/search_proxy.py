"""Search quality without judgements: among a user's own texts, with queries made from them.

The original model's scores say how likely each document is to be the relevant one. A ranking then
has an expected nDCG@10, which is far less noisy than that against one document for each query.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from blockwright.formats.beir import SearchSet
from blockwright.tasks.datasets import Dataset
from blockwright.tasks.excerpts import Item, cut_excerpt, make_queries
from blockwright.tasks.measures import Measure, find_sharpness, softmax
from blockwright.tasks.model import Model
from blockwright.tasks.retrieval import DISCOUNTS, best_first, find_candidates
from blockwright.tasks.vectors import DOCUMENT_PROMPTS, QUERY_PROMPTS, compare, find_prompt

_QUERIES_PER_TEXT = 3
_CANDIDATES = 8
_MOST_DOCUMENTS = 20_000
_SURENESS = 0.5  # the best document's mean chance, which puts any model's scores on one scale
_CORPUS_POWER, _LARGEST_CORPUS = 1 / 3, 2500  # docs/performance.md has how these were fitted


def _expected_ndcgs(scores: np.ndarray, original: np.ndarray) -> np.ndarray:
    ranked = best_first(scores, len(DISCOUNTS))
    chances = softmax(original * find_sharpness(original, _SURENESS))
    gains = np.take_along_axis(chances, ranked, 1)
    return np.asarray(gains @ DISCOUNTS[: ranked.shape[1]])


EXPECTED_NDCG = Measure("expected nDCG@10", _expected_ndcgs, is_share=True)


class EmbeddedSearch(NamedTuple):
    queries: np.ndarray
    documents: np.ndarray
    similarity: str

    @property
    def scores(self) -> np.ndarray:
        return compare(*self)

    def mix_with(self, old: "EmbeddedSearch") -> list["EmbeddedSearch"]:
        """These queries on an index of old vectors, and on one in which every other is new."""
        is_new = np.arange(len(self.documents))[:, None] % 2
        halves = np.where(is_new, self.documents, old.documents)
        return [self._replace(documents=documents) for documents in (old.documents, halves)]


def _scale_to_corpus(documents: int) -> Measure:
    """The measure for vectors. Its drop is an estimate of that among so many documents."""

    def score(found: EmbeddedSearch, original: EmbeddedSearch) -> np.ndarray:
        scores, count = original.scores, len(original.documents)
        growth = max(min(documents, _LARGEST_CORPUS) / count, 1) ** _CORPUS_POWER
        best = _expected_ndcgs(scores, scores)
        return np.asarray(best - growth * (best - _expected_ndcgs(found.scores, scores)))

    return replace(EXPECTED_NDCG, score_examples=score)


def for_embedder(items: Sequence[Item], corpus_size: int) -> Dataset:
    rng = random.Random(0)
    made = [make_queries(text, _QUERIES_PER_TEXT, rng) for (text,) in items]
    sides = (
        ([query for queries, _ in made for query in queries], QUERY_PROMPTS),
        ([document for _, document in made], DOCUMENT_PROMPTS),
    )

    def predict(model: Model) -> EmbeddedSearch:
        queries, documents = (
            np.stack(list(model.first_outputs(texts, prompt=find_prompt(model.notes, names))))
            for texts, names in sides
        )
        return EmbeddedSearch(queries, documents, model.notes.similarity)

    return Dataset(items, predict, (), (_scale_to_corpus(corpus_size),), noun="made-up queries")


def among_halves(embedded: Dataset, corpus_size: int) -> Dataset:
    """For items that give no queries, such as pictures: one half searches among the other."""

    def predict(model: Model) -> EmbeddedSearch:
        found = embedded.predict(model)
        return EmbeddedSearch(found[::2], found[len(found) > 1 :: 2], "cosine")

    return Dataset(embedded.items, predict, (), (_scale_to_corpus(corpus_size),), noun="queries")


def _find_rivals(queries: Sequence[str], pairs: Sequence[Item]) -> list[list[str]]:
    """Each query's best by BM25, among the pairs' second texts."""
    texts = list(dict.fromkeys(text for _, text in pairs))[:_MOST_DOCUMENTS]
    documents = {f"d{number}": text for number, text in enumerate(texts)}
    found = SearchSet(documents, {f"q{n}": query for n, query in enumerate(queries)}, None, "")
    return [[documents[name] for name in row] for row in find_candidates(found, _CANDIDATES)]


def for_reranker(pairs: Sequence[Item], others: Sequence[Item]) -> Dataset:
    queries = [query for query, _ in pairs]
    rivals = _find_rivals(queries, [*pairs, *others])
    items = [(query, text) for query, row in zip(queries, rivals, strict=True) for text in row]

    def predict(model: Model) -> np.ndarray:
        return np.array([scores[0] for scores in model.first_outputs(items)]).reshape(
            len(pairs), -1
        )

    return Dataset(items, predict, (), (EXPECTED_NDCG,), noun="queries")


def pair_with_queries(documents: Sequence[Item]) -> list[Item]:
    rng = random.Random(0)
    made = (make_queries(text, 1, rng) for (text,) in documents)
    return [(query, rest) for (query,), rest in made]


def vary_pairs(pairs: Sequence[Item], count: int, rng: random.Random) -> list[Item]:
    """Given and made-up queries, with texts that a first stage of search would find for them."""
    chosen = [rng.choice(pairs) for _ in range(count)]
    made = [make_queries(text, 1, rng) for _, text in chosen]
    queries = [rng.choice([pair[0], *2 * new]) for pair, (new, _) in zip(chosen, made, strict=True)]
    varied: list[Item] = []
    for query, (_, rest), row in zip(queries, made, _find_rivals(queries, pairs), strict=True):
        text = rng.choice([rest, *row])
        varied.append((query, cut_excerpt(text, rng) if rng.random() < 0.5 else text))
    return varied
