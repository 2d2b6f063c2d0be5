from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import processes
import pytest
import torch
from torch.autograd import forward_ad, gradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from torch_references import dense_linear, with_gradients

import blockwright as bw
from blockwright.bench.kernels.overheads import large_layer_peak_bytes
from blockwright.jit import kernel
from blockwright.ops import library, machine


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("extras", [False, True])
def test_opcheck(case, dtype, extras):
    shapes = (5, 10), (10, 6), (7, 6)
    x, values, bias, gate, dy, a, b = (
        tensor.detach().to(dtype).requires_grad_()
        for tensor in (case.x, case.values, case.bias, case.gate, *map(torch.randn, shapes))
    )
    bias, activation, gate = (bias, "gelu", gate) if extras else (None, None, None)
    layout, indices = case.layout, case.layout._index_tensors
    for operator, arguments in (
        (library.linear, (x, values, *indices, layout.shape, bias, activation, gate)),
        (library.transposed_linear, (dy, values, *indices, layout.shape, gate)),
        (library.sampled_matmul, (a, b, *indices, layout.block, gate)),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def block_of_both(x, values, bias, gate, layout):
    y = bw.linear(x, values, layout, bias, activation="gelu", gate=gate)
    return bw.sampled_matmul(y.flatten(0, 1).T, x.flatten(0, 1).T, layout)


def block_of_both_dense(x, values, bias, gate, layout):
    y = dense_linear(x, values, layout, bias, activation="gelu", gate=gate)
    return layout.pack(y.flatten(0, 1).T @ x.flatten(0, 1).double())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: torch.compile(f, fullgraph=True),
        lambda f: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager"),
        lambda f: lambda *args: checkpoint(f, *args, use_reentrant=False),
    ],
    ids=["inductor", "dynamic", "checkpoint"],
)
def test_compiling_and_checkpointing_keep_values_and_gradients(case, wrap):
    leaves = case.x, case.values, case.bias, case.gate
    result = with_gradients(wrap(block_of_both)(*leaves, case.layout), leaves)
    assert_close(result, with_gradients(block_of_both_dense(*leaves, case.layout), leaves))


def test_new_patterns_recompile_at_most_once():
    graphs = []
    compiled = torch.compile(
        lambda x, values, layout: bw.linear(x, values, layout),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    for seed in range(12):
        layout = bw.patterns.random((32, 32), (16, 1), 0.2 + seed / 20, seed=seed)
        x, values = torch.randn(4, 32), layout.pack(torch.randn(32, 32))
        assert_close(compiled(x, values, layout), dense_linear(x, values, layout).float())
    assert len(graphs) == 2


def test_new_patterns_and_batch_sizes_compile_few_kernels():
    before = len(kernel.load_seconds())
    for rows in range(1, 70):
        layout = bw.patterns.random((16 * (rows % 5 + 1), rows), (16, 1), 0.5, seed=rows)
        values = torch.randn(layout.nnz, 16, 1, requires_grad=True)
        bw.linear(torch.randn(rows, rows, requires_grad=True), values, layout).sum().backward()
    assert len(kernel.load_seconds()) - before <= 10


@pytest.mark.parametrize("strict", [False, True])
def test_export_records_one_fused_operator(case, strict, tmp_path):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.values, self.layout = torch.nn.Parameter(case.values.detach()), case.layout

        def forward(self, x):
            return bw.linear(x, self.values, self.layout, activation="silu")

    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(
        Layer(), (case.x.detach(),), dynamic_shapes=[batch], strict=strict
    )
    assert [n.target for n in program.graph.nodes if n.op == "call_function"] == [library.linear]
    torch.export.save(program, tmp_path / "layer.pt2")
    x = torch.randn(9, 3, 7, dtype=torch.float64)
    expected = dense_linear(x, case.values, case.layout, activation="silu")
    assert_close(torch.export.load(tmp_path / "layer.pt2").module()(x), expected)
    assert_close(Layer()(x), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_rounds_the_operands_and_returns_fp32_gradients(case, dtype, compiled):
    x, values, bias = leaves = [
        t.detach().float().requires_grad_() for t in (case.x, case.values, case.bias)
    ]
    linear = (
        torch.compile(bw.linear, backend="aot_eager", fullgraph=True) if compiled else bw.linear
    )
    with torch.autocast("cpu", dtype):
        y = linear(x, values, case.layout, bias)
        assert bw.sampled_matmul(torch.ones(10, 2), torch.ones(7, 2), case.layout).dtype == dtype
        assert bw.linear(case.x, case.values, case.layout).dtype == torch.float64
    expected = dense_linear(x.to(dtype), values.to(dtype), case.layout, bias.to(dtype)).to(dtype)
    assert_close(with_gradients(y, leaves), with_gradients(expected, leaves))


def test_forward_mode_and_function_transforms(case):
    leaves = case.x, case.values, case.bias, case.gate
    assert gradcheck(
        lambda *args: block_of_both(*args, case.layout),
        leaves,
        fast_mode=True,
        check_forward_ad=True,
    )

    def per_sample_gradients(linear):
        def loss(values, x):
            return linear(x, values, case.layout, case.bias, gate=case.gate).square().sum()

        return torch.vmap(torch.func.grad(loss, (0, 1)), (None, 0))(case.values, case.x)

    assert_close(per_sample_gradients(bw.linear), per_sample_gradients(dense_linear))


def test_meta_tensors_and_inference_mode(case):
    meta = bw.linear(case.x.to("meta"), case.values.to("meta"), case.layout)
    assert (meta.shape, meta.device.type) == ((2, 3, 10), "meta")
    with torch.inference_mode():
        y = bw.linear(case.x + 0, case.values, case.layout)
    assert_close(y, dense_linear(case.x, case.values, case.layout))


def test_the_profiler_sees_the_operator(case):
    with torch.profiler.profile() as profile:
        bw.linear(case.x, case.values, case.layout)
    assert "blockwright::linear" in {event.name for event in profile.events()}


@pytest.fixture
def threaded():
    """A product large enough to use every thread, its input, and its result."""
    layout = bw.patterns.random((512, 512), (16, 1), 0.5, seed=0)
    values, x = layout.pack(torch.randn(512, 512)), torch.randn(40, 512)
    assert machine.torch_pool() is not None
    return lambda x: bw.linear(x, values, layout), x, bw.linear(x, values, layout)


def test_several_python_threads(threaded):
    product, x, expected = threaded
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: product(x * 2**i) / 2**i, list(range(10)) * 8))
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("threads", [1, 2])
def test_dataloader_workers(threaded, threads):
    product, x, expected = threaded
    loader = DataLoader(
        [x] * 4,
        batch_size=None,
        num_workers=2,
        collate_fn=lambda x: product(x).numpy(),
        worker_init_fn=lambda _: torch.set_num_threads(threads),
        multiprocessing_context="fork",
        timeout=120,
    )
    assert_close([torch.as_tensor(y) for y in loader], [expected] * 4)


def test_a_fork_that_comes_before_the_import():
    out, _ = processes.run(
        """
        import os, signal
        import numpy as np
        import torch

        torch.set_num_threads(2)
        torch.ones(1 << 22).exp()
        if os.fork() == 0:
            signal.alarm(120)
            import blockwright as bw

            layout = bw.patterns.dense((512, 512), (16, 1))
            shapes = (64, 512), (layout.nnz, 16, 1)
            x, values = (torch.from_numpy(np.ones(shape, "f")) for shape in shapes)
            print(bw.linear(x, values, layout).numpy().mean(), flush=True)
            os._exit(0)
        os.wait()
        """
    )
    assert out == "512.0\n"


def test_a_huge_layer_trains_in_little_memory():
    assert large_layer_peak_bytes() < 1.5e9


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_checkpointing_may_recompute_by_another_route(case, watched):
    def during(name):
        return FlopCounterMode(display=False) if name == watched else nullcontext()

    leaves = case.x, case.values, case.bias, case.gate
    expected = torch.autograd.grad(block_of_both_dense(*leaves, case.layout).sum(), leaves)
    with during("forward"):
        y = checkpoint(block_of_both, *leaves, case.layout, use_reentrant=False)
    with during("backward"):
        assert_close(torch.autograd.grad(y.sum(), leaves), expected)


def test_an_exported_graph_refuses_tangents_rather_than_drop_them(case):
    x = case.x.detach()
    graph = torch.export.export(bw.nn.Linear(7, 10, case.layout).double(), (x,)).module()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(graph, (x,), (x,))
    with forward_ad.dual_level():
        graph(x)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            graph(forward_ad.make_dual(x, x))


def test_transforms_refuse_what_a_plain_call_does(case):
    def layer(x, bias=None):
        return bw.linear(x, case.values, case.layout, bias)

    with pytest.raises(ValueError, match=r"x has shape \(\)"):
        torch.vmap(layer)(case.x[0, 0])
    with pytest.raises(TypeError, match="bias has dtype"):
        torch.vmap(layer)(case.x, bias=case.bias.long())
    with torch.autocast("cpu"):
        mixed = torch.vmap(bw.nn.Linear(7, 10, case.layout))(case.x.float())
    assert mixed.dtype == torch.bfloat16


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_second_derivatives_in_every_pair_of_modes(case, outer, inner):
    def second_derivative(block):
        def of(t):
            leaves = case.x, case.values, case.bias, case.gate
            scaled = (leaf.detach() * scale for leaf, scale in zip(leaves, t.sin(), strict=True))
            return block(*scaled, case.layout)

        return outer(inner(of))(torch.arange(1.0, 5.0, dtype=torch.float64))

    assert_close(second_derivative(block_of_both), second_derivative(block_of_both_dense))
