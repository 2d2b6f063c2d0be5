import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, create_mask

from blockwright import Mask, masks, patterns

quick = settings(max_examples=40, deadline=None, derandomize=True)
blocks = st.tuples(*[st.sampled_from([16, 17, 32, 48, 64, 100, 128])] * 2)


def patchy(shape, seed):
    """Random bools with large patches that are all true or all false."""
    rng = np.random.default_rng(seed)
    rows, cols = np.ogrid[: shape[-2], : shape[-1]]
    kinds = rng.integers(3, size=(*shape[:-2], 9, 9))[..., rows // 70, cols // 70]
    return np.where(kinds == 2, rng.random(shape) < 0.5, kinds == 1)


def assert_is(mask, expected):
    assert np.array_equal(mask.to_dense(), np.broadcast_to(expected, mask.shape))
    # Equal tables: every block has the kind and the pattern that it should.
    assert mask == Mask.from_dense(np.broadcast_to(expected, mask.shape), block=mask.block)


@quick
@given(st.tuples(*[st.integers(1, 2)] * 2, *[st.integers(0, 300)] * 2), blocks, st.integers(0, 99))
def test_bools_come_back_and_combine(shape, block, seed):
    a, b = patchy(shape, seed), patchy((1, shape[1], *shape[2:]), seed + 1)
    first, second = Mask.from_dense(a, block=block), Mask.from_dense(torch.tensor(b), block=block)
    assert np.array_equal(first.to_dense(), a)
    assert_is(first & second, a & b)
    assert_is(second | first, a | b)
    assert_is(Mask.stack([first, second], along="batch"), np.concatenate([a, b]))
    stacked = np.concatenate([np.broadcast_to(b, shape), a], 1)
    assert_is(Mask.stack([second, first], along="heads"), stacked)


def test_blocks_are_absent_full_or_partial_and_patterns_are_stored_once():
    mask = masks.causal(6400)
    assert (mask.nnz, mask.partial_blocks, len(mask._parts.bits)) == (5050, 100, 1)
    assert mask.density == 0.505
    assert mask.layout().to_mask().tolist() == np.tri(100, dtype=bool).tolist()
    assert masks.full(65, 1).partial_blocks == 0


def named_cases(n):
    i, j = np.ogrid[:n, :n]
    document = np.repeat([0, 1, 2, 3], [n // 3, 0, 1 if n else 0, max(n - n // 3 - 1, 0)])
    lengths = np.bincount(document, minlength=4)
    same = document[i] == document[j]
    is_global = np.isin(np.arange(n), [0, n // 2])
    tokens = np.flatnonzero(is_global)
    return [
        (masks.full, (n,), {}, i + j >= 0),
        (masks.causal, (n,), {}, j <= i),
        (masks.sliding_window, (n, 1), {}, j == i),
        (masks.sliding_window, (n, 10**30), {}, j <= i),
        (masks.sliding_window, (n, 130), {}, (j <= i) & (i - j < 130)),
        (masks.sliding_window, (n, 40), {"causal": False}, abs(i - j) < 40),
        (masks.attention_sinks, (n, 70), {"sinks": 3}, (j <= i) & ((i - j < 70) | (j < 3))),
        (masks.strided, (n, 7), {}, (j <= i) & ((i - j <= 7) | ((i - j) % 7 == 0))),
        (masks.strided, (n, 150), {}, (j <= i) & ((i - j <= 150) | ((i - j) % 150 == 0))),
        (masks.fixed, (n, 90), {"summary": 8}, (j <= i) & ((i // 90 == j // 90) | (j % 90 >= 82))),
        (masks.prefix_lm, (n, n // 2), {}, (j <= i) | (j < n // 2)),
        (masks.prefix_lm, (n, [0, n]), {}, np.stack([j <= i, i + j >= 0])[:, None]),
        (masks.documents, (lengths,), {}, same & (j <= i)),
        (masks.documents, (torch.tensor(lengths),), {"causal": False}, same),
        (
            masks.documents,
            ([lengths.tolist(), [n // 2], []],),
            {"causal": False},
            np.stack([same, (i < n // 2) & (j < n // 2), i + j < 0])[:, None],
        ),
        (masks.documents, ([n // 4],), {"length": n}, (j <= i) & (i < n // 4)),
        (
            masks.longformer,
            (n, 20),
            {"global_tokens": tokens, "dilation": 3},
            (abs(i - j) <= 60) & ((i - j) % 3 == 0) | is_global[i] | is_global[j],
        ),
        (masks.longformer, (n, 33), {"global_tokens": []}, abs(i - j) <= 33),
    ]


@pytest.mark.parametrize("block", [16, 48, 64, 128])
@pytest.mark.parametrize("length", [0, 1, 127, 128, 385])
def test_named_masks_follow_their_definitions(length, block):
    for make, arguments, options, expected in named_cases(length):
        assert_is(make(*arguments, **options, block=block), expected)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("image", "window", "stride"),
    [((12, 20), (3, 5), 1), ((12, 20), (4, 2), 1), ((8, 70), (3, 4), 2), ((9, 6), (1, 15), 3)],
)
def test_image_masks_are_a_convolutions_windows(image, window, stride, causal):
    outputs = [side // stride for side in image]
    pads = [
        next(pad for pad in range(99) if (side + 2 * pad - taps) // stride + 1 >= wanted)
        for side, taps, wanted in zip(image, window, outputs, strict=True)
    ]
    sees, centres = np.zeros((*outputs, *image), bool), []
    for p, q in np.ndindex(*outputs):
        top, left = p * stride - pads[0], q * stride - pads[1]
        sees[p, q, max(top, 0) : top + window[0], max(left, 0) : left + window[1]] = True
        centres.append([p * stride * image[1] + q * stride])
    sees, pixels = sees.reshape(len(centres), -1), np.arange(image[0] * image[1])
    options = {"stride": stride, "causal": causal, "block": 16}
    assert_is(masks.conv2d(image, window, **options), sees & ((pixels <= centres) | (not causal)))
    seen = sees & ((pixels >= centres) | (not causal))
    assert_is(masks.deconv2d(image, window, **options), seen.T)


def test_bigbird_has_a_window_global_blocks_and_random_ones():
    mask = masks.bigbird(630, heads=2, seed=0, block=32)
    i, j = np.ogrid[:20, :20]
    certain = (abs(i - j) <= 1) | (i < 2) | (j < 2)
    drawn = [mask.layout(head=head).to_mask() for head in (0, 1)]
    for present in drawn:
        assert present[certain].all()
        assert (present & ~certain).sum(1).tolist() == [0, 0] + [3] * 18
    assert not np.array_equal(*drawn)
    assert mask.partial_blocks == 0
    assert mask == masks.bigbird(630, heads=2, seed=0, block=32)
    assert masks.bigbird(100, random_blocks=99, global_blocks=0, block=16).density == 1
    assert masks.bigbird(100, global_blocks=99).density == 1


def flex_functions():
    document = torch.stack([torch.arange(150) // 40, torch.arange(150) // 70])

    def by_item(b, h, q, kv):
        return document[b][q] == document[b][kv]  # right only one index at a time

    def by_head(b, h, q, kv):
        return torch.stack([q - kv < 20 * (h + 1), kv == 0]).any(dim=0)

    return [by_item, by_head, and_masks(by_item, by_head), lambda b, h, q, kv: kv < 100]


@pytest.mark.parametrize("function", flex_functions())
def test_flex_functions_and_block_masks_mean_the_same_here(function):
    expected = create_mask(function, 2, 3, 150, 131, "cpu").numpy()
    assert_is(Mask.from_function(function, 150, 131, batch=2, heads=3, block=32), expected)
    assert_is(Mask.from_function(function, 150, 131), expected[:1, :1])
    for size, block in [(128, None), ((32, 64), None), (256, None), (8, None), (64, 16), (32, 48)]:
        source = create_block_mask(function, 2, 3, 150, 131, "cpu", BLOCK_SIZE=size)
        assert_is(Mask.from_block_mask(source, block=block), expected)


def test_a_block_mask_made_from_indices_keeps_only_its_blocks():
    counts, indices = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[1, 0], [0, 1]]]]).int()
    source = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=16)
    assert_is(Mask.from_block_mask(source), np.kron([[0, 1], [1, 1]], np.ones((16, 16))) > 0)


@pytest.mark.parametrize(
    ("layout_block", "block"), [((32, 16), None), ((16, 1), None), (8, 16), (48, 32)]
)
def test_a_layout_allows_its_blocks(layout_block, block):
    layout = patterns.random((150, 99), layout_block, 0.3, seed=0)
    expected = layout.unpack(np.ones((layout.nnz, *layout.block), bool))
    assert_is(Mask.from_layout(layout, block=block), expected)


@pytest.mark.parametrize(
    "build",
    [
        lambda n: masks.sliding_window(n, 512),
        lambda n: masks.attention_sinks(n, 512),
        lambda n: masks.documents([1000] * (n // 1000)),
        lambda n: masks.longformer(n, 256),
        lambda n: masks.bigbird(n),
        lambda n: masks.conv2d((n // 256, 256), 3),
    ],
)
def test_a_long_mask_takes_memory_in_proportion_to_its_blocks(build):
    length = 2**18
    tracemalloc.start()
    mask = build(length)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert mask.nnz < 20 * mask.grid[0]
    assert peak < 200 * length  # a byte for each block of the grid would be 64 more


def test_a_function_is_never_given_the_whole_matrix():
    sizes = []

    def causal(b, h, q, kv):
        result = q >= kv
        inner = result
        while torch._C._functorch.is_batchedtensor(inner):
            inner = torch._C._functorch.get_unwrapped(inner)
        sizes.append(inner.numel())
        return result

    assert Mask.from_function(causal, 5000, 5000) == masks.causal(5000)
    assert max(sizes) <= 2**21


def test_a_mask_is_a_value():
    mask = masks.fixed(300, 64)
    assert pickle.loads(pickle.dumps(mask)) == copy.deepcopy(mask) == mask != masks.causal(300)
    assert len({mask, masks.fixed(300, 64)}) == 1
    with pytest.raises(AttributeError, match="a Mask is immutable"):
        mask.shape = 1


def test_pictures_show_partial_blocks(tmp_path):
    assert masks.causal(3).to_text().split() == ["██····", "████··", "██████"]
    assert masks.causal(1280, block=128).to_text().split()[1] == "██▒▒" + "··" * 8
    two = Mask.stack([masks.causal(2), masks.full(2)], along="heads")
    assert two.to_text(head=1).split() == ["████"] * 2
    two.save_picture(tmp_path / "mask.svg")
    assert "Mask(shape=(1, 2, 2, 2)" in (tmp_path / "mask.svg").read_text()
    assert two._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Mask(), TypeError, "from_function"),
        (lambda: masks.causal(64, block=8), ValueError, "from 16 to 128, got 8"),
        (lambda: masks.causal(-1), ValueError, "length must be from 0"),
        (lambda: masks.causal(2**25), ValueError, "length must be from 0 to 16777216"),
        (lambda: masks.causal(2**21, block=16), ValueError, "the limit is 268,435,456"),
        (lambda: masks.prefix_lm(2**21, 5, block=16), ValueError, "the limit is"),
        (lambda: masks.sliding_window(64, 0), ValueError, "window must be at least 1"),
        (lambda: masks.documents([3, -1]), ValueError, r"lengths\[1\] is -1"),
        (lambda: masks.documents([3.5]), TypeError, "must hold integers"),
        (lambda: masks.documents(7), TypeError, "must be a list"),
        (lambda: masks.documents({1: 2}), TypeError, "must be a list"),
        (lambda: masks.documents(iter([2])), TypeError, "must be a list"),
        (lambda: masks.documents([5, 5], length=9), ValueError, "at least 10, got 9"),
        (lambda: masks.longformer(9, 1, global_tokens=[9]), ValueError, r"global_tokens\[0\] is 9"),
        (lambda: masks.conv2d(9, 3, stride=2), ValueError, "does not divide"),
        (lambda: masks.causal(64) & masks.causal(65), ValueError, r"64, 64\) and \(1, 1, 65"),
        (lambda: masks.causal(64) | masks.causal(64, block=32), ValueError, "same block="),
        (lambda: masks.causal(64) & np.ones((64, 64), bool), TypeError, "."),
        (lambda: Mask.from_dense(np.zeros((4, 4))), TypeError, "mask == 0"),
        (lambda: Mask.from_dense(np.ones(4, bool)), ValueError, "two to four dimensions"),
        (lambda: Mask.from_function(lambda b, h, q, k: q - k, 4, 4), TypeError, "one boolean"),
        (lambda: Mask.from_block_mask(masks.causal(4)), TypeError, "BlockMask, got Mask"),
        (lambda: masks.bigbird(64, heads=2).layout(head=2), ValueError, "head must be from 0 to 1"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("integer_type", [np.int8, np.uint8, np.uint32, np.uint64])
@pytest.mark.parametrize(
    "build",
    [
        lambda n: masks.full(n(120), n(100), block=n(64)),
        lambda n: masks.causal(n(120), block=n(64)),
        lambda n: masks.sliding_window(n(120), n(9), block=n(64)),
        lambda n: masks.strided(n(120), n(9), block=n(64)),
        lambda n: masks.attention_sinks(n(120), n(70), sinks=n(2), block=n(64)),
        lambda n: masks.fixed(n(120), n(70), summary=n(2), block=n(64)),
        lambda n: masks.prefix_lm(n(120), n(70), block=n(64)),
        lambda n: masks.documents([n(70), n(40)], length=n(120), block=n(64)),
        lambda n: masks.longformer(n(120), n(70), dilation=n(2), block=n(64)),
        lambda n: masks.bigbird(n(120), heads=n(2), seed=0, block=n(16)),
        lambda n: masks.conv2d(n(32), n(3), stride=n(16), block=n(64)),
        lambda n: masks.deconv2d(n(32), n(3), stride=n(16), block=n(64)),
    ],
)
def test_numpy_integers_give_the_same_mask(build, integer_type):
    assert build(integer_type) == build(int)
