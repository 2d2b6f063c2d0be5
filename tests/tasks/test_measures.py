import numpy as np
import pytest
from scipy import spatial, special, stats
from sklearn import metrics

from blockwright.tasks import measures
from blockwright.tasks.scores import Score
from blockwright.tasks.token_classification import group_tags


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

    def micro_f1(*sides):
        return measures.ratio(measures.count_f1(*sides))

    assert micro_f1(flags, wanted) == pytest.approx(expected)
    nothing = np.zeros_like(flags)
    assert (micro_f1(nothing, nothing), micro_f1(nothing, wanted)) == (1, 0)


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
    assert measures.differences(np.array([[1.0], [5.0]]), np.array([[2.0], [2.0]])).mean() == 2


def test_each_token_is_scored_by_the_logits_before_it(rng):
    logits, token_ids = rng.normal(500, 5, (9, 300)).astype(np.float32), rng.integers(300, size=9)
    shares = special.softmax(logits.astype(float), 1)[np.arange(8), token_ids[1:]]
    losses = measures.token_losses(logits, token_ids)
    np.testing.assert_allclose(losses, -np.log(shares), rtol=1e-6)
    sums = np.array([[losses[:3].sum(), 3], [losses[3:].sum(), 5]])
    assert measures.perplexity(sums) == pytest.approx(1 / stats.gmean(shares), rel=1e-6)
    assert measures.token_losses(logits[:1], token_ids[:1]).size == 0
    assert measures.perplexity(np.array([[1e4, 1]])) == np.inf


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
    assert measures.neighbour_overlaps(vectors, wanted).mean() == pytest.approx(expected)


def test_neighbours_of_repeated_texts_agree_and_those_of_nan_do_not():
    vectors = np.eye(2, dtype=np.float32)[np.arange(50) % 2]
    assert measures.neighbour_overlaps(3 * vectors, vectors).mean() == 1
    assert measures.neighbour_overlaps(np.nan * vectors, vectors).mean() == 0


def test_macro_f1_is_scikit_learns(rng):
    found, wanted = rng.choice([0, 1, 4], 80), rng.choice([0, 1, 2], 80)
    expected = metrics.f1_score(wanted, found, average="macro")
    assert measures.macro_f1(measures.side_by_side(found, wanted)) == pytest.approx(expected)


def test_spearman_shares_ranks_among_ties(rng):
    pairs = rng.integers(6, size=(50, 2)).cumsum(1).astype(float)
    assert measures.spearman(pairs) == pytest.approx(stats.spearmanr(*pairs.T).statistic)


def test_an_interval_is_scipys_bootstrap(rng):
    ours = rng.normal(3, 2, 400)
    theirs = ours + rng.normal(0.1, 0.1, 400)
    first, second = (Score(measures.Measure("mean", np.subtract), side) for side in (ours, theirs))
    for found, values in (
        (first.interval(), ours),
        (first.difference_interval(second), ours - theirs),
    ):
        low, high = stats.bootstrap(
            [values], np.mean, method="percentile", rng=1
        ).confidence_interval
        assert found == pytest.approx((low, high), abs=0.07 * (high - low))


@pytest.mark.parametrize(
    ("tags", "spans"),
    [
        ("B-A I-A B-A O I-B I-A", [("A", 0, 2), ("A", 2, 3), ("B", 4, 5), ("A", 5, 6)]),
        ("I-A I-A B-A", [("A", 0, 2), ("A", 2, 3)]),
        ("S-A S-A B-A E-A I-A", [("A", 0, 1), ("A", 1, 2), ("A", 2, 4), ("A", 4, 5)]),
        ("U-A-B B-A-B L-A-B", [("A-B", 0, 1), ("A-B", 1, 3)]),
        ("NOUN NOUN VERB", [("NOUN", 0, 2), ("VERB", 2, 3)]),
    ],
)
def test_each_scheme_of_tags_gives_its_entities(tags, spans):
    assert [span for span in group_tags(tags.split()) if span.kind != "O"] == spans
