"""What only a real GPU can show."""

import copy

import pytest
import torch
from programs import exported
from torch import nn

import blockwright as bw

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]


@pytest.fixture
def model():
    torch.manual_seed(0)
    layers = nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256), nn.Linear(256, 4)
    return bw.sparsify(nn.Sequential(*layers), 0.75, block=32)


def step(model, x, mask=bw.masks.causal(64)):  # noqa: B008 (a mask is immutable)
    hidden = model[:3](x).view(1, 64, 4, 64).transpose(1, 2)
    out = bw.attention(hidden, hidden, hidden, mask)
    return out, *torch.autograd.grad(out.float().square().sum(), list(model[:3].parameters()))


def test_a_model_moves_trains_autocasts_and_compiles(model):
    x, moved = torch.randn(64, 256), copy.deepcopy(model).cuda()
    torch.testing.assert_close(
        step(moved, x.cuda()), step(model, x), check_device=False, atol=1e-3, rtol=1e-3
    )
    with torch.autocast("cuda", torch.bfloat16):
        assert moved[0](x.cuda()).dtype is torch.bfloat16
    torch.testing.assert_close(torch.compile(moved, fullgraph=True)(x.cuda()), moved(x.cuda()))
    pruner, optimizer = (
        bw.prune.GradualPruner(moved, 0.9, steps=2),
        torch.optim.AdamW(moved.parameters()),
    )
    for _ in range(3):
        moved(x.cuda()).sum().backward()
        optimizer.step()
        pruner.step(optimizer)
    assert pruner.sparsity == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_warm_step_never_waits_and_can_be_captured_on_another_stream(model, autocasts):
    model, x, side = model.cuda(), torch.randn(64, 256, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.autocast("cuda", enabled=autocasts, cache_enabled=False):
        with torch.cuda.stream(side):
            step(model, x)
            torch.cuda.set_sync_debug_mode("error")
            try:
                step(model, x)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step(model, x)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(captured, step(model, x))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_a_device_that_is_not_the_current_one(model):
    x = torch.randn(64, 256)
    torch.testing.assert_close(
        model(x), model.to("cuda:1")(x.to("cuda:1")).cpu(), atol=1e-4, rtol=1e-4
    )


def test_offsets_past_32_bits():
    layout = bw.patterns.random((64, 4096), 64, 0.1, seed=0)
    x = torch.ones(2**19 + 64, 4096, dtype=torch.half, device="cuda")
    x[-1] = 2
    y = bw.linear(x, x.new_ones(layout.nnz, 64, 64), layout)
    assert y[-2:, 0].tolist() == [64 * layout.nnz, 128 * layout.nnz]


def test_a_program_replays_as_a_graph(model, tmp_path):
    program = exported(tmp_path, model, torch.randn(4, 256))
    module = bw.to_module(program, cuda_graphs=True).cuda()
    for x in (torch.randn(rows, 256) for rows in (3, 9, 3, 9, 3)):
        found = module(x.cuda())["output_0"].cpu()
        torch.testing.assert_close(
            found, torch.tensor(program(x)["output_0"]), atol=1e-4, rtol=1e-4
        )
