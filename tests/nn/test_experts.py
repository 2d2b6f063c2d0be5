import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo.testing
from attention_reference import assert_all_close, results_and_gradients
from expert_models import EXPERTS, apply_every_expert, make_mixture
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from versions import needs_torch_2_13

import blockwright as bw

OPTIONS = [
    {},
    {"top_k": 1, "gated": False, "bias": True},
    {"top_k": 5, "shared": 24, "normalize": False},
    {"density": 0.4, "block": (16, 1), "bias": True},
    {"density": 0.5, "block": (7, 4), "gated": False},
]


def check(layer, x, run=None, dtype=torch.float32):
    leaves = [x.requires_grad_(), *layer.parameters()]
    results = (layer if run is None else run)(x), apply_every_expert(layer, x)
    assert_all_close(*(results_and_gradients([y], leaves) for y in results), dtype)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_values_and_gradients(options):
    layer, x = bw.nn.MixtureOfExperts(20, 36, 5, **options), torch.randn(3, 11, 20)
    check(layer, x)
    with torch.no_grad():
        assert_all_close([layer(x)], [apply_every_expert(layer, x)], torch.float32)


@pytest.mark.parametrize("tokens", [0, 1, 200])
def test_one_expert_may_get_every_token(tokens):
    layer = bw.nn.MixtureOfExperts(20, 36, 4, top_k=1)
    layer.router.weight.detach()[2] = 0.3
    check(layer, torch.rand(tokens, 20) + 1)


@pytest.mark.parametrize("options", [{"bias": True}, {"density": 0.4, "block": (16, 1)}], ids=str)
@torch.no_grad()
def test_inference_on_thousands_of_rows(options):
    layer, x = bw.nn.MixtureOfExperts(20, 36, 21, top_k=3, **options), torch.randn(1500, 20)
    assert_all_close([layer(x)], [apply_every_expert(layer, x)], torch.float32)


def test_second_derivatives():
    layer = bw.nn.MixtureOfExperts(4, 3, 3, bias=True, dtype=torch.float64)
    x = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(layer, [x], fast_mode=True)


def test_autocast():
    layer = bw.nn.MixtureOfExperts(32, 48, 3, top_k=3)  # so that rounding changes no choice
    run = torch.autocast("cpu")(layer)
    assert run(torch.randn(2, 32)).dtype == torch.bfloat16
    check(layer, torch.randn(40, 32), run, torch.bfloat16)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@needs_torch_2_13
def test_it_compiles_as_one_graph_whatever_the_routes(backend):
    layer = bw.nn.MixtureOfExperts(20, 36, 5, density=0.5, block=4)
    counter = torch._dynamo.testing.CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for _ in range(3):
        check(layer, torch.randn(9, 20), compiled)
    assert counter.frame_count == 1
    compiled(torch.randn(9, 20))
    assert torch.autograd.grad(layer.balancing_loss(), layer.router.weight)[0].any()


def test_no_step_reads_a_value():
    """Tensors on the meta device have none, so this is what would wait for a GPU."""
    layer = bw.nn.MixtureOfExperts(20, 36, 5, shared=8, bias=True).to("meta")
    y = layer(torch.empty(7, 20, device="meta"))
    (y.sum() + layer.balancing_loss()).backward()
    assert all(p.grad.shape == p.shape for p in layer.parameters())


def test_the_balancing_loss_is_that_of_transformers_over_top_k():
    layer, x = bw.nn.MixtureOfExperts(20, 8, 6, top_k=2), torch.randn(2, 9, 20)
    with pytest.raises(RuntimeError, match="last call"):
        layer.balancing_loss()
    for mask in None, (torch.arange(9) < torch.tensor([[9], [4]])).long():
        layer(x)
        wanted = load_balancing_loss_func((layer.router(x.flatten(0, 1)),), 6, 2, mask) / 2
        losses = layer.balancing_loss(mask), wanted
        results = (results_and_gradients([loss], [layer.router.weight]) for loss in losses)
        assert_all_close(*results, torch.float32)


def test_it_is_copied_saved_and_loaded_with_its_pattern(tmp_path):
    layer, x = bw.nn.MixtureOfExperts(20, 36, 5, density=0.3, block=(16, 1)), torch.randn(9, 20)
    wanted = layer(x)
    bw.save(layer, tmp_path / "layer.safetensors")
    loaded = bw.load(tmp_path / "layer.safetensors", model=bw.nn.MixtureOfExperts(20, 36, 5))
    assert all(torch.equal(other(x), wanted) for other in (copy.deepcopy(layer), loaded))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"top_k": 6}, "top_k"), ({"activation": "bent"}, "activation"), ({"density": 2}, "density")],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        bw.nn.MixtureOfExperts(20, 36, 5, **options)


@pytest.mark.parametrize("choice", [-1, 5])
def test_a_choice_of_no_expert_adds_nothing(choice):
    experts, x = bw.nn.MixtureOfExperts(20, 36, 5, bias=True).experts, torch.randn(1, 20)
    found = experts(x, torch.tensor([[choice, 2]]), torch.ones(1, 2))
    torch.testing.assert_close(found, experts(x, torch.tensor([[2]]), torch.ones(1, 1)))


@pytest.mark.parametrize("name", EXPERTS)
def test_transformers_models_give_the_same_logits_and_gradients(name):
    source, ids = make_mixture(name), torch.randint(3, 99, (2, 13))
    ours = bw.set_experts(copy.deepcopy(source))
    with torch.profiler.profile() as profile:
        found = ours(ids).logits
    assert any("grouped_linear" in event.name for event in profile.events())
    results = (
        results_and_gradients([logits], list(model.parameters()))
        for model, logits in ((ours, found), (source.double(), source(ids).logits))
    )
    assert_all_close(*results, torch.float32)


def test_set_experts_needs_a_mixture():
    with pytest.raises(ValueError, match="has no experts"):
        bw.set_experts(torch.nn.Linear(2, 2))


def test_the_example_learns_with_equal_arithmetic(tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text("to be or not to be, " * 200)
    options = "--width", 32, "--steps", 60, "--length", 32, "--batch", 4
    monkeypatch.setattr(sys, "argv", ["train_experts.py", *map(str, (tmp_path / "text", *options))])
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples/train_experts.py"), run_name="__main__"
    )
    mixture, dense = (line.split() for line in capsys.readouterr().out.splitlines())
    # Knowing only each byte's frequency would cost 2.7 bits.
    assert max(float(mixture[1]), float(dense[1])) < 2
    assert int(mixture[-2]) > 1.5 * int(dense[-2])


def test_every_expert_layer_that_stays_dense_has_its_reason():
    layer = bw.sparsify(bw.nn.MixtureOfExperts(32, 48, 4, shared=16), 0.5, exclude="*s.down")
    rows = {row.name: row for row in bw.sparsity_report(layer).layers}
    assert rows["experts.down"].note == "excluded"
    assert "other layer" in rows["experts.up"].note
    assert rows["shared_down"].sparsity == 0.5
