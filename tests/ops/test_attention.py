import math

import pytest
import torch
from attention_reference import (
    assert_all_close,
    dense_attention,
    heads,
    results_and_gradients,
)
from torch.utils.checkpoint import checkpoint

import blockwright as bw
from blockwright import masks


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def qkv(length=70, size=16, dtype=torch.float32, count=2):
    return [heads(2, count, length, size, dtype) for _ in range(3)]


def check(leaves, mask, **options):
    got = bw.attention(*leaves, mask, return_lse=True, **options)
    expected = dense_attention(*leaves, mask.to_dense(), **options)
    assert got[0].dtype == leaves[0].dtype
    assert_all_close(
        results_and_gradients(got, leaves), results_and_gradients(expected, leaves), got[0].dtype
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_past_a_whole_block(dtype):
    check(qkv(129, 16, dtype), masks.causal(129))


@pytest.mark.parametrize("size", [80, 256])
def test_large_heads(size):
    check(qkv(70, size), masks.sliding_window(70, 20))
    check([heads(1, 2, 1, size), *(heads(1, 1, 70, size) for _ in "kv")], masks.full(1, 70))


def test_strided_and_broadcast_operands():
    packed = torch.randn(2, 70, 3, 2, 16, requires_grad=True)
    q, k, v = packed.permute(2, 0, 3, 1, 4)
    check([q, k, v], masks.causal(70))
    assert bw.attention(q, k, v, masks.causal(70)).transpose(1, 2).is_contiguous()
    shared = heads(1, 1, 70, 16).expand(2, 2, -1, -1)
    check([heads(2, 2, 16, 70).mT, shared, heads(2, 2, 70, 32)[..., ::2]], masks.causal(70))


def test_the_gradient_of_a_sum():
    leaves, mask = qkv(), masks.causal(70)
    expected = torch.autograd.grad(dense_attention(*leaves, mask.to_dense())[0].sum(), leaves)
    got = torch.autograd.grad(bw.attention(*leaves, mask).sum(), leaves)
    assert_all_close(got, expected, torch.float32)


@pytest.mark.parametrize("queries", [1, 70])
def test_a_query_that_sees_nothing_gets_zeros(queries):
    q, k, v = heads(2, 2, queries, 16), *qkv()[1:]
    key_mask = torch.tensor([[0], [1]]).expand(2, 70)
    out, lse = bw.attention(q, k, v, masks.full(queries, 70), key_mask=key_mask, return_lse=True)
    grads = torch.autograd.grad(out.sum(), (q, k, v))
    assert all((tensor[0] == 0).all() and tensor[1].isfinite().all() for tensor in (out, *grads))
    assert (lse[0] == -math.inf).all()


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("logit", [1e4, -1e4, 1e30])
def test_huge_logits_stay_finite(queries, logit):
    k = torch.nn.functional.normalize(1 + 0.3 * torch.randn(1, 1, 70, 16), dim=-1).requires_grad_()
    q, v = k[:, :, :queries].detach().requires_grad_(), heads(1, 1, 70, 16)
    mask = masks.full(queries, 70)
    got = results_and_gradients(
        bw.attention(q, k, v, mask, scale=logit, return_lse=True), (q, k, v)
    )
    assert all(tensor.isfinite().all() for tensor in got)
    # A logit of 1e4 is itself rounded by 1e-3.
    expected = dense_attention(q, k, v, mask.to_dense(), scale=logit)[0]
    torch.testing.assert_close(got[0].double(), expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize("queries", [1, 3, 20])
@pytest.mark.parametrize("size", [200, 1e4])
def test_gradients_where_one_huge_score_wins(queries, size):
    """The scores are about `size` squared, and the kernels round them in different ways."""
    q, k = (heads(1, 2, length, 16) * size for length in (queries, 40))
    check([q, k, heads(1, 2, 40, 16)], masks.full(queries, 40, block=16))


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(("dtype", "score"), [(torch.float32, 4e4), (torch.float16, -6e4)])
def test_gradients_where_huge_scores_are_close(queries, dtype, score):
    """Each score is exact in fp32, but the log-sum-exp is not."""
    q, k = (torch.randint(-2, 3, (2, 2, length, 16)).to(dtype) for length in (queries, 40))
    q[..., 0], k[..., 0] = 4, score
    key_mask = torch.arange(40) >= torch.tensor([[0], [21]])  # which leaves some queries no key
    options = {"key_mask": key_mask, "alibi_slopes": torch.tensor([0.5, 0]), "q_offset": 20}
    leaves = q.requires_grad_(), k.requires_grad_(), heads(2, 2, 40, 16, dtype)
    mask = masks.causal(40, block=16)
    got, expected = (
        list(results_and_gradients(results, leaves))
        for results in (
            bw.attention(*leaves, mask, return_lse=True, **options),
            dense_attention(*leaves, mask.to_dense(), **options),
        )
    )
    for results in (got, expected):  # this feature's terms are as large as the scores, and cancel
        results[2] = results[2][..., 1:]
    assert_all_close(got, expected, dtype)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("options", [{}, {"softcap": 3e8}, {"dropout_p": 0.25}], ids=str)
def test_huge_scores_that_tie_share_their_weight(queries, options):
    """With the identity for values, the output is the weights, and the gradient their sum."""
    q, k = torch.full((1, 1, queries, 16), 5e3), torch.full((1, 1, 16, 16), 5003.0)
    v = torch.eye(16)[None, None].requires_grad_()
    out = bw.attention(q, k, v, masks.full(queries, 16), **options)
    assert_all_close(
        [out.amax()], [torch.tensor(1 / 16 / (1 - options.get("dropout_p", 0)))], v.dtype
    )
    assert_all_close(
        torch.autograd.grad(out.sum(), v), [out.sum(2)[..., None].expand_as(v)], v.dtype
    )


@pytest.mark.parametrize("queries", [1, 40])
def test_nan_in_padding_absent_blocks_and_an_unfilled_cache_goes_nowhere(queries):
    mask, key_mask = masks.sliding_window(256, 70), torch.arange(256) != 140
    clean = heads(1, 2, queries, 16), heads(1, 2, 256, 16), heads(1, 2, 256, 16)
    unseen = (torch.arange(256) < 64) | ~key_mask | (torch.arange(256) >= 150 + queries)
    dirty = clean[0], *(t.masked_fill(unseen[:, None], math.nan) for t in clean[1:])
    options = {"key_mask": key_mask, "q_offset": 150}
    assert_all_close(
        results_and_gradients(bw.attention(*dirty, mask, return_lse=True, **options), dirty),
        results_and_gradients(dense_attention(*clean, mask.to_dense(), **options), clean),
        torch.float32,
    )


@pytest.mark.parametrize("queries", [1, 70])
def test_nan_in_a_seen_key_shows(queries):
    q, k, v = torch.randn(1, 1, queries, 16), torch.randn(1, 1, 70, 16), torch.randn(1, 1, 70, 16)
    k[0, 0, 5, 3] = math.nan
    assert bw.attention(q, k, v, masks.full(queries, 70)).isnan().all()


def test_a_wide_cap_changes_nothing():
    leaves, mask = qkv(), masks.causal(70)
    capped = bw.attention(*leaves, mask, softcap=1e9)
    assert_all_close([capped], [bw.attention(*leaves, mask)], torch.float32)


@pytest.mark.parametrize("shape", [(0, 2, 5, 5), (2, 0, 5, 5), (2, 2, 0, 5), (2, 2, 5, 0)])
def test_empty_dimensions(shape):
    batch, count, queries, keys = shape
    leaves = [heads(batch, count, length, 16) for length in (queries, keys, keys)]
    mask = masks.full(queries, keys)
    weights = bw.attention_softmax(bw.attention_scores(*leaves[:2], mask), mask)
    for out in bw.attention(*leaves, mask), bw.attention_values(weights, leaves[2], mask):
        assert out.shape == leaves[0].shape
        assert not any(t.any() for t in (out, *torch.autograd.grad(out.sum(), leaves)))


def test_decoding_step_by_step_gives_the_whole():
    q, k, v = torch.randn(2, 8, 150, 16), torch.randn(2, 2, 150, 16), torch.randn(2, 2, 150, 16)
    mask, slopes = masks.attention_sinks(512, 40), torch.rand(8)
    whole = dense_attention(q, k, v, mask.to_dense(), alibi_slopes=slopes)[0]
    steps = [
        bw.attention(
            q[:, :, i : i + 3],
            k[:, :, : i + 3],
            v[:, :, : i + 3],
            mask,
            q_offset=i,
            alibi_slopes=slopes,
        )
        for i in range(0, 150, 3)
    ]
    assert_all_close([torch.cat(steps, 2)], [whole], torch.float32)


def kept_by(seed, mask, p, length=128):
    """With equal scores and the identity for values, the output is the dropped weights."""
    torch.manual_seed(seed)
    zeros, identity = torch.zeros(2, 2, length, 16), torch.eye(length).expand(2, 2, -1, -1)
    return bw.attention(zeros, zeros, identity, mask, dropout_p=p) > 0


def test_dropout_follows_the_seed_and_not_the_blocks():
    kept = kept_by(1, masks.full(128), 0.3)
    assert torch.equal(kept, kept_by(1, masks.full(128, block=32), 0.3))
    assert not kept_by(1, masks.full(128), 1.0).any()
    noise, other = (t.double() - 0.7 for t in (kept, kept_by(2, masks.full(128), 0.3)))
    deviation = 0.21 / math.sqrt(kept.numel())
    assert abs(noise.mean()) < 4 * math.sqrt(0.21 / kept.numel())
    for shifted in (other, noise.mT.roll(1, 2), *(noise.roll(1, axis) for axis in range(4))):
        assert abs((noise * shifted).mean()) < 6 * deviation


def test_dropout_drops_the_same_weights_in_both_passes():
    mask, leaves = masks.causal(128), qkv(128)
    kept = kept_by(5, mask, 0.25) / 0.75
    torch.manual_seed(5)
    got = bw.attention(*leaves, mask, dropout_p=0.25, return_lse=True)
    expected = dense_attention(*leaves, mask.to_dense(), kept=kept)
    assert_all_close(
        results_and_gradients(got, leaves), results_and_gradients(expected, leaves), torch.float32
    )


def test_results_repeat_bit_for_bit():
    leaves, mask = [heads(1, 1, 700, 16) for _ in range(3)], masks.causal(700)
    first, *others = (
        results_and_gradients([bw.attention(*leaves, mask)], leaves) for _ in range(4)
    )
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def in_steps(q, k, v, mask):
    return bw.attention_values(bw.attention_softmax(bw.attention_scores(q, k, mask), mask), v, mask)


def test_the_steps_match_their_dense_forms():
    mask = bw.Mask.stack(
        [masks.causal(70, block=32), masks.strided(70, 40, block=32)], along="heads"
    )
    q, k, x = qkv()
    scores = bw.attention_scores(q, k, mask, scale=1)
    weights = bw.attention_softmax(scores, mask, scale=0.5)
    turned = bw.attention_values(weights, x, mask, transposed=True)
    dense = q.double() @ k.double().mT
    soft = (dense / 2).masked_fill(~torch.tensor(mask.to_dense()), -math.inf).softmax(-1)
    for head in range(2):
        layout = mask.layout(head=head)
        for blocks, right in (scores, dense), (weights, soft):
            assert_all_close(
                [blocks[1, head, : layout.nnz]], [layout.pack(right[1, head])], q.dtype
            )
    assert_all_close(
        results_and_gradients([turned], (q, k, x)),
        results_and_gradients([soft.mT @ x.double()], (q, k, x)),
        torch.float32,
    )


@pytest.mark.slow
def test_the_steps_have_second_derivatives_and_the_fused_call_says_it_has_none():
    mask = bw.Mask.stack([masks.causal(18, block=16), masks.full(18, block=16)], along="heads")
    leaves = heads(1, 2, 18, 3, torch.float64), *(heads(1, 1, 18, 3, torch.float64) for _ in "kv")
    assert torch.autograd.gradgradcheck(lambda *t: in_steps(*t, mask), leaves, fast_mode=True)
    leaves = [leaf.float() for leaf in leaves]
    (dq,) = torch.autograd.grad(bw.attention(*leaves, mask).sum(), leaves[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dq.sum().backward()


def test_opcheck():
    mask, (q, k, v) = masks.causal(70), qkv()
    table, ops = mask._index_tensors, torch.ops.blockwright
    scores = bw.attention_scores(q, k, mask).detach().requires_grad_()
    options = torch.arange(70) > 3, torch.rand(2), torch.tensor(7), 0.5, 9.0, 0.1, 0, None
    turned = q.transpose(1, 2).detach().contiguous().transpose(1, 2).requires_grad_()
    for operator, arguments in [
        (ops.attention, (q, k, v, table, None, None, None, None, None, 0.0, None, None)),
        (ops.attention, (turned, k, v, table, *options)),
        (ops.attention_scores, (q, k, table, 0.5, 3, 64, 64)),
        (ops.attention_softmax, (scores, table, 0.5)),
        (ops.attention_values, (scores, v, table, 1.0, 70)),
        (ops.attention_values_transposed, (scores, v, table, 1.0, 1, 70)),
    ]:
        torch.library.opcheck(operator.default, arguments)


@pytest.mark.parametrize("function", [bw.attention, in_steps])
def test_new_masks_recompile_once(function):
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled, leaves = torch.compile(function, fullgraph=True, backend=counter), qkv(200)
    for mask in (
        masks.causal(200),
        masks.documents([90, 110]),
        masks.full(200),
        masks.prefix_lm(200, [3, 99]),
        masks.sliding_window(200, 9),
    ):
        assert_all_close(
            results_and_gradients([compiled(*leaves, mask)], leaves),
            results_and_gradients(dense_attention(*leaves, mask.to_dense())[:1], leaves),
            torch.float32,
        )
    assert counter.frame_count <= 2


def test_inductor_with_every_option_and_a_moving_offset():
    mask, key_mask, slopes = masks.causal(99), torch.arange(70) != 3, torch.rand(2)

    def step(q, k, v, offset):
        options = {"key_mask": key_mask, "alibi_slopes": slopes, "softcap": 3.0, "q_offset": offset}
        return bw.attention(q * 2, k, v, mask, dropout_p=0.2, return_lse=True, **options)

    compiled, leaves = torch.compile(step, fullgraph=True), qkv()
    with torch._inductor.config.patch(fallback_random=True):
        for offset in (2, 5, 29):
            results = []
            for function in compiled, step:
                torch.manual_seed(offset)
                results.append(results_and_gradients(function(*leaves, offset), leaves))
            assert_all_close(*results, torch.float32)


@pytest.mark.parametrize("function", [bw.attention, in_steps])
def test_autocast_checkpointing_and_transforms(function):
    mask, leaves = masks.causal(70), qkv()
    expected = results_and_gradients([function(*leaves, mask)], leaves)
    recomputed = checkpoint(function, *leaves, mask, use_reentrant=False)
    assert_all_close(results_and_gradients([recomputed], leaves), expected, torch.float32)
    with torch.autocast("cpu"):
        narrow = function(*leaves, mask)
    assert narrow.dtype == torch.bfloat16
    assert_all_close(results_and_gradients([narrow], leaves), expected, torch.bfloat16)

    def loss(q, k, v):
        return function(q[None], k[None], v[None], mask).square().sum()

    by_item = torch.vmap(torch.func.grad(loss, (0, 1, 2)))(*leaves)
    whole = torch.autograd.grad(function(*leaves, mask).square().sum(), leaves)
    assert_all_close(by_item, whole, torch.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask": masks.causal(71)}, ValueError, r"\(1, 1, 71, 71\).* of \(2, 2, 70, 70\)"),
        ({"mask": masks.prefix_lm(70, [1, 2, 3])}, ValueError, r"\(3, 1, 70, 70\).* \(2, 2, 70"),
        ({"mask": masks.bigbird(70, heads=4)}, ValueError, "does not fit"),
        ({"mask": torch.ones(70, 70).bool()}, TypeError, "Mask.from_dense"),
        ({"mask": None}, TypeError, "see bw.masks"),
        ({"q_offset": 1}, ValueError, "at q_offset 1 and kv_offset 0"),
        ({"kv_offset": -1}, ValueError, "kv_offset -1"),
        ({"q_offset": torch.tensor([0, 0])}, TypeError, "q_offset must be one int"),
        ({"q": torch.ones(2, 70, 16)}, ValueError, "four dimensions"),
        ({"q": torch.ones(2, 3, 70, 16)}, ValueError, "3 query heads .* 2 key heads"),
        ({"q": torch.ones(1, 2, 70, 16)}, ValueError, "same batch size"),
        ({"q": torch.ones(2, 2, 70, 8)}, ValueError, "same head size"),
        ({"v": torch.ones(2, 2, 69, 16)}, ValueError, "same length"),
        ({"v": torch.ones(2, 2, 70, 257)}, ValueError, "from 1 to 256"),
        ({"v": torch.ones(2, 2, 70, 16).half()}, TypeError, "float16"),
        ({"key_mask": torch.ones(2, 69).bool()}, ValueError, r"\(2, 69\).*\(2, 70\)"),
        ({"key_mask": torch.zeros(2, 70)}, TypeError, "booleans or integers"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, r"\(3,\).*\(2, 2\)"),
        ({"bias": torch.ones(2, 8)}, ValueError, r"\(2, 8\).*2 x reach \+ 1"),
        ({"bias": torch.ones(3, 9)}, ValueError, "for 2 heads"),
        ({"bias": torch.ones(2, 2, 70, 70)}, ValueError, "blocks_per_head"),
        ({"bias": torch.ones(2, 2, 4, 64, 64)}, ValueError, "blocks_per_head"),
        ({"bias": torch.ones(2, 9).long()}, TypeError, "floating-point"),
        ({"dropout_p": 1.5}, ValueError, "from 0 to 1"),
        ({"softcap": 0}, ValueError, "positive and finite"),
        ({"scale": math.nan}, ValueError, "must be finite"),
        ({"scale": torch.tensor(1.0)}, TypeError, "must be a number"),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
def test_bad_input_is_named(change, error, message, trains):
    given = {name: torch.ones(2, 2, 70, 16, requires_grad=trains) for name in "qkv"}
    with pytest.raises(error, match=message):
        bw.attention(**(given | {"mask": masks.causal(70)} | change))


def test_no_change_to_a_table_crashes_the_operator():
    q, original = torch.randn(1, 1, 40, 16), masks.causal(40, block=16)._index_tensors
    table, refused = original.clone(), 0
    for index in range(25):
        for value in (-2, 17, 2**31 - 1):
            table.copy_(original)[index] = value
            try:
                out, _ = torch.ops.blockwright.attention(
                    q, q, q, table, *[None] * 5, 0.0, None, None
                )
                assert out.isfinite().all()
            except ValueError:
                refused += 1
    assert refused >= 70


def test_scores_that_are_not_the_masks_are_refused():
    mask = masks.causal(70)
    with pytest.raises(ValueError, match=r"\(2, 2, 4, 64, 64\).* ends in \(3, 64, 64\)"):
        bw.attention_softmax(torch.ones(2, 2, 4, 64, 64), mask)
    with pytest.raises(ValueError, match="does not fit"):
        bw.attention_values(torch.ones(2, 2, 3, 64, 64), torch.ones(2, 2, 69, 8), mask)
