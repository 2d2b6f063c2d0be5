import math

import pytest
import torch
from attention_reference import (
    assert_all_close,
    dense_attention,
    heads,
    results_and_gradients,
    spread_blocks,
)

import blockwright as bw
from blockwright import masks

BY_HEAD = bw.Mask.stack(
    [masks.causal(70, block=32), masks.strided(70, 40, block=32)], along="heads"
)


def qkv(length=70, dtype=torch.float32):
    torch.manual_seed(0)
    return [heads(2, 2, length, 16, dtype) for _ in range(3)]


def learned(*shape):
    return torch.randn(shape, requires_grad=True)


def blocks_for(mask, *leading):
    return learned(*leading, mask.blocks_per_head, *mask.block)


def check(operands, mask, bias=None, **options):
    leaves = [t for t in (*operands, bias, options.get("alibi_slopes")) if t is not None]
    got = bw.attention(*operands, mask, bias=bias, return_lse=True, **options)
    dense = spread_blocks(bias, mask) if bias is not None and bias.dim() == 5 else bias
    expected = dense_attention(*operands, mask.to_dense(), bias=dense, **options)
    assert_all_close(
        results_and_gradients(got, leaves), results_and_gradients(expected, leaves), got[0].dtype
    )


@pytest.mark.parametrize("shape", [(2, 3), (1, 9), (2, 75), (2, 301)], ids=str)
def test_a_table_by_distance(shape):
    check(qkv(), masks.full(70, block=32), learned(*shape))


def test_a_table_of_one_column():
    """In float64, since its gradient is a sum of ten thousand terms that cancel."""
    table = torch.randn(2, 1, dtype=torch.float64, requires_grad=True)
    check(qkv(dtype=torch.float64), masks.full(70, block=32), table)


@pytest.mark.parametrize("leading", [(1, 1), (1, 2), (2, 2)], ids=str)
def test_values_for_the_present_blocks(leading):
    check(qkv(), BY_HEAD, blocks_for(BY_HEAD, *leading))


@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=str)
def test_slopes_learn(shape):
    check(qkv(), masks.causal(70), alibi_slopes=(torch.rand(shape) / 8).requires_grad_())


@pytest.mark.parametrize("queries", [1, 3, 21])
@pytest.mark.parametrize("is_table", [True, False])
def test_a_bias_with_every_other_option(queries, is_table):
    torch.manual_seed(0)
    mask = masks.sliding_window(120, 50, block=16)
    operands = heads(2, 4, queries, 16), heads(2, 2, 75, 16), heads(2, 2, 75, 8)
    options = {"q_offset": 61, "kv_offset": 9, "softcap": 2.0, "scale": 0.4}
    options |= {"key_mask": torch.rand(2, 75) > 0.2, "alibi_slopes": torch.rand(4).requires_grad_()}
    check(operands, mask, learned(4, 41) if is_table else blocks_for(mask, 1, 4), **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_bias_on_16_bit_operands(dtype):
    check(qkv(dtype=dtype), masks.causal(70), learned(2, 33))


def test_one_head_of_keys_is_shared_among_threads():
    torch.manual_seed(0)
    operands, mask = [heads(1, 1, 300, 16) for _ in range(3)], masks.causal(300)
    for bias in learned(1, 65), blocks_for(mask, 1, 1):
        check(operands, mask, bias, alibi_slopes=torch.full((1,), 0.01, requires_grad=True))


def test_a_bias_of_minus_infinity_hides_keys():
    operands, table = qkv(), torch.tensor([[0.0, -math.inf, -math.inf]], requires_grad=True)
    earlier = torch.ones(70, 70).tril(-1).bool()
    got = bw.attention(*operands, masks.full(70), bias=table)
    assert_all_close(
        results_and_gradients([got], operands),
        results_and_gradients(dense_attention(*operands, earlier)[:1], operands),
        torch.float32,
    )


def test_only_the_bias_may_learn():
    operands, table = [t.detach() for t in qkv()], learned(2, 9)
    mask = masks.causal(70)
    got = bw.attention(*operands, mask, bias=table)
    expected = dense_attention(*operands, mask.to_dense(), bias=table)[0]
    assert_all_close(*(results_and_gradients([y], [table]) for y in (got, expected)), torch.float32)


def test_opcheck():
    mask = masks.causal(70)
    for bias in None, learned(2, 9), blocks_for(mask, 1, 2):
        options = None, learned(2), None, None, None, 0.0, None, None, bias
        arguments = *qkv(), mask._index_tensors, *options
        torch.library.opcheck(torch.ops.blockwright.attention_biased.default, arguments)
