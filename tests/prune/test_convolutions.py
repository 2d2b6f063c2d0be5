import copy

import pytest
import torch
import torch.nn.functional as F
from prune.helpers import notes
from torch import nn

import blockwright as bw
from blockwright.prune import GradualPruner, HardConcreteGates, Regrower

TRUTH = bw.patterns.random((32, 12), (16, 1), 0.25, seed=0)
EVERY_LAYER = {"include": "*"}


def train(model, steps, after=lambda optimizer: None, gates=None):
    """Towards a convolution with only the blocks of TRUTH."""
    teacher = bw.nn.Conv2d(12, 32, 3, TRUTH, padding=1).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if gates is not None:
        optimizer.add_param_group({"params": list(gates.parameters()), "lr": 0.1})
    for _ in range(steps):
        x = torch.randn(4, 12, 5, 5)
        optimizer.zero_grad()
        penalty = 0 if gates is None else 0.03 * gates.expected_density()
        (F.mse_loss(model(x), teacher(x)) + penalty).backward()
        optimizer.step()
        after(optimizer)


def count_true_blocks(layout):
    return (layout.to_mask() & TRUTH.to_mask()).sum()


def test_a_gate_scales_each_block_and_gets_a_gradient():
    conv = bw.nn.Conv2d(12, 32, 3, TRUTH, dtype=torch.float64)
    x, gate = torch.randn(2, 12, 5, 5).double(), torch.randn(TRUTH.nnz).double()
    gate[1] = 0
    factors = TRUTH.unpack(gate.requires_grad_()[:, None, None].expand(-1, 16, 1))
    wanted = F.conv2d(x, conv.to_dense().weight * factors[..., None, None], conv.bias)
    found, wanted = (
        (y, torch.autograd.grad(y.sin().sum(), gate)) for y in (conv(x, gate=gate), wanted)
    )
    torch.testing.assert_close(found, wanted)
    conv.values.detach()[1] = torch.nan
    torch.testing.assert_close(conv(x, gate=gate), wanted[0])


def test_gradual_pruning_finds_the_blocks_that_matter():
    model = nn.Sequential(nn.Conv2d(12, 32, 3, padding=1))
    train(model, 70, GradualPruner(model, 0.75, start=20, steps=40, every=5, **EVERY_LAYER).step)
    assert model[0].layout == TRUTH


def test_regrowth_finds_them_too():
    start = bw.patterns.random((32, 12), (16, 1), 0.25, seed=1)
    model = nn.Sequential(bw.nn.Conv2d(12, 32, 3, start, padding=1))
    train(model, 200, Regrower(model, steps=190, every=10, fraction=0.5).step)
    assert count_true_blocks(start) == 2
    assert count_true_blocks(model[0].layout) >= 5  # of 6: late moves round to no blocks


def test_and_so_do_learned_gates():
    model = nn.Sequential(nn.Conv2d(12, 32, 3, padding=1))
    gates = HardConcreteGates(model, **EVERY_LAYER)
    train(model, 400, gates=gates)
    gates.finish()
    assert model[0].layout == TRUTH


def test_the_second_order_method_shares_out_the_weights_and_beats_the_others():
    layers = [
        nn.Conv2d(16, 32, 3, padding=1),
        nn.Conv2d(32, 32, 1),
        nn.ConvTranspose2d(32, 16, 2, 2),
    ]
    dense = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])
    mixing = torch.randn(16, 16, 1, 1) * torch.logspace(0, -2, 16)[:, None, None]
    *batches, x = (F.conv2d(torch.randn(8, 16, 9, 9), mixing) for _ in range(5))
    errors = []
    for method in "magnitude", "least_squares", "second_order":
        model = copy.deepcopy(dense)
        bw.sparsify(model, 0.7, calibration=batches, method=method, **EVERY_LAYER)
        errors.append(F.mse_loss(model(x), dense(x)).item())
    assert errors == sorted(errors, reverse=True)
    report = bw.sparsity_report(model)
    assert report.sparsity == pytest.approx(0.7, abs=0.02)
    assert len({round(layer.sparsity, 1) for layer in report.layers}) > 1
    assert all("patches" in note for note in notes(model).values())


def test_dense_linear_layers_beside_sparse_convolutions_are_pruned_too():
    model = nn.Sequential(bw.nn.Conv2d(12, 32, 3, TRUTH), nn.Flatten(), nn.Linear(32, 16))
    GradualPruner(model, 0.8, steps=5, **EVERY_LAYER)
    assert isinstance(model[2], bw.nn.Linear)
