import copy
import weakref

import pytest
import torch
import transformers
from torch import nn

import blockwright as bw
from blockwright.prune import optimal_brain_surgeon, reordering, second_order, sensitivity
from blockwright.prune.allocation import allocate_blocks
from blockwright.prune.layers import find_layers
from blockwright.prune.runner import CalibrationRunner
from blockwright.prune.statistics import InputStatistics


def correlated(rows, features):
    mixing = torch.randn(features // 2, features, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, features // 2) @ mixing / 4 + 0.1 * torch.randn(rows, features)


def least_error(weight, hessian, kept):
    change = -weight * ~kept
    change[:, kept] -= torch.linalg.solve(hessian[kept][:, kept], hessian[kept] @ change.T).T
    return ((change @ hessian) * change).sum()


@pytest.mark.parametrize("block", [(4, 1), (3, 4)])
def test_the_surgeon_takes_the_cheapest_block_and_accounts_for_all_the_error(block):
    x, weight = correlated(200, 14).double(), torch.randn(7, 14).double()
    hessian = x.T @ x / 200
    for row, costs in enumerate(optimal_brain_surgeon.removal_costs(weight, hessian, block)):
        strip, names = weight[row * block[0] :][: block[0]], torch.arange(14) // block[1]
        left = set(range(len(costs)))
        for removed in costs.argsort().tolist():
            errors = {
                name: least_error(strip, hessian, torch.isin(names, torch.tensor([*left - {name}])))
                for name in left
            }
            assert removed == min(errors, key=errors.get)
            left.remove(removed)
        torch.testing.assert_close(costs.sum(), ((strip @ hessian) * strip).sum())


def test_a_wide_layer_is_cut_into_runs(monkeypatch):
    monkeypatch.setattr(optimal_brain_surgeon, "_MAX_WORK", 2 * 40 * 15**2)
    weight = torch.randn(32, 40)
    costs = optimal_brain_surgeon.removal_costs(weight, torch.eye(40), (16, 1))
    torch.testing.assert_close(costs, weight.square().unflatten(0, (2, 16)).sum(1))


def test_weighted_statistics_match_float64():
    x, weights, residual = torch.randn(90, 5) + 100, torch.rand(90), torch.randn(90, 3) + 1
    statistics = InputStatistics(5, torch.float32, x.device)
    for parts in zip(x.split(40), weights.split(40), residual.split(40), strict=True):
        statistics.add(*parts)
    both = torch.cat([residual, x], 1).double()
    expected = both.T.cov(correction=0, aweights=weights.double()).float()
    torch.testing.assert_close(
        statistics.second_moment(centred=True), expected[3:, 3:], atol=1e-4, rtol=0
    )
    torch.testing.assert_close(
        statistics.residual(centred=True)[1], expected[:3, 3:], atol=1e-4, rtol=0
    )


def test_the_cheapest_blocks_go_and_no_layer_empties():
    costs = {"a": torch.arange(10.0) + 5, "b": torch.arange(5.0), "c": torch.full((2,), -1.0)}
    kept = allocate_blocks({"a": 100, "b": 100, "c": 100, "d": 10}, costs, 0.5)
    assert kept == {"a": 100, "b": 45, "c": 5, "d": 5}


def test_it_beats_least_squares_at_the_same_total():
    model = nn.Sequential(
        nn.Linear(32, 64),
        nn.GELU(),
        nn.Linear(64, 64),
        nn.Tanh(),
        nn.Linear(64, 32),
        nn.Linear(32, 4),
    )
    batches, unseen, errors = correlated(2000, 32).split(250), correlated(500, 32), {}
    for options in ({"method": "least_squares"}, {"uniform": True}, {}):
        pruned = bw.sparsify(copy.deepcopy(model), 0.7, calibration=batches, **options)
        layers = [layer for layer in bw.sparsity_report(pruned).layers if layer.block]
        assert sum(layer.kept_weights for layer in layers) / 8192 == pytest.approx(0.3, abs=0.005)
        spread = max(abs(layer.sparsity - 0.7) for layer in layers)
        assert (spread < 0.01) == bool(options)
        errors[len(errors)] = (pruned(unseen) - model(unseen)).square().mean()
    assert max(errors[1], errors[2]) < 0.5 * errors[0]


def test_a_branch_that_hardly_matters_loses_more():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.loud(x) + 0.01 * self.quiet(x)

    model = bw.sparsify(Branches(), 0.5, calibration=[torch.randn(500, 32)], include="*")
    assert model.loud.layout.density > 0.9 > 0.1 > model.quiet.layout.density


def llama(layers=3):
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config).eval()


def test_only_hidden_units_are_reordered_and_that_changes_nothing():
    model, ids = llama(1), torch.randint(50, (4, 20))
    layers = {names[0]: layer for layer, names in find_layers(model).items()}
    measured = sensitivity.measure_sensitivity(
        CalibrationRunner(model, [ids]), layers, lambda: None
    )
    mlp = "model.layers.0.mlp"
    assert reordering.find_hidden_units(CalibrationRunner(model, [ids]), layers, measured) == [
        ([f"{mlp}.gate_proj", f"{mlp}.up_proj"], f"{mlp}.down_proj")
    ]
    pruned = bw.sparsify(copy.deepcopy(model), 1e-9, calibration=[ids])
    assert not torch.allclose(
        pruned.get_submodule(mlp).up_proj.weight.to_dense(), layers[f"{mlp}.up_proj"].weight
    )
    torch.testing.assert_close(pruned(ids).logits, model(ids).logits)


def test_units_that_use_the_same_inputs_come_to_share_blocks():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16))
    with torch.no_grad():
        model[0].weight.copy_(
            torch.randn(32, 32).sign() * (torch.arange(32) % 2 == torch.arange(32)[:, None] % 2)
        )
    x = torch.randn(2000, 32)
    pruned = bw.sparsify(copy.deepcopy(model), 0.5, calibration=[x], include="*", uniform=True)
    kept = pruned[0].weight.to_dense()
    assert (kept.abs() > 0.9).sum() == 512


def test_one_layers_statistics_are_held_and_the_work_grows_with_the_depth(monkeypatch):
    alive, most, calls = weakref.WeakSet(), [0], []

    def counted(*arguments):
        alive.add(statistics := InputStatistics(*arguments))
        most[0] = max(most[0], len(alive))
        return statistics

    monkeypatch.setattr("blockwright.prune.calibration.InputStatistics", counted)
    model = llama(6)
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    bw.sparsify(model, 0.5, calibration=[torch.randint(50, (4, 20))] * 2, include="*.self_attn")
    assert most[0] <= 4 + 1
    assert len(calls) < 35  # running from the start each time would make 70


def test_a_model_without_gradients_gets_equal_shares():
    class Opaque(nn.Sequential):
        def forward(self, x):
            return super().forward(x).numpy()

    model = Opaque(nn.Linear(16, 32), nn.Linear(32, 32))
    bw.sparsify(model, 0.5, calibration=[torch.randn(99, 16)], include="*")
    assert [layer.layout.density for layer in model] == [0.5, 0.5]


def test_an_interruption_part_way_leaves_the_model_as_it_was(monkeypatch):
    model, ids, fitted = llama(), torch.randint(50, (4, 20)), second_order.refit_layer
    modules, expected = list(model.modules()), model(ids).logits

    def failing(name, *rest):
        if "layers.2" in name:
            raise KeyboardInterrupt
        return fitted(name, *rest)

    monkeypatch.setattr(second_order, "refit_layer", failing)
    with pytest.raises(KeyboardInterrupt):
        bw.sparsify(model, 0.5, calibration=[ids])
    assert list(model.modules()) == modules
    assert not any("forward" in vars(module) or module._forward_hooks for module in modules)
    assert torch.equal(model(ids).logits, expected)
    assert all(parameter.grad is None for parameter in model.parameters())
