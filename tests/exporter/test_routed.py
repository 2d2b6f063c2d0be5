"""Mixtures of experts, as programs."""

import numpy as np
import pytest
import torch
from expert_models import EXPERTS, make_mixture
from generating_models import export_folder, generate_with_source, load_source, save_generator
from programs import Lambda, assert_agrees, exported, operators

import blockwright as bw

SPARSE = {"density": 0.4, "block": (16, 4), "bias": True}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "options",
    [{"shared": 8}, SPARSE, {"density": 0.5, "block": (3, 5), "gated": False, "top_k": 1}],
    ids=str,
)
def test_any_number_of_tokens_gives_pytorchs_result(options, tmp_path):
    layer = bw.nn.MixtureOfExperts(20, 36, 5, **options)
    program = exported(tmp_path, layer, torch.randn(3, 20))
    assert operators(program).count("routed_linear") == 2
    for x in torch.randn(1, 20), torch.randn(7, 20), torch.randn(1, 20).expand(150, 20):
        assert_agrees(program, layer, x)


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [{}, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("options", "operator", "error"),
    [
        ({"storage": "float16"}, "routed_linear", 1e-3),
        ({"activations": "bfloat16"}, "routed_bfloat16_linear", 1e-2),
        ({"activations": "int8"}, "routed_integer_linear", 3e-2),
        ({"storage": "int4", "activations": "int8"}, "routed_integer_linear", 0.2),
    ],
    ids=str,
)
def test_narrow_types(sparse, options, operator, error, tmp_path):
    """The choices are inputs, so that rounding changes none."""
    experts = bw.nn.MixtureOfExperts(64, 96, 5, **sparse).experts
    inputs = torch.randn(30, 64), torch.randint(5, (30, 2)), torch.rand(30, 2)
    program, wanted = exported(tmp_path, experts, *inputs, **options), experts(*inputs).detach()
    assert operators(program).count(operator) == 2
    for tokens in 1, 30:
        for run in program, program.interpret, bw.to_module(program):
            (found,) = run(*(x[:tokens] for x in inputs)).values()
            assert (
                np.linalg.norm(np.asarray(found) - wanted[:tokens].numpy())
                < error * wanted[:tokens].norm()
            )


def test_a_router_is_not_rounded(tmp_path):
    layer = bw.nn.MixtureOfExperts(64, 64, 16)
    report = bw.export(layer, (torch.randn(3, 64),), tmp_path / "a.bwx", activations="int8")
    assert report.float_layers == ("router",)


def test_only_the_chosen_experts_are_read(tmp_path):
    experts = bw.nn.MixtureOfExperts(32, 32, 4).experts
    for layer in experts.up, experts.down:
        layer.values.detach().chunk(4)[1].fill_(torch.nan)
    inputs = torch.randn(2, 32), torch.tensor([[0, 3], [2, 0]]), torch.rand(2, 2)
    program = exported(tmp_path, experts, *inputs)
    assert np.isfinite(program(*inputs)["output_0"]).all()
    with pytest.raises(bw.runtime.LayerError, match="expert 4 is out of range for 4 experts"):
        program(inputs[0], inputs[1] + 1, inputs[2])


def test_a_pruned_transformers_mixture(tmp_path):
    model, ids = bw.sparsify(make_mixture(), 0.5), torch.randint(3, 99, (2, 9))
    logits = Lambda(lambda ids, model: model(ids, use_cache=False).logits, model=model)
    assert_agrees(exported(tmp_path, logits, ids), logits, ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPERTS)
def test_generating_gives_the_tokens_of_transformers(name, tmp_path):
    file = export_folder(save_generator(tmp_path, name, **EXPERTS[name], num_key_value_heads=4))
    (tokenizer, source), text = load_source(file), "A quiet film about the sea"
    ids = tokenizer(text).input_ids
    wanted = generate_with_source(source, ids, max_new_tokens=20)
    assert bw.pipeline(file).generate(text, max_new_tokens=20).token_ids == wanted
    assert len(set(wanted)) > 2
    if name == "MixtralForCausalLM":
        logits = source(ids := torch.tensor([ids + wanted])).logits.numpy()
        for storage, least in (None, 0.95), ("int4", 0.7):
            narrow = bw.runtime.load(export_folder(tmp_path, storage, "int8"))
            assert "routed_integer_linear" in operators(narrow)
            found = narrow(ids, torch.ones_like(ids))["logits"]
            assert np.corrcoef(found.ravel(), logits.ravel())[0, 1] > least
            assert bw.pipeline(narrow).generate(text, max_new_tokens=5).token_ids
