"""What only the GPU kernels have: shared tiles, split rows, wide offsets and the split gemm."""

import conv_reference
import pytest
import torch
import triton
import triton.language as tl
from attention_reference import assert_all_close, heads, results_and_gradients
from hypothesis import HealthCheck, given, settings
from ops.test_attention import check
from torch_references import dense_linear, with_gradients
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import create_function_from_signature

import blockwright as bw
from blockwright.gpu import tuned
from blockwright.gpu.attention import launch as attention_launch
from blockwright.gpu.attention.backward import key_gradients, prepare_statistics, query_gradient
from blockwright.gpu.attention.forward import attend
from blockwright.gpu.common import launch
from blockwright.gpu.dense import gemm
from blockwright.gpu.sparse import forward, sampled, schedule
from blockwright.ops import devices
from blockwright.tuning.choice import Choice

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_gpu_kernels")]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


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
@pytest.mark.parametrize(
    "block", [(16, 16), (64, 64), (128, 128), (16, 1), (1, 32), (3, 5), (48, 12), (32, 64)], ids=str
)
def test_every_kind_of_block_with_ragged_edges(block, dtype):
    layout = bw.patterns.random((2 * block[0] + 21, 2 * block[1] + 37), block, 0.6, seed=0)
    check_layer(layout, dtype, gated=dtype is torch.float32)


@pytest.mark.parametrize("block", [(16, 16), (16, 1)], ids=str)
def test_hubs_are_split_in_both_directions(block):
    present = torch.zeros(640 // block[0], 640 // block[1], dtype=torch.bool)
    present[3], present[:, 1] = True, True
    layout = bw.Layout(present, block)
    check_layer(layout, torch.float32, rows=5)
    for transposed in (False, True):
        tasks = schedule.plan_forward(layout, torch.device("cpu"), transposed=transposed)
        assert (tasks.split_tiles, tasks.slots) == (1, 2)
    x, values = torch.randn(3, 640), layout.pack(torch.randn(640, 640))
    assert_all_close(
        *([f(x, values, layout, activation="silu")] for f in (bw.linear, dense_linear)), x.dtype
    )


def test_offsets_are_wide_only_where_they_must_be(monkeypatch):
    sizes = (torch.empty(n, dtype=torch.half, device="meta")[:1] for n in (2**31 - 1, 2**31))
    assert [launch.index_type(t) for t in sizes] == [tl.int32, tl.int64]
    monkeypatch.setattr(launch, "index_type", lambda *_: tl.int64)
    check_layer(bw.patterns.random((40, 40), 16, 0.7, seed=0), torch.float32, rows=3)
    check([heads(1, 1, 20, 16) for _ in "qkv"], bw.masks.causal(20))


@DTYPES
@pytest.mark.parametrize("block", [(16, 16), (48, 100), (128, 128)], ids=str)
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
def test_dense_products(m, n, k, choice, dtype, monkeypatch):
    started, start = [], launch.start
    monkeypatch.setattr(tuned, "dense_choice", lambda *_: choice)
    monkeypatch.setattr(
        launch, "start", lambda *given, **named: started.append(1) or start(*given, **named)
    )
    a, b = torch.randn(m, k).to(dtype).requires_grad_(), torch.randn(n, k).to(dtype).T
    assert_all_close([bw.matmul(a, b, alpha=0.5)], [a.double() @ b.double() / 2], dtype)
    assert len(started) == (0 if choice == Choice() else 1 + (k > 1000))


@pytest.mark.parametrize(
    "kernel",
    [
        *(attend, prepare_statistics, query_gradient, key_gradients, gemm.gemm, gemm.add_parts),
        *(forward.forward, forward.add_parts, sampled.sampled),
    ],
)
def test_a_real_launch_can_bind_the_parameters(kernel):
    """Its generated code reserves names, such as `options`, that the interpreter lets pass."""
    compiled = triton.JITFunction(kernel.fn)
    backend = triton.compiler.make_backend(GPUTarget("cuda", 90, 32))
    assert callable(create_function_from_signature(compiled.signature, compiled.params, backend))


def test_tables_are_copied_once_whichever_way_a_call_goes(monkeypatch):
    layout, mask = bw.patterns.random((32, 48), 16, 0.5, seed=3), bw.masks.causal(17)
    x, values, q = torch.ones(2, 48), torch.ones(layout.nnz, 16, 16), heads(1, 1, 17, 16)
    with torch.no_grad():
        first = bw.linear(x, values, layout), bw.attention(q, q, q, mask)
    for module in (schedule, attention_launch):
        monkeypatch.setattr(module, "copy_to_device", None)
    second = (
        torch.compile(bw.linear, backend="eager")(x, values, layout),
        bw.attention(q, q, q, mask),
    )
    torch.testing.assert_close(first, second)


@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(conv_reference.convolutions([(16, 16), (16, 1), (3, 2)], most=3))
def test_convolutions(case):
    conv_reference.check(*case)
