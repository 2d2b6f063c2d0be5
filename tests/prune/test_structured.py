"""Removing heads and neurons, against the whole model with those units read as zero."""

import copy
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open
from torch import nn

import blockwright as bw
from blockwright.nn.io import checkpoint
from blockwright.prune.allocation import allocate_units
from blockwright.prune.branches import find_branches, narrow_branch
from blockwright.prune.mixed_precision import MixedPrecisionAdamW, make_adamw, make_working_copy
from blockwright.prune.step_size import NoiseLimitedRate
from blockwright.prune.unit_removal import keep_cheapest

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64}
SIZES |= {"num_hidden_layers": 2, "vocab_size": 50, "initializer_range": 0.3, "pad_token_id": 0}
OWN_SIZES = {"DistilBertModel": {"hidden_dim": 64}, "LlamaModel": {"num_key_value_heads": 2}}
WHOLE = 32


def make(name="BertForTokenClassification"):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**SIZES | OWN_SIZES.get(name, {}))).eval()


def batches(count, seed=0):
    ids = torch.randint(2, 50, (count, 8, 12), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in ids]


def branches_of(model):
    return find_branches(model, partial(model, **batches(1)[0]))


@torch.no_grad()
def error(model, dense):
    (batch,) = batches(1, seed=9)
    return float((model(**batch)[0] - dense(**batch)[0]).square().mean())


@pytest.mark.parametrize(
    ("name", "units"),
    [
        ("BertModel", [8, 1]),
        ("DistilBertModel", [8, 1]),
        ("RobertaModel", [8, 1]),
        ("ElectraModel", [8, 1]),
        ("ModernBertModel", [8, 1]),
        ("MPNetModel", [WHOLE, 1]),  # its heads share one table of position biases
        ("LlamaModel", [1]),  # its heads share keys
    ],
)
def test_a_narrowed_model_equals_one_that_ignores_those_units(name, units):
    model = make(name)
    before, branches = copy.deepcopy(model), branches_of(model)
    assert [branch.unit for branch in branches] == 2 * units
    assert error(model, before) == 0
    for number, branch in enumerate(branches):
        count = branch.count_units(model)
        kept = torch.randperm(count)[: count * 3 // 4 if number else 0]
        reader, channels = before.get_submodule(branch.reader), branch.channels_of(kept)
        narrow_branch(model, branch, kept, reader.weight[:, channels], reader.bias)
        mask = torch.zeros(reader.in_features).index_fill(0, channels, 1)
        reader.weight.data *= mask
    assert error(model, before) < 1e-9


def test_units_that_others_repeat_cost_far_less():
    errors, pattern = [], ["*.intermediate.dense", "*[0-9].output.dense"]
    for repeated in (0, 32):
        layers = (model := make()).bert.encoder.layer
        for tensor in (x for layer in layers for x in layer.intermediate.dense.parameters()):
            tensor.data[64 - repeated :] = tensor.data[:repeated]
        dense = copy.deepcopy(model)
        bw.sparsify(model, 0.5, method="structured", calibration=batches(160), include=pattern)
        assert sum(layer.output.dense.in_features for layer in layers) <= 64
        assert [layer.attention.self.num_attention_heads for layer in layers] == [4, 4]
        errors.append(error(model, dense))
    assert errors[1] < errors[0] / 3


def test_a_layer_that_the_result_does_not_feel_goes_whole():
    model = make()
    model.bert.encoder.layer[0].output.dense.weight.data *= 1e-4
    dense = copy.deepcopy(model)
    bw.sparsify(model.requires_grad_(False), 0.25, method="structured", calibration=batches(8))
    notes = {layer.name: layer.note for layer in bw.sparsity_report(model).layers}
    assert notes["bert.encoder.layer.0.output.dense"] == "removed"
    assert error(model, dense) < 1e-5
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.fixture(scope="module")
def narrowed():
    model = make()
    model.bert.encoder.layer[0].attention.output.dense.weight.data *= 1e-4
    return bw.sparsify(model, 0.5, method="structured", calibration=batches(8))


def test_a_narrowed_attention_can_lose_more_heads():
    branch = branches_of(model := make())[0]
    reader = model.get_submodule(branch.reader)
    narrow_branch(model, branch, torch.arange(3), reader.weight[:, :24], reader.bias)
    assert branches_of(model)[0] == branch


def test_the_report_counts_what_is_gone(narrowed):
    layers = [layer for layer in bw.sparsity_report(narrowed).layers if "encoder" in layer.name]
    assert sum(layer.weights for layer in layers) == 2 * (4 * 32 * 32 + 2 * 32 * 64)
    assert 0.3 < sum(layer.kept_weights for layer in layers) / (2 * 8192) < 0.56


@pytest.mark.parametrize("is_sparse_too", [False, True])
def test_it_is_saved_and_loaded(narrowed, tmp_path, is_sparse_too):
    model = bw.sparsify(copy.deepcopy(narrowed), 0.5) if is_sparse_too else narrowed
    bw.save(model, path := tmp_path / "model.safetensors")
    for into in (None, make(), copy.deepcopy(model)):
        loaded = bw.load(path, model=into)
        assert error(loaded, model) == 0
        assert bw.sparsity_report(loaded).sparsity == bw.sparsity_report(model).sparsity
    bw.save(bw.load(path), path)
    assert error(bw.load(path), model) == 0


def test_only_a_narrowed_model_needs_version_2(narrowed, tmp_path):
    for version, model in enumerate([make(), narrowed], 1):
        bw.save(model, path := tmp_path / "model.safetensors")
        with safe_open(path, "pt") as file:
            assert json.loads(file.metadata()["blockwright"])["version"] == version


@pytest.mark.parametrize("sizes", [{"training": 0}, {"num_attention_heads": 5}, {"heads": -1}])
def test_sizes_that_do_not_fit_leave_the_model_as_it_was(narrowed, tmp_path, sizes):
    bw.save(narrowed, path := tmp_path / "model.safetensors")
    contents = checkpoint.read(path)
    contents.sizes["bert.encoder.layer.1.attention.self"] = sizes
    checkpoint.write(contents, path)
    with pytest.raises(bw.FormatError, match=r"the model's has|whole numbers"):
        bw.load(path, model=(model := make()))
    assert error(model, make()) == 0
    assert model.bert.encoder.layer[0].attention.self.num_attention_heads == 4


def test_export_drops_a_branch_that_is_gone(narrowed, tmp_path):
    (batch,) = batches(1)
    batch["attention_mask"][0, 5:] = 0
    bw.export(narrowed, (), path := tmp_path / "model.bwx", kwargs=batch)
    program, arrays = bw.runtime.load(path), {name: x.numpy() for name, x in batch.items()}
    wanted = narrowed(**batch).logits.detach()
    np.testing.assert_allclose(program(**arrays)["logits"], wanted, atol=1e-4)
    assert program.skips_padding
    layers = [kernel.layer for kernel in program.profile(**arrays).kernels]
    assert not any("layer.0.attention.self" in name for name in layers)
    assert any("layer.1.attention.self" in name for name in layers)


def test_an_interrupted_call_leaves_the_model_whole(monkeypatch):
    def interrupt_at_the_end(*arguments):
        keep_cheapest(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr("blockwright.prune.structured.keep_cheapest", interrupt_at_the_end)
    with pytest.raises(KeyboardInterrupt):
        bw.sparsify(model := make(), 0.7, method="structured", calibration=batches(8))
    assert error(model, make()) == 0
    for ours, whole in zip(model.modules(), make().modules(), strict=True):
        assert vars(ours).keys() == vars(whole).keys()
        assert getattr(ours, "num_attention_heads", 4) == 4


def test_a_version_2_file_still_opens():
    """The file must never be regenerated: it stands for those that users have stored."""
    stored = Path(__file__).parents[1] / "nn/version_2.safetensors"
    model = bw.load(stored)
    first, second = model.encoder.layer
    assert (first.attention.self.num_attention_heads, first.output.dense.in_features) == (1, 3)
    assert second.attention.output.dense.in_features == 0
    found = model(torch.tensor([[1, 2, 3]]))[0][0, 0]
    assert found.tolist() == pytest.approx([-0.3161, -0.7979, 1.7066, -0.5926], abs=1e-4)


def test_what_it_cannot_do_is_refused():
    plain = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Linear(8, 2))
    with pytest.raises(ValueError, match="no heads or neurons"):
        bw.sparsify(plain, 0.5, method="structured", calibration=[torch.randn(4, 8)])
    with pytest.raises(ValueError, match="never uniform"):
        bw.sparsify(make(), 0.5, method="structured", calibration=batches(1), uniform=True)
    with pytest.raises(ValueError, match="needs calibration"):
        bw.sparsify(make(), 0.5, method="structured")


def test_units_go_where_they_save_the_most_for_their_cost():
    costs, prices = torch.tensor([16.0, 9, 4, 1, 0]), torch.arange(5.0)
    assert allocate_units([costs, costs], [prices, 4 * prices], [8, 8], 12) == [4, 2]
    assert allocate_units([costs, 100 * costs], [prices, prices], [8, 8], 4) == [0, 4]


@pytest.mark.slow
def test_mixed_precision_distils_with_no_rate_given(narrowed):
    dense, student = make(), copy.deepcopy(narrowed)
    dense.bert.encoder.layer[0].attention.output.dense.weight.data *= 1e-4
    working, before = make_working_copy(student), error(student, dense)
    optimizer = MixedPrecisionAdamW(student, working)
    for step, batch in enumerate(batches(150)):
        loss = (working(**batch)[0].float() - dense(**batch)[0].detach()).square().mean()
        loss.backward()
        optimizer.step(loss.item(), 1 - step / 150)
    assert error(student, dense) < 0.8 * before


def test_a_loss_that_no_gradient_can_lower_leaves_the_weights_alone():
    weight = nn.Parameter(torch.zeros(4))
    rate = NoiseLimitedRate(optimizer := make_adamw([weight]))
    for _ in range(20):
        weight.grad = torch.full((4,), 1e-7)
        rate.set(1.0, 1.0)
        optimizer.step()
    assert weight.abs().max() < 0.05
