"""What only the GPU kernels have: shared tiles, split rows, wide offsets and the split gemm."""

import warnings

import conv_reference
import pytest
import torch
import triton.language as tl
from attention_reference import assert_all_close, dense_attention, heads, results_and_gradients
from hypothesis import HealthCheck, given, settings
from ops.test_attention import check, in_steps
from ops.test_values_and_gradients import restrided
from torch_references import dense_linear, with_gradients

import blockwright as bw
from blockwright.gpu import tuned
from blockwright.gpu.common import device, launch, tables
from blockwright.gpu.sparse import schedule, vendor
from blockwright.ops import devices, on_gpu
from blockwright.ops.conv import on_gpu as conv_on_gpu
from blockwright.tuning.choice import RULE, Choice

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_gpu_kernels")]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def started(monkeypatch):
    """The name and the number of programs of each kernel that is launched."""
    launches, start = [], launch.Launcher.start

    def record(self, programs, arguments, key=None):
        launches.append((self._kernel.__name__, programs))
        start(self, programs, arguments)  # with no key, so that every call comes here

    monkeypatch.setattr(launch.Launcher, "start", record)
    return launches


def check_layer(layout, dtype, rows=70, gated=False):
    x, bias = torch.randn(rows, layout.shape[1]).to(dtype), torch.randn(layout.shape[0]).to(dtype)
    values = layout.pack(torch.randn(layout.shape)).to(dtype)
    gate = torch.randint(3, (layout.nnz,)) / 2 if gated else None
    leaves = [t.requires_grad_() for t in (x, values, bias)]
    got, expected = (
        with_gradients(f(x, values, layout, bias, gate=gate), leaves)
        for f in (bw.linear, dense_linear)
    )
    assert_all_close(got, expected, dtype)


@DTYPES
@pytest.mark.parametrize("block", [(16, 16), (64, 64), (128, 128), (32, 64)], ids=str)
def test_wide_blocks_with_ragged_edges(block, dtype):
    layout = bw.patterns.random((2 * block[0] + 21, 2 * block[1] + 37), block, 0.6, seed=0)
    check_layer(layout, dtype, gated=dtype is not torch.bfloat16)


@pytest.mark.parametrize("block", [(16, 1), (1, 32), (3, 5), (48, 12)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "rows", "choice", "launches"),
    [
        (torch.float32, 5, RULE, 3),
        (torch.float32, 70, RULE, 0),
        (torch.float16, 70, Choice(tile="other"), 3),
    ],
    ids=["few rows", "the vendor's", "ours"],
)
def test_thin_blocks_by_either_route(block, dtype, rows, choice, launches, started):
    layout = bw.patterns.random((2 * block[0] + 21, 2 * block[1] + 37), block, 0.6, seed=0)
    with tuned.force_choice(choice):
        check_layer(layout, dtype, rows, gated=dtype is torch.float32)
    assert len(started) == launches


@pytest.mark.parametrize("how", ["reversed", "spread", "sliced", "negated"])
@pytest.mark.parametrize("ins", [64, 61])
def test_operands_are_laid_out_for_wide_loads_and_padding_is_never_used(how, ins):
    layout = bw.Layout(torch.ones(2, 2), 32, shape=(59, ins))
    values = layout.pack(torch.randn(layout.shape)).half()
    is_padding = layout.pack(torch.ones(layout.shape)) == 0
    x = restrided(torch.randn(3, 7, ins).half(), how).detach().requires_grad_()
    found, wanted = (
        with_gradients(function(x, weights.requires_grad_(), layout), (x, weights))
        for function, weights in (
            (bw.linear, values.masked_fill(is_padding, torch.nan)),
            (dense_linear, values),
        )
    )
    assert_all_close(found, wanted, x.dtype)


def test_the_vendors_route_warns_once_and_follows_the_weights():
    vendor.warn_of_thin_blocks.cache_clear()
    layout = bw.patterns.random((40, 24), (16, 1), 0.5, seed=0)
    layer, x = bw.nn.Linear(24, 40, layout, activation="relu"), torch.randn(2, 20, 24)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            layer.values.data.normal_()
            layer(x).sum().backward()
            wanted = dense_linear(x, layer.values, layout, layer.bias, activation="relu")
            assert_all_close([layer(x).mul_(1)], [wanted], x.dtype)
    assert ["too thin" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("block", [(16, 16), (16, 1), (64, 64)], ids=str)
def test_hubs_are_split_in_both_directions_within_one_launch(block, started):
    present = torch.zeros(640 // block[0], 640 // block[1], dtype=torch.bool)
    present[3], present[:, 1] = True, True
    layout = bw.Layout(present, block)
    check_layer(layout, torch.float32, rows=5)
    assert [name for name, _ in started] == ["forward", "forward", "sampled"]
    on_device = tables.tables_of(layout, torch.device("cpu"))
    for transposed in (False, True):
        longest = 512 // block[not transposed]
        assert schedule.plan_forward(layout, on_device, longest, transposed=transposed).slots == 2
    x, values = torch.randn(3, 640), layout.pack(torch.randn(640, 640))
    for _ in range(2):  # the second finds the counters as the first left them
        found, wanted = (f(x, values, layout, activation="silu") for f in (bw.linear, dense_linear))
        assert_all_close([found], [wanted], x.dtype)


def test_groups_of_rows_cover_them_all_and_a_long_batch_is_split(started):
    small = device.gpu_of(torch.empty(0))._replace(l2_bytes=3 * 2 * 64 * 640 * 4)
    with device.assume_gpu(small):
        check_layer(bw.Layout(torch.ones(1, 10), 64), torch.float32, rows=5 * 64 - 3)
    assert started[0] == ("forward", 5 * 2)


@pytest.mark.parametrize(
    "choice", [Choice(blocking="larger"), Choice(blocking="smaller"), Choice(tile="other")], ids=str
)
def test_the_tuners_other_tiles(choice):
    with tuned.force_choice(choice):
        check_layer(bw.patterns.random((128, 192), 64, 0.6, seed=0), torch.float16, rows=300)
        leaves = [heads(1, 1, 256, 16, torch.float16) for _ in "qkv"]
        check(leaves, bw.masks.sliding_window(256, 200, block=128))


@pytest.mark.parametrize("queries", [1, 5])
def test_decoding_splits_the_keys(queries, started):
    q, k, v = (
        heads(2, 1, length, size, torch.half).detach()
        for length, size in ((queries, 16), (800, 16), (800, 24))
    )
    key_mask = torch.arange(800) > torch.tensor([[-1], [500]])  # which leaves a part no key
    mask, options = bw.masks.causal(900), {"q_offset": 800 - queries, "key_mask": key_mask}
    found = bw.attention(q, k, v, mask, return_lse=True, **options)
    assert_all_close(found, dense_attention(q, k, v, mask.to_dense(), **options), q.dtype)
    assert started == [("attend", 2 * 3)]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("offset", "length"), [(0, 128), (32, 75), (20, 76)])
def test_full_blocks_that_the_tensors_cover_wholly_or_in_part(offset, length, padded):
    leaves = [heads(1, 1, length, 16, torch.half) for _ in "qkv"]
    key_mask = torch.arange(length) % 5 != 1 if padded else None
    mask = bw.masks.full(128, block=32)
    check(leaves, mask, key_mask=key_mask, q_offset=offset, kv_offset=offset)


@DTYPES
@pytest.mark.parametrize("block", [(16, 16), (48, 100)], ids=str)
def test_the_separate_steps_with_shared_keys_and_uneven_heads(block, dtype):
    allowed = torch.rand(1, 2, 70, 110) < 0.5
    allowed[0, 1, :50, 100:] = False
    mask = bw.Mask.from_dense(allowed, block=block)
    leaves = heads(1, 2, 70, 24, dtype), heads(1, 1, 110, 24, dtype), heads(1, 1, 110, 72, dtype)
    found, wanted = in_steps(*leaves, mask), dense_attention(*leaves, mask.to_dense())[0]
    assert_all_close(*(results_and_gradients([y], leaves) for y in (found, wanted)), dtype)


def test_offsets_are_wide_only_where_they_must_be(monkeypatch):
    sizes = (torch.empty(n, dtype=torch.half, device="meta") for n in (2**31 - 1, 2**31))
    assert [device.index_type(device.span(t)) for t in sizes] == [tl.int32, tl.int64]
    monkeypatch.setattr(device, "index_type", lambda *_: tl.int64)
    check_layer(bw.patterns.random((40, 40), 16, 0.7, seed=0), torch.float32, rows=3)
    check([heads(1, 1, 20, 16) for _ in "qkv"], bw.masks.causal(20))


@pytest.mark.parametrize(
    ("block", "dtype"),
    [
        ((16, 16), torch.float32),
        ((48, 100), torch.float16),
        ((128, 128), torch.float16),
        ((128, 128), torch.bfloat16),
    ],
    ids=str,
)
def test_attention_with_every_option_and_a_mask_for_each_head(block, dtype):
    allowed = torch.rand(2, 4, 150, 140) < 0.3
    allowed[0, 1, :100] = False
    leaves = heads(2, 4, 35, 24, dtype), heads(2, 2, 60, 24, dtype), heads(2, 2, 60, 40, dtype)
    options = {
        "key_mask": torch.rand(2, 60) < 0.8,
        "alibi_slopes": torch.rand(4) / 9,
        "softcap": 2.0,
    }
    check(leaves, bw.Mask.from_dense(allowed, block=block), q_offset=90, kv_offset=75, **options)


@pytest.mark.parametrize("shape", [(0, 2, 5, 5), (2, 2, 0, 5), (2, 2, 5, 0)])
def test_attention_on_nothing(shape):
    leaves = [heads(*shape[:2], length, 16) for length in (shape[2], shape[3], shape[3])]
    out = bw.attention(*leaves, bw.masks.full(*shape[2:]))
    assert not any(t.any() for t in (out, *torch.autograd.grad(out.sum(), leaves)))


def test_dropout_draws_as_the_cpu_does(monkeypatch):
    leaves, mask, results = [heads(2, 2, 40, 16) for _ in "qkv"], bw.masks.causal(40), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(results_and_gradients([bw.attention(*leaves, mask, dropout_p=0.4)], leaves))
        monkeypatch.setattr(devices, "is_on_gpu", lambda _: False)
    assert_all_close(*results, torch.float32)


@DTYPES
@pytest.mark.parametrize(("m", "n", "k"), [(1, 70, 1500), (64, 130, 33), (17, 5, 0)])
@pytest.mark.parametrize("choice", [Choice(), Choice(tile="other")], ids=["vendor", "ours"])
def test_dense_products(m, n, k, choice, dtype, started, monkeypatch):
    monkeypatch.setattr(on_gpu, "_matmuls", {})
    a, b = torch.randn(m, k).to(dtype).requires_grad_(), torch.randn(n, k).to(dtype).T
    with tuned.force_choice(choice):
        found = bw.matmul(a, b, alpha=0.5).mul_(1)
    assert_all_close([found], [a.double() @ b.double() / 2], dtype)
    assert [programs > 3 for _, programs in started] == [k > 1000] * (choice != RULE)


def test_tables_are_copied_once_whichever_way_a_call_goes(monkeypatch):
    layout, mask = bw.patterns.random((32, 48), 16, 0.5, seed=3), bw.masks.causal(17)
    x, values, q = torch.ones(2, 48), torch.ones(layout.nnz, 16, 16), heads(1, 1, 17, 16)
    with torch.no_grad():
        first = bw.linear(x, values, layout), bw.attention(q, q, q, mask)
    monkeypatch.setattr(tables.DeviceTables, "upload", None)
    second = (
        torch.compile(bw.linear, backend="eager")(x, values, layout),
        bw.attention(q, q, q, mask),
    )
    torch.testing.assert_close(first, second)


@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(conv_reference.convolutions([(16, 16), (16, 1), (3, 2)], most=3))
def test_convolutions(monkeypatch, case):
    monkeypatch.setattr(conv_on_gpu, "prefers_vendor", lambda *_: False)
    conv_reference.check(*case)


@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(conv_reference.convolutions([(16, 1), (3, 2)], most=3))
def test_convolutions_on_the_vendors_route(monkeypatch, case):
    monkeypatch.setattr(conv_on_gpu, "prefers_vendor", lambda *_: True)
    conv_reference.check(*case)
