import copy
import io
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import blockwright as bw
from blockwright.optim import adamw


@pytest.fixture(params=["fused", "composed"])
def _both_routes(request, monkeypatch):
    monkeypatch.setattr(
        adamw, "_can_fuse", adamw._can_fuse if request.param == "fused" else lambda *_: False
    )
    monkeypatch.setattr(
        adamw, "_step_composed" if request.param == "fused" else "_step_fused", None
    )


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return bw.nn.Linear(23, 37, bw.patterns.random((37, 23), (7, 3), 0.5, seed=0))


def steps(optimizer, count, first=0, **options):
    for step in range(first, first + count):
        generator = torch.Generator().manual_seed(step)
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter.dtype)
        optimizer.step(**options)


@pytest.mark.usefixtures("_both_routes")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_adamw_is_pytorchs(layer, dtype):
    model = nn.Sequential(layer, nn.Linear(300, 301), nn.PReLU()).to(dtype)
    wide = copy.deepcopy(model).double()
    for make_optimizer, module in ((bw.optim.AdamW, model), (torch.optim.AdamW, wide)):
        steps(make_optimizer(module.parameters(), 0.01, (0.8, 0.9), 1e-3, 0.1), 5)
    assert_close(list(model.parameters()), [p.to(dtype) for p in wide.parameters()])


@pytest.mark.usefixtures("_both_routes")
def test_gates_freeze_blocks_and_rates_scale_them(layer):
    twin, count = copy.deepcopy(layer), layer.layout.nnz
    optimizers = [bw.optim.AdamW(module.parameters(), 0.1) for module in (layer, twin)]
    for optimizer in optimizers:
        steps(optimizer, 1)
    gate, rates = torch.arange(count) % 3, torch.rand(count)
    before, state = layer.values.detach().clone(), copy.deepcopy(optimizers[0].state[layer.values])
    steps(optimizers[0], 1, 1, gates={layer: gate}, rates={layer.values: rates})
    steps(optimizers[1], 1, 1)
    assert_close(
        layer.values, before + (twin.values - before) * (rates * (gate != 0))[:, None, None]
    )
    for name in ("exp_avg", "exp_avg_sq"):
        moved = optimizers[1].state[twin.values][name]
        assert_close(
            optimizers[0].state[layer.values][name],
            torch.where(gate[:, None, None] == 0, state[name], moved),
        )
    assert torch.equal(layer.values[gate == 0], before[gate == 0])


@pytest.mark.usefixtures("_both_routes")
def test_sigma_clipping_bounds_the_first_moment_alone():
    parameter = nn.Parameter(torch.zeros(3))
    parameter.grad = torch.tensor([10.0, -10, 0])
    (optimizer := bw.optim.AdamW([parameter], betas=(0.5, 0.99), clip_sigmas=2)).step()
    assert_close(optimizer.state[parameter]["exp_avg_sq"], torch.tensor([1.0, 1, 0]))
    assert_close(optimizer.state[parameter]["exp_avg"], torch.tensor([1.0, -1, 0]))


@pytest.mark.usefixtures("_both_routes")
def test_narrow_moments_still_decay():
    parameter = nn.Parameter(torch.zeros(2001))
    optimizer = bw.optim.AdamW([parameter], narrow_moments=True)
    for step in range(701):
        parameter.grad = torch.full_like(parameter, float(step == 0))
        optimizer.step()
    square = optimizer.state[parameter]["exp_avg_sq"]
    assert square.dtype is torch.bfloat16
    assert float(square.float().mean()) == pytest.approx(1e-3 * 0.999**700, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "make_optimizer",
    [
        bw.optim.AdamW,
        partial(bw.optim.AdamW, narrow_moments=True),
        bw.optim.Adafactor,
        bw.optim.MovingAverage,
    ],
)
def test_a_reloaded_run_continues_to_the_same_bits(layer, make_optimizer, dtype):
    optimizer = make_optimizer(layer.to(dtype).parameters())
    layer.values.detach().mul_(3)
    steps(optimizer, 3)
    torch.save((layer.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    other = bw.nn.Linear(23, 37, bw.patterns.dense((37, 23), 4), dtype=dtype)
    reloaded, stored = make_optimizer(other.parameters()), torch.load(io.BytesIO(file.getvalue()))
    other.load_state_dict(stored[0]), reloaded.load_state_dict(stored[1])
    steps(optimizer, 3, 3)
    steps(reloaded, 3, 3)
    assert_close(other.state_dict(), layer.state_dict(), rtol=0, atol=0)
    assert_close(reloaded.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize("is_sparse", [True, False])
def test_adafactor_is_factored_over_the_matrix(layer, is_sparse):
    layout = layer.layout if is_sparse else bw.patterns.dense((37, 23), 1)
    values = layer.values if is_sparse else nn.Parameter(torch.randn(37, 23))
    unpack = layout.unpack if is_sparse else torch.clone
    present, wanted = (
        layout.unpack(torch.ones(layout.nnz, *layout.block)).double(),
        unpack(values.detach()).double(),
    )
    optimizer, rows, cols = bw.optim.Adafactor([values], 0.1, 0.9, clip=0.99), 0, 0
    for step in range(1, 4):
        steps(optimizer, 1, step)
        grad, decay = unpack(values.grad).double(), 0.9 * (1 - 0.9 ** (step - 1)) / (1 - 0.9**step)
        rows = decay * rows + (1 - decay) * grad.square().sum(1, True) / present.sum(1, True)
        cols = decay * cols + (1 - decay) * grad.square().sum(0, True) / present.sum(0, True)
        update = (
            grad / (rows * cols / ((rows * present).nansum() / present.sum())).sqrt()
        ).nan_to_num()
        wanted -= 0.1 * update / max(1, (update.square().sum() / present.sum()).sqrt() / 0.99)
    assert_close(unpack(values.detach()), wanted.float())
    assert sum(t.numel() for t in optimizer.state[values].values() if torch.is_tensor(t)) == 37 + 23


@pytest.mark.parametrize(
    "make_optimizer", [bw.optim.AdamW, bw.optim.Adafactor, bw.optim.MovingAverage]
)
def test_state_follows_a_new_layout_or_fails_loudly(layer, make_optimizer):
    told, untold = make_optimizer(layer.parameters()), make_optimizer(layer.parameters())
    steps(told, 1), steps(untold, 1)
    bw.set_layout(layer, bw.patterns.random((37, 23), (7, 3), 0.8, seed=1), optimizers=[told])
    steps(told, 1)
    assert layer.values.isfinite().all()
    with pytest.raises(RuntimeError, match="another layout"):
        steps(untold, 1)


def test_the_average_skips_closed_gates_and_can_be_applied(layer):
    average, before = (
        bw.optim.MovingAverage(layer.parameters(), 0.75),
        layer.values.detach().clone(),
    )
    layer.values.detach().add_(4)
    average.step(gates={layer: (gate := torch.arange(len(before)) % 2)})
    with average.applied():
        assert_close(layer.values, before + gate[:, None, None])
    assert torch.equal(layer.values, before + 4)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_clipping_scales_or_skips(bad):
    a, b = nn.Parameter(torch.zeros(2).half()), nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([a, b], 1, momentum=0.5)
    a.grad, b.grad = torch.tensor([48_000, 0]).half(), torch.tensor([bad])
    assert not math.isfinite(bw.optim.clipped_step(optimizer, 5))
    assert (a.tolist(), len(optimizer.state)) == ([0, 0], 0)
    b.grad.fill_(64_000)
    assert bw.optim.clipped_step(optimizer, 5) == 80_000
    assert (a.tolist(), b.tolist()) == ([-3, 0], [-4])


def test_bad_arguments_are_named_and_change_nothing(layer):
    for options in ({"lr": -1}, {"betas": (0.9, 1)}, {"eps": math.nan}, {"clip_sigmas": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            bw.optim.AdamW(layer.parameters(), **options)
    optimizer = bw.optim.AdamW(layer.parameters())
    for gates, message in (
        ({layer: torch.ones(2)}, "has shape"),
        ({layer.bias: torch.ones(37)}, "sparse layer"),
    ):
        with pytest.raises(ValueError, match=message):
            steps(optimizer, 1, gates=gates)
    assert not optimizer.state


def test_a_pending_backward_pass_sees_that_the_weights_changed(layer):
    y = layer(torch.randn(2, 23, requires_grad=True))
    steps(bw.optim.AdamW(layer.parameters()), 1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_a_block_in_an_empty_row_leaves_adafactors_steps_alone():
    layer = bw.nn.Linear(4, 4, bw.Layout([[1, 0], [0, 0]], 2), bias=False)
    optimizer = bw.optim.Adafactor(layer.parameters(), 0.01)
    for step in range(101):
        if step == 100:
            bw.set_layout(layer, bw.Layout([[1, 0], [0, 1]], 2), optimizers=[optimizer])
        before, layer.values.grad = layer.values.detach().clone(), torch.ones_like(layer.values)
        optimizer.step()
    assert_close(before - layer.values, torch.full_like(before, 0.01))


def test_huge_gradients_are_clipped_and_what_would_be_ignored_is_refused():
    parameter = nn.Parameter(torch.zeros(4))
    parameter.grad, optimizer = torch.full((4,), 1e20), torch.optim.SGD([parameter], 1)
    assert bw.optim.clipped_step(optimizer, 2) == pytest.approx(2e20)
    assert_close(parameter.detach(), -torch.ones(4))
    with pytest.raises(ValueError, match="closure"):
        bw.optim.clipped_step(optimizer, 1, closure=lambda: 0)
    with pytest.raises(ValueError, match="maximize"):
        bw.optim.AdamW([{"params": [parameter], "maximize": True}]).step()


def test_adamw_sees_whatever_changes_between_steps():
    """A step like the last one skips most checks."""
    torch.manual_seed(0)
    ours, theirs = ([nn.Parameter(torch.ones(4, size)) for size in (3, 4, 50)] for _ in range(2))
    optimizers = bw.optim.AdamW(ours, 0.1), torch.optim.AdamW(theirs, 0.1)
    changes = {
        2: lambda ps, optimizer: optimizer.param_groups[0].update(lr=0.03),
        4: lambda ps, optimizer: setattr(ps[1], "grad", ps[1].grad.T.contiguous().T),
        7: lambda ps, optimizer: setattr(ps[0], "data", ps[0].data * 2),
        9: lambda ps, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
        12: lambda ps, optimizer: optimizer.state.clear(),
        15: lambda ps, optimizer: setattr(ps[2], "grad", None),
    }
    for step in range(19):
        grads = [torch.randn_like(p) for p in ours]
        for parameters, optimizer in zip((ours, theirs), optimizers, strict=True):
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = grad.clone()
            changes.get(step, lambda *_: None)(parameters, optimizer)
            optimizer.step()
        assert_close(ours, theirs)
