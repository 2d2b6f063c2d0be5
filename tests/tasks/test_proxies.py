"""The measures that need no labels, against labels drawn from the original's own probabilities."""

import random

import numpy as np
import pytest
from scipy.special import softmax
from torch import tensor
from torchmetrics.functional.retrieval import retrieval_normalized_dcg

from blockwright.tasks import TASKS, excerpts, measures, search_proxy, token_classification

TEXT = " ".join(f"Sentence {n} has quite a few words in it." for n in range(9))


def drop_of(task, student, original):
    (measure,) = TASKS[task].make_proxy([("a",)], []).agreement
    return measure.compute(original, original) - measure.compute(student, original)


@pytest.mark.parametrize("task", ["label", "labels"])
def test_a_classifiers_expected_drop_is_the_real_one(task):
    rng, is_single = np.random.default_rng(0), task == "label"
    original = rng.normal(0, 20, (100_000, 3))
    student = original + rng.normal(0, 6, original.shape)
    noisy = original / 2 + (rng.gumbel if is_single else rng.logistic)(size=original.shape)
    predict, real = TASKS[task].predict, TASKS[task].quality[0].compute
    wanted = real(predict(original), predict(noisy)) - real(predict(student), predict(noisy))
    assert wanted > 0.02
    assert drop_of(task, student, original) == pytest.approx(wanted, rel=0.15)


def test_small_logits_do_not_hide_a_loss():
    original = np.random.default_rng(0).normal(0, 0.01, (1000, 10))
    assert drop_of("label", -original, original) > 0.85


def test_an_entity_costs_by_how_sure_the_original_was():
    def scored(*rows):
        return token_classification._ScoredWords([np.array(rows), np.array([outside] * 20)], names)

    (outside, begins, goes_on), names = 20.0 * np.eye(3), ["O", "B-PER", "I-PER"]
    assert drop_of("tokens", scored(begins, outside), scored(begins, outside)) == 0
    assert drop_of("tokens", scored(outside), scored(begins)) == pytest.approx(0.5, abs=0.01)
    assert drop_of("tokens", scored(begins, outside), scored(begins, goes_on)) > 0.9
    assert 0 < drop_of("tokens", scored(outside), scored([5, 5.1, -20])) < 0.02


def test_the_expected_ndcg_is_the_mean_over_each_document_being_relevant():
    rng = np.random.default_rng(0)
    original = rng.normal(size=(5, 30))
    student = original + rng.normal(size=original.shape) + 10
    chances = softmax(original * measures.find_sharpness(original, 0.5), 1)
    assert chances.max(1).mean() == pytest.approx(0.5, abs=1e-3)
    wanted = [
        [float(retrieval_normalized_dcg(tensor(row), tensor(one), 10)) for one in np.eye(30)]
        for row in student
    ]
    found = search_proxy.EXPECTED_NDCG.score_examples(student, 100 * original - 3)
    np.testing.assert_allclose(found, (chances * wanted).sum(1), atol=1e-4)


def test_a_search_among_few_texts_is_judged_as_one_among_all_the_data():
    rng = np.random.default_rng(0)
    documents, queries, errors = rng.normal(size=(3, 50, 16))
    original = search_proxy.EmbeddedSearch(documents + queries, documents, "cosine")
    student = original._replace(documents=documents + errors / 2)

    def drop_with(others):
        (measure,) = TASKS["embedding"].make_proxy([(TEXT,)] * 50, [(TEXT,)] * others).agreement
        return measure.compute(original, original) - measure.compute(student, original)

    plain = search_proxy.EXPECTED_NDCG.compute
    drop = plain(original.scores, original.scores) - plain(student.scores, original.scores)
    assert drop > 0
    assert (drop_with(0), drop_with(350)) == pytest.approx((drop, 2 * drop))
    assert drop_with(2450) == drop_with(100_000)


def test_a_query_leaves_its_text():
    queries, rest = excerpts.make_queries(TEXT, 3, random.Random(0))
    assert len(queries) == 3
    assert all(query in TEXT and query not in rest for query in queries)
    assert len(rest.split()) == 6 * 9


@pytest.mark.parametrize("text", ["", " ", "one", "a b", "\n\n.", "東京" * 200, TEXT])
def test_any_text_gives_excerpts_of_itself(text):
    rng = random.Random(0)
    for _ in range(20):
        assert excerpts.cut_excerpt(text, rng) in text
        assert excerpts.take_sentences(text, 12, rng) in text
        assert all(query in text for query in excerpts.make_queries(text, 2, rng)[0])
    assert {len(item) for item in search_proxy.vary_pairs([("q", text)], 5, rng)} == {2}
