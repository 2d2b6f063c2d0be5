from collections import Counter
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layout_cases import blocks, element_mask, layouts, peak_bytes, quick, seeds, shapes
from numpy.testing import assert_array_equal

from blockwright import Layout, patterns

densities = st.floats(0, 1)
SEEDED = [
    (patterns.random, (0.3,)),
    (patterns.balanced_random, (0.3,)),
    (patterns.watts_strogatz, (4, 0.5)),
    (patterns.watts_strogatz_grid, (4, 0.5)),
    (patterns.barabasi_albert, (3,)),
]


def assert_symmetric_with_diagonal(mask):
    assert_array_equal(mask, mask.T)
    assert mask.diagonal().all()


@quick
@given(shapes, blocks)
def test_dense_has_every_block(shape, block):
    assert patterns.dense(shape, block) == Layout.from_dense(np.ones(shape), block)


@quick
@given(shapes, blocks, densities, seeds)
def test_random_has_the_exact_count(shape, block, density, seed):
    layout = patterns.random(shape, block, density, seed=seed)
    assert (layout.shape, layout.block) == (shape, block)
    assert layout.nnz == round(density * layout.to_mask().size)


@pytest.mark.parametrize("density", [1 / 3, 2 / 3])
def test_random_makes_every_choice_equally_often(density):
    seen = Counter(patterns.random((2, 3), 1, density, seed=seed) for seed in range(1500))
    assert len(seen) == 15
    chi_squared = sum((count - 100) ** 2 / 100 for count in seen.values())
    assert chi_squared < 36.1  # exceeded once in a thousand, with 14 degrees of freedom


@quick
@given(shapes, st.sampled_from([1, (2, 1), (1, 3)]), densities, seeds)
def test_balanced_random_evens_out_rows_and_columns(shape, block, density, seed):
    mask = patterns.balanced_random(shape, block, density, seed=seed).to_mask()
    assert (mask.sum(axis=1) == round(density * mask.shape[1])).all()
    assert mask.size == 0 or np.ptp(mask.sum(axis=0)) <= 1


def test_balanced_random_favours_no_position():
    masks = [patterns.balanced_random((5, 7), 1, 3 / 7, seed=s).to_mask() for s in range(600)]
    assert np.abs(np.mean(masks, axis=0) - 3 / 7).max() < 0.08  # four standard deviations


@pytest.mark.parametrize(("pattern", "args"), SEEDED)
def test_the_seed_decides_the_pattern(pattern, args):
    def make(seed):
        return pattern((64, 64), 1, *args, seed=seed)

    assert make(1) == make(1) != make(2)
    assert make(None) != make(None)


@quick
@given(st.integers(0, 40), blocks, st.integers(0, 45))
def test_banded_covers_the_band_of_a_square(side, block, bandwidth):
    band = abs(np.arange(side)[:, None] - np.arange(side)) <= bandwidth
    assert patterns.banded((side, side), block, bandwidth) == Layout.from_dense(band, block)


@quick
@given(shapes, blocks, st.integers(0, 5))
def test_banded_follows_the_line_from_corner_to_corner(shape, block, bandwidth):
    (rows, cols), (i, j) = shape, np.indices(shape)
    band = ((j + bandwidth + 1) * rows > i * cols) & ((j - bandwidth) * rows < (i + 1) * cols)
    assert patterns.banded(shape, block, bandwidth) == Layout.from_dense(band, block)


def test_a_vast_bandwidth_is_dense():
    assert patterns.banded((9, 5), 2, 10**30) == patterns.dense((9, 5), 2)


def test_block_diagonal_shares_out_whole_blocks():
    expected = [[1, 1, 0, 0, 0], [0, 0, 1, 1, 1], [0, 0, 1, 1, 1]]
    assert patterns.block_diagonal((5, 5), (2, 1), 2) == Layout(expected, (2, 1), (5, 5))
    assert patterns.block_diagonal((12, 12), 4) == Layout(np.eye(3), 4)


@quick
@given(shapes, blocks, st.data())
def test_block_diagonal_groups_are_disjoint_and_cover_the_matrix(shape, block, data):
    grid = patterns.dense(shape, block).grid
    groups = data.draw(st.integers(1, max(min(grid), 1)))
    mask = patterns.block_diagonal(shape, block, groups).to_mask()
    assert mask.shape == grid
    if mask.size:
        kinds_of_row = np.unique(mask, axis=0)
        assert len(kinds_of_row) == groups
        assert (kinds_of_row.sum(axis=0) == 1).all()


@pytest.mark.parametrize("nodes", [0, 1, 2, 11, 16])
def test_butterfly_joins_numbers_that_differ_in_one_bit(nodes):
    difference = np.arange(nodes)[:, None] ^ np.arange(nodes)
    assert patterns.butterfly((nodes, nodes), 1) == Layout(np.bitwise_count(difference) <= 1, 1)
    if nodes > 4:
        factor = patterns.butterfly((nodes, nodes), 1, stage=2)
        assert factor == Layout(np.isin(difference, [0, 4]), 1)


@pytest.mark.parametrize(
    ("pattern", "args", "options"),
    [(patterns.butterfly, (), {})] + [(p, args, {"seed": 0}) for p, args in SEEDED[2:]],
)
def test_a_graph_stretches_along_the_longer_side(pattern, args, options):
    graph = pattern((16, 16), 1, *args, **options).to_mask()
    assert_array_equal(pattern((63, 48), (4, 1), *args, **options).to_mask(), graph.repeat(3, 1))
    assert_array_equal(pattern((32, 31), (1, 2), *args, **options).to_mask(), graph.repeat(2, 0))


def test_watts_strogatz_starts_from_a_ring():
    gap = abs(np.arange(11)[:, None] - np.arange(11))
    assert patterns.watts_strogatz((11, 11), 1, 4, 0) == Layout(np.minimum(gap, 11 - gap) <= 2, 1)


@pytest.mark.parametrize(("wrap", "degree"), list(product([True, False], [4, 8])))
def test_watts_strogatz_grid_starts_from_nearest_neighbours(wrap, degree):
    places = np.argwhere(np.ones((5, 5)))
    gaps = abs(places[:, None] - places)
    gaps = np.minimum(gaps, 5 - gaps) if wrap else gaps
    expected = Layout((gaps**2).sum(axis=2) <= degree // 4, 1)
    assert patterns.watts_strogatz_grid((25, 25), 1, degree, 0, wrap=wrap) == expected


def test_a_wrapped_grid_with_a_short_last_row_keeps_its_degree():
    assert (patterns.watts_strogatz_grid((53, 53), 1, 4, 0).to_mask().sum(axis=1) == 5).all()


@pytest.mark.parametrize("pattern", [patterns.watts_strogatz, patterns.watts_strogatz_grid])
@quick
@given(nodes=st.integers(0, 30), rewire=densities, seed=seeds, data=st.data())
def test_rewiring_keeps_symmetry_and_count(pattern, nodes, rewire, seed, data):
    degree = 2 * data.draw(st.integers(0, max(nodes - 1, 0) // 2))
    layout = pattern((nodes, nodes), 1, degree, rewire, seed=seed)
    assert_symmetric_with_diagonal(layout.to_mask())
    assert layout.nnz == pattern((nodes, nodes), 1, degree, 0).nnz <= nodes * (degree + 1)


@pytest.mark.parametrize("pattern", [patterns.watts_strogatz, patterns.watts_strogatz_grid])
def test_rewiring_moves_the_share_asked_for_and_speeds_mixing(pattern):
    before, after = (pattern((900, 900), 1, 8, rewire, seed=0) for rewire in (0, 0.25))
    moved = (after.to_mask() & ~before.to_mask()).sum() / (900 * 8)
    assert moved == pytest.approx(0.25, abs=0.03)
    assert patterns.mixing([after] * 4)[-1] > 3 * patterns.mixing([before] * 4)[-1]


@quick
@given(st.integers(1, 30), seeds, st.data())
def test_barabasi_albert_gives_each_node_its_links(nodes, seed, data):
    links = data.draw(st.integers(1, nodes))
    mask = patterns.barabasi_albert((nodes, nodes), 1, links, seed=seed).to_mask()
    assert_symmetric_with_diagonal(mask)
    assert mask[:links, :links].all()
    assert (np.tril(mask, -1).sum(axis=1)[links:] == links).all()


def test_barabasi_albert_grows_hubs():
    # If earlier nodes were chosen uniformly, the largest would have about 30 links.
    assert np.diff(patterns.barabasi_albert((2000, 2000), 1, 3, seed=0).row_starts).max() > 60


@quick
@given(st.lists(st.integers(1, 80), min_size=2, max_size=4), st.data())
def test_mixing_equals_the_product_of_dense_masks(sizes, data):
    stack = [data.draw(layouts(st.just(s))) for s in zip(sizes[1:], sizes, strict=False)]
    reached, expected = np.eye(sizes[0]), []
    for layer in stack:
        reached = element_mask(layer).astype(float) @ reached > 0
        expected.append(reached.mean())
    assert patterns.mixing(stack) == pytest.approx(expected)


def test_butterfly_factors_double_the_mixing():
    factors = (patterns.butterfly((128, 128), (16, 1), stage=stage) for stage in range(3))
    assert patterns.mixing(factors) == [0.25, 0.5, 1.0]


def test_mixing_estimates_from_a_sample():
    stack = [patterns.random((512, 512), 2, 0.02, seed=0)] * 3
    assert patterns.mixing(stack, samples=128) == pytest.approx(patterns.mixing(stack), rel=0.15)


def test_nothing_mixes_in_empty_matrices():
    assert patterns.mixing([]) == []
    assert patterns.mixing([patterns.dense((0, 4), 2), patterns.dense((4, 0), 2)]) == [0, 0]
    assert patterns.barabasi_albert((0, 4), 2, 1).nnz == 0


@pytest.mark.parametrize("block", [32, (16, 1)])
@pytest.mark.parametrize(
    ("pattern", "args"),
    [
        (patterns.random, (0.01,)),
        (patterns.balanced_random, (0.01,)),
        (patterns.banded, (320,)),
        (patterns.block_diagonal, (100,)),
        (patterns.butterfly, ()),
        (patterns.watts_strogatz, (20, 0.2)),
        (patterns.watts_strogatz_grid, (20, 0.2)),
        (patterns.barabasi_albert, (10,)),
    ],
)
def test_memory_follows_the_blocks_present(pattern, args, block):
    layout, peak = peak_bytes(lambda: pattern((65536, 65536), block, *args))
    assert 0.003 < layout.density < 0.012
    assert peak < 90 * layout.nnz  # a mask of the grid alone would take more


SQUARE, VAST = ((64, 64), 8), ((2**20, 2**20), 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: patterns.random(*SQUARE, 50), ValueError, "density must be from 0 to 1, got 50"),
        (lambda: patterns.random(*SQUARE, float("nan")), ValueError, "got nan"),
        (lambda: patterns.random(*SQUARE, 10**400), ValueError, "density must be from 0 to 1"),
        (lambda: patterns.balanced_random(*SQUARE, "half"), TypeError, "got 'half'"),
        (lambda: patterns.random(*SQUARE, 0.5, seed=-1), ValueError, "seed must be at least 0"),
        (lambda: patterns.random(*SQUARE, 0.5, seed=1.5), TypeError, "seed must be an int"),
        (lambda: patterns.dense(64, 8), TypeError, "shape must be a pair"),
        (lambda: patterns.banded(*SQUARE, -1), ValueError, "bandwidth must be at least 0"),
        (lambda: patterns.block_diagonal(*SQUARE, 9), ValueError, "from 1 to 8, got 9.*8x8 blocks"),
        (lambda: patterns.butterfly(*SQUARE, stage=3), ValueError, "stage must be from 0 to 2"),
        (lambda: patterns.watts_strogatz(*SQUARE, 3, 0), ValueError, "even"),
        (lambda: patterns.watts_strogatz(*SQUARE, 8, 0), ValueError, "from 0 to 7, got 8"),
        (lambda: patterns.watts_strogatz_grid(*SQUARE, 4, 20), ValueError, "rewire"),
        (lambda: patterns.barabasi_albert(*SQUARE, 0), ValueError, "links must be from 1 to 8"),
        (lambda: patterns.barabasi_albert((2**21, 2**21), 1, 1), ValueError, "at most 1048576"),
        (lambda: patterns.mixing(patterns.dense(*SQUARE)), TypeError, r"\[layout\] \* depth"),
        (lambda: patterns.mixing([np.eye(2)]), TypeError, r"layouts\[0\] must be a Layout"),
        (lambda: patterns.mixing([patterns.dense((2, 3), 1)] * 2), ValueError, "needs 3 inputs"),
        (lambda: patterns.mixing([], samples=0), ValueError, "samples must be at least 1"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: patterns.dense(*VAST),
        lambda: patterns.random(*VAST, 0.5),
        lambda: patterns.balanced_random(*VAST, 0.5),
        lambda: patterns.banded(*VAST, 10**5),
        lambda: patterns.block_diagonal(*VAST, 2),
        lambda: patterns.butterfly((2**28, 2**28), 1),
        lambda: patterns.watts_strogatz(*VAST, 10**5, 0.1),
        lambda: patterns.watts_strogatz_grid(*VAST, 10**5, 0.1),
        lambda: patterns.barabasi_albert(*VAST, 10**5),
    ],
)
def test_too_many_blocks_are_refused_before_they_are_made(call):
    def refused():
        with pytest.raises(ValueError, match="the limit is 2,147,483,647"):
            call()

    assert peak_bytes(refused)[1] < 100e6
