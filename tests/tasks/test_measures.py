import numpy as np
import pytest
from scipy import spatial, special, stats

from blockwright.tasks import measures


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_row_is_equal_only_if_all_of_it_is():
    assert measures.share_equal(np.array([0, 2, 1, 1]), np.array([0, 1, 1, 1])) == 0.75
    assert measures.share_equal(np.array([[1, 0], [1, 1]]), np.array([[1, 0], [1, 0]])) == 0.5


def test_micro_f1_is_the_harmonic_mean_of_precision_and_recall(rng):
    flags, wanted = rng.random((2, 50, 4)) < 0.4
    hits = (flags & wanted).sum()
    expected = stats.hmean([hits / flags.sum(), hits / wanted.sum()])
    assert measures.micro_f1(flags, wanted) == pytest.approx(expected)
    nothing = np.zeros_like(flags)
    assert (measures.micro_f1(nothing, nothing), measures.micro_f1(nothing, wanted)) == (1, 0)


def test_correlation_is_pearsons(rng):
    scores = rng.normal(1000, size=(40, 2)).astype(np.float32)
    wanted = scores + rng.normal(size=(40, 2))
    expected = stats.pearsonr(scores.ravel().astype(float), wanted.ravel()).statistic
    assert measures.correlation(scores, wanted) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("scores", "wanted", "expected"),
    [
        ([0.1] * 3, [1, 2, 3], 0),
        ([0.1] * 3, [0.1] * 3, 0),
        ([2], [1], 0),
        ([1, np.nan, 3], [1, 2, 3], np.nan),
        ([np.inf] * 3, [1, 2, 3], np.nan),
    ],
)
def test_correlation_where_it_is_not_defined(scores, wanted, expected):
    np.testing.assert_equal(measures.correlation(np.array(scores), np.array(wanted)), expected)


def test_the_mean_difference_ignores_signs():
    assert measures.mean_difference(np.array([[1.0], [5.0]]), np.array([[2.0], [2.0]])) == 2


def test_each_token_is_scored_by_the_logits_before_it(rng):
    logits, token_ids = rng.normal(500, 5, (9, 300)).astype(np.float32), rng.integers(300, size=9)
    shares = special.softmax(logits.astype(float), 1)[np.arange(8), token_ids[1:]]
    losses = measures.token_losses(logits, token_ids)
    np.testing.assert_allclose(losses, -np.log(shares), rtol=1e-6)
    assert measures.perplexity(losses) == pytest.approx(1 / stats.gmean(shares), rel=1e-6)
    assert measures.token_losses(logits[:1], token_ids[:1]).size == 0
    assert measures.perplexity(np.array([1e4])) == np.inf


def test_mean_cosine(rng):
    vectors, wanted = rng.normal(size=(2, 30, 8))
    expected = 1 - np.mean(list(map(spatial.distance.cosine, vectors, wanted)))
    assert measures.mean_cosine(vectors, 7 * wanted) == pytest.approx(expected)
    assert measures.mean_cosine(0 * vectors, wanted) == 0


@pytest.mark.parametrize("count", [2, 5, 60])
def test_neighbour_overlap(rng, count):
    wanted = rng.normal(size=(count, 8)) * rng.uniform(1, 9, (count, 1))
    vectors = wanted + rng.normal(size=(count, 8))
    nearest = [
        spatial.distance.cdist(side, side, "cosine").argsort(1)[:, 1:11]
        for side in (vectors, wanted)
    ]
    expected = np.mean(list(map(np.isin, *nearest)))
    assert measures.neighbour_overlap(vectors, wanted) == pytest.approx(expected)


def test_neighbours_of_repeated_texts_agree_and_those_of_nan_do_not():
    vectors = np.eye(2, dtype=np.float32)[np.arange(50) % 2]
    assert measures.neighbour_overlap(3 * vectors, vectors) == 1
    assert measures.neighbour_overlap(np.nan * vectors, vectors) == 0
