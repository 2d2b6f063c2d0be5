import copy
import json

import pytest
import torch
import torch.nn.functional as F
from expert_models import EXPERTS, make_mixture
from generating_models import TEXTS, save_generator
from prune.helpers import notes
from torch import nn

import blockwright as bw

ONLY_EXPERTS = {"include": "*.experts"}


def draw_batches(count=4):
    return [torch.randint(3, 20, (4, 40)) for _ in range(count)]


def with_pruned_weights(source, pruned):
    """transformers' own model, with zeros for the absent blocks."""
    dense = copy.deepcopy(source)
    for name, experts in pruned.named_modules():
        if isinstance(experts, bw.nn.Experts):
            dense.get_submodule(name).gate_up_proj.data = experts.up.to_weight()[0].detach()
            dense.get_submodule(name).down_proj.data = experts.down.to_weight()[0].detach()
    return dense


@pytest.mark.parametrize("name", EXPERTS)
def test_pruned_experts_compute_what_transformers_does_with_their_weights(name, tmp_path):
    source, ids = make_mixture(name), torch.randint(3, 99, (2, 13))
    pruned = bw.sparsify(copy.deepcopy(source), 0.5, calibration=draw_batches(), **ONLY_EXPERTS)
    wanted = with_pruned_weights(source, pruned)(ids).logits
    torch.testing.assert_close(pruned(ids).logits, wanted, rtol=1e-4, atol=1e-4)
    bw.save(pruned, path := tmp_path / "model.safetensors")
    assert torch.equal(bw.load(path, model=make_mixture(name))(ids).logits, pruned(ids).logits)


def test_the_report_counts_the_whole_model():
    model = make_mixture(hidden_size=64, intermediate_size=128)
    before = sum(p.numel() for p in model.parameters())
    assert bw.sparsity_report(model).model_sparsity == 0
    report = bw.sparsity_report(bw.sparsify(model, 0.8))
    gone = 1 - sum(p.numel() for p in model.parameters()) / before
    assert (report.model_weights, report.model_sparsity) == (before, pytest.approx(gone))
    assert gone > 0.7
    assert f"{gone:.1%} of the model's {before:,}" in str(report)
    dense = {row.name: row.note for row in report.other_parameters}
    assert dense["model.embed_tokens.weight"] == "lookup table"
    assert dense["model.layers.0.mlp.gate.weight"] == "router"


def test_calibration_beats_magnitude():
    source, batches, (ids,) = make_mixture(), draw_batches(8), draw_batches(1)
    errors = []
    for method in "magnitude", "least_squares", "second_order":
        options = {"calibration": batches, "method": method, **ONLY_EXPERTS}
        pruned = bw.sparsify(copy.deepcopy(source), 0.5, **options)
        errors.append(F.mse_loss(pruned(ids).logits, source(ids).logits))
    assert max(errors[1:]) < errors[0]


def make_split_mixture():
    """Expert 0 gets tokens that use the first inputs, 1 those that use the last, and 2 none."""
    layer = bw.nn.MixtureOfExperts(32, 16, 3, top_k=1)
    layer.router.weight.data = torch.tensor([[1.0, 0], [0, 1], [-1, -1]]).repeat_interleave(16, 1)
    halves = torch.block_diag(torch.rand(200, 16), torch.rand(200, 16))
    return nn.Sequential(layer), halves


@pytest.mark.parametrize("method", ["least_squares", "second_order"])
def test_each_expert_keeps_what_its_own_tokens_need(method):
    model, x = make_split_mixture()
    bw.sparsify(model, 0.5, calibration=[x], method=method, uniform=True)
    used_inputs = model[0].experts.up.to_weight()[0].any(1)
    assert used_inputs[:2].tolist() == torch.eye(2).repeat_interleave(16, 1).bool().tolist()
    assert notes(model)["0.router"] == "router"
    assert "1 that no token chose was pruned by magnitude" in notes(model)["0.experts.up"]


def test_an_unused_expert_can_be_dropped():
    model, x = make_split_mixture()
    wanted = model(x)
    with pytest.raises(ValueError, match="needs calibration"):
        bw.sparsify(model, 0, drop_unused_experts=True)
    bw.sparsify(model, 0, calibration=[x], drop_unused_experts=True)
    assert model[0].experts.up.layout.density == pytest.approx(2 / 3)
    torch.testing.assert_close(model(x), wanted, rtol=1e-3, atol=1e-4)
    assert not model(-x).any()


def test_experts_are_pruned_gradually():
    model, x = make_split_mixture()
    pruner = bw.prune.GradualPruner(model, 0.6, steps=6, every=2)
    optimizer = bw.optim.AdamW(model.parameters())
    for _ in range(8):
        optimizer.zero_grad()
        F.mse_loss(model(x), x).backward()
        optimizer.step()
        pruner.step(optimizer)
    kept = sum(layer.values.numel() for layer in (model[0].experts.up, model[0].experts.down))
    assert kept / (3 * 3 * 32 * 16) == pytest.approx(0.4, abs=0.01)
    assert model[0].experts.up.to_weight()[0].flatten(1).any(1).all()


def test_learned_gates_leave_the_experts_alone():
    model = make_mixture()
    bw.prune.HardConcreteGates(model)
    assert "model.layers.0.mlp.experts.down_proj" in model.state_dict()


@pytest.mark.slow
def test_the_command_predicts_prunes_and_reports_them(command, tmp_path):
    name, data = "MixtralForCausalLM", tmp_path / "data.txt"
    folder = save_generator(tmp_path / "model", name, **EXPERTS[name])
    data.write_text("\n".join(TEXTS))
    rows = json.loads(command("prune", folder, "--dry-run", "--json")[1])["predictions"]
    assert min(row["sparse_bytes"] / row["dense_bytes"] for row in rows) < 0.5
    options = "--data", data, "--sparsity", "0.5", "--recover", "2s", "-o", tmp_path / "out"
    status, out, err = command("prune", folder, *options)
    assert (status, "of all its weights" in out, "lookup table" in out) == (0, True, True), err
    assert isinstance(bw.load(tmp_path / "out").model.layers[0].mlp.experts, bw.nn.Experts)
    assert command("export", tmp_path / "out", "-o", tmp_path / "out.bwx")[0] == 0
