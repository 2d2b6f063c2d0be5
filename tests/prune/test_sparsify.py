import copy

import pytest
import torch
from prune.helpers import masked, matrix, mlp, notes, snapshot, sparse_layers
from torch import nn

import blockwright as bw
from blockwright.prune.editing import ModelEditor


@pytest.mark.parametrize("block", [(16, 1), 8, (1, 1), (3, 5), (1, 16)])
@pytest.mark.parametrize("sparsity", [0, 0.5, 0.9])
def test_magnitude_keeps_the_largest_blocks(block, sparsity):
    dense = mlp(37, 50, 33, 4)
    model = copy.deepcopy(dense)
    assert bw.sparsify(model, sparsity, block=block) is model
    assert list(sparse_layers(model)) == ["0", "2"]
    for name, layer in sparse_layers(model).items():
        height, width = layer.layout.block
        strips = dense.get_submodule(name).weight.detach().double().split(height)
        norms = torch.tensor([[b.norm() for b in strip.split(width, dim=1)] for strip in strips])
        kept = torch.from_numpy(layer.layout.to_mask())
        assert kept.sum() == round((1 - sparsity) * kept.numel())
        assert (norms[~kept] <= norms[kept].min()).all()
    x = torch.randn(5, 37)
    torch.testing.assert_close(model(x), masked(dense, model)(x))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_weights_scale_does_not_change_the_pattern(scale):
    layer = nn.Linear(32, 32)
    scaled = copy.deepcopy(layer)
    scaled.weight.data *= scale
    assert bw.sparsify(scaled, 0.5).layout == bw.sparsify(layer, 0.5).layout


def test_equal_weights_still_lose_the_share_asked_for():
    layer = nn.Linear(32, 32)
    nn.init.zeros_(layer.weight)
    assert bw.sparsify(layer, 0.75).layout.density == 0.25


def test_one_block_always_stays():
    assert bw.sparsify(nn.Linear(8, 8), 0.99, block=4).layout.nnz == 1


def test_a_bare_layer_becomes_sparse_in_place():
    layer = nn.Linear(16, 32)
    dense = copy.deepcopy(layer)
    assert bw.sparsify(layer, 0.5) is layer
    assert type(layer) is bw.nn.Linear
    x = torch.randn(3, 16)
    torch.testing.assert_close(copy.deepcopy(layer)(x), masked(dense, layer)(x))


def test_a_bare_layer_guards_its_optimiser_state_like_any_other():
    layer = bw.sparsify(nn.Linear(16, 32), 0.5)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.randn(3, 16)).sum().backward()
    optimizer.step()
    layer.load_state_dict(bw.sparsify(nn.Linear(16, 32), 0.5).state_dict())
    layer(torch.randn(3, 16)).sum().backward()
    with pytest.raises(RuntimeError, match="another layout"):
        optimizer.step()


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_dtype_trainability_and_modes_carry_over(dtype, calibrated):
    model = mlp(16, 32, 32, 2).to(dtype)
    model[0].weight.requires_grad_(False)
    model[2].bias.requires_grad_(False)
    model[2].eval()
    x = torch.randn(64, 16, dtype=dtype)
    bw.sparsify(model, 0.5, calibration=[x] if calibrated else None)
    assert {p.dtype for p in model.parameters()} == {dtype}
    frozen = [name for name, p in model.named_parameters() if not p.requires_grad]
    assert frozen == ["0.values", "2.bias"]
    assert [name for name, m in model.named_modules() if not m.training] == ["2"]
    assert model(x).dtype == dtype


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_context_changes_nothing(context):
    expected, model = nn.Linear(16, 32), nn.Linear(16, 32)
    model.load_state_dict(expected.state_dict())
    x = torch.randn(64, 16)
    bw.sparsify(expected, 0.5, calibration=[x])
    with context():
        bw.sparsify(model, 0.5, calibration=[x.clone()])
    assert torch.equal(matrix(model), matrix(expected))
    model(x).sum().backward()
    assert model.values.grad.abs().sum() > 0


def test_magnitude_can_be_chosen_despite_calibration():
    model = bw.sparsify(mlp(8, 16, 2), 0.5, calibration=[torch.ones(4, 8)], method="magnitude")
    assert notes(model)["0"] == "pruned by magnitude"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sparsity": 1}, ValueError, r"\[0, 1\).*got 1"),
        ({"sparsity": -0.1}, ValueError, "got -0.1"),
        ({"sparsity": float("nan")}, ValueError, "got nan"),
        ({"sparsity": "0.5"}, TypeError, "got '0.5'"),
        ({"sparsity": False}, TypeError, "got False"),
        ({"block": 0}, ValueError, "block sides"),
        ({"method": "best"}, ValueError, "got 'best'"),
        ({"method": "least_squares"}, ValueError, "needs calibration"),
        ({"calibration": []}, ValueError, "no batches"),
        ({"calibration": 3}, TypeError, "iterable of batches, got int"),
        ({"calibration": "text"}, TypeError, "iterable of batches, got str"),
        ({"calibration": torch.ones(4, 8)}, TypeError, "in a list"),
        ({"calibration": {"input": torch.ones(4, 8)}}, TypeError, "in a list"),
        ({"calibration": ["text"]}, TypeError, "batch 0 is a str.*tokenize"),
        ({"calibration": [torch.ones(0, 8)]}, ValueError, "reached none"),
        ({"calibration": [torch.full((4, 8), torch.nan)]}, ValueError, "layer '0' holds NaN"),
        ({"calibration": [torch.arange(32.0).view(4, 8) * 1e30]}, ValueError, "'0' overflows"),
        ({"calibration": [torch.ones(4, 8), torch.ones(4, 9)]}, RuntimeError, "batch 1"),
        ({"include": ["0", "7"]}, ValueError, "include pattern '7' matches no"),
        ({"exclude": "1"}, ValueError, "exclude pattern '1' matches no"),
        ({"include": []}, ValueError, "include is empty"),
        ({"include": [0]}, TypeError, r"got \[0\]"),
        ({"exclude": "*"}, ValueError, r"nothing to prune \(excluded: 3\)"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(arguments, error, message):
    model = mlp(8, 16, 16, 2)
    before = snapshot(model)
    with pytest.raises(error, match=message):
        bw.sparsify(model, **{"sparsity": 0.5, **arguments})
    assert snapshot(model) == before


def test_models_without_linear_layers_are_refused():
    with pytest.raises(TypeError, match="got dict"):
        bw.sparsify({}, 0.5)
    with pytest.raises(ValueError, match="Conv2d has nothing to prune"):
        bw.sparsify(nn.Conv2d(3, 3, 1), 0.5)


@pytest.mark.parametrize("part", ["weight", "bias"])
def test_non_finite_parameters_are_refused(part):
    model = mlp(8, 16, 16, 2)
    getattr(model[2], part).data[0] = torch.inf
    with pytest.raises(ValueError, match=f"the {part} of layer '2' holds NaN or infinity"):
        bw.sparsify(model, 0.5)


@pytest.mark.parametrize("bare", [False, True])
def test_an_interrupt_during_calibration_leaves_the_model_as_it_was(bare):
    model = nn.MultiheadAttention(16, 2) if bare else nn.TransformerEncoderLayer(16, 2, 32)
    x = torch.randn(5, 2, 16)

    def batches():
        yield (x, x, x) if bare else x
        raise KeyboardInterrupt

    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        bw.sparsify(model, 0.5, calibration=batches())
    assert snapshot(model) == before


def test_a_failure_between_replacements_leaves_the_model_as_it_was(monkeypatch):
    model = nn.TransformerEncoderLayer(16, 2, 32)
    replace = ModelEditor.replace

    def failing(editor, old, new):
        if old is model.linear2:
            assert isinstance(model.linear1, bw.nn.Linear)
            raise MemoryError
        return replace(editor, old, new)

    monkeypatch.setattr(ModelEditor, "replace", failing)
    before = snapshot(model)
    with pytest.raises(MemoryError):
        bw.sparsify(model, 0.5)
    assert snapshot(model) == before
