import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import blockwright as bw
from blockwright.prune import (
    GradualPruner,
    HardConcreteGates,
    PruningCallback,
    Regrower,
    distillation_loss,
    group_lasso_,
)
from blockwright.prune.regrow import GrowthScores

TRUTH = bw.patterns.random((32, 40), (16, 1), 0.25, seed=0)
OPTIONS = {"include": "*"}


def batch(step):
    """From a linear map with only the blocks of TRUTH."""
    weight = TRUTH.unpack(torch.randn(TRUTH.nnz, 16, 1, generator=torch.Generator().manual_seed(0)))
    x = torch.randn(64, 40, generator=torch.Generator().manual_seed(step + 1))
    return x, x @ weight.T


def train(model, optimizer, steps, after=lambda: None, penalty=lambda: 0):
    for step in steps:
        x, y = batch(step)
        optimizer.zero_grad()
        (F.mse_loss(model(x), y) + penalty()).backward()
        optimizer.step()
        after()


@pytest.mark.parametrize("score", ["gradient", "movement", "magnitude"])
def test_gradual_pruning_follows_its_curve_and_finds_the_blocks_that_matter(score):
    model = nn.Sequential(nn.Linear(40, 32))
    pruner = GradualPruner(model, 0.75, start=20, steps=60, every=5, score=score, **OPTIONS)
    optimizer, seen = torch.optim.Adam(model.parameters(), 0.01), []
    train(
        model, optimizer, range(90), lambda: (pruner.step(optimizer), seen.append(pruner.sparsity))
    )
    for step in (1, 20, 25, 50, 80, 90):
        progress = min(max(step - 20, 0) / 60, 1)
        assert seen[step - 1] == pytest.approx(0.75 * (1 - (1 - progress) ** 3), abs=1 / 160 + 1e-9)
    assert model[0].layout == TRUTH
    assert optimizer.state[model[0].values]["exp_avg"].shape == (TRUTH.nnz, 16, 1)
    assert not model[0]._forward_pre_hooks


def test_gates_train_as_compaction_does_and_a_checkpoint_resumes_exactly():
    def start(compact_at):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(40, 48), nn.Tanh(), nn.Linear(48, 32))
        pruner = GradualPruner(model, 0.6, steps=30, every=3, compact_at=compact_at, **OPTIONS)
        return model, torch.optim.AdamW(model.parameters(), 0.01), pruner

    def go(parts, steps):
        train(*parts[:2], steps, lambda: parts[2].step(parts[1]))
        return parts[0](batch(99)[0])

    gated, compacted, resumed = start(1), start(0), start(1)
    torch.testing.assert_close(go(gated, range(10)), go(compacted, range(10)))
    assert compacted[0][0].layout.density < gated[0][0].layout.density == 1
    for fresh, part in zip(resumed, gated, strict=True):
        fresh.load_state_dict(copy.deepcopy(part.state_dict()))
    assert torch.equal(go(resumed, range(10, 35)), go(gated, range(10, 35)))
    assert resumed[2].sparsity == pytest.approx(0.6, abs=0.005)


def test_uniform_pruning_of_a_sparse_model_starts_where_it_is():
    model = nn.Sequential(nn.Linear(40, 48), nn.Tanh(), nn.Linear(48, 32))
    pruner = GradualPruner(bw.sparsify(model, 0.5, **OPTIONS), 0.75, steps=10, uniform=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train(model, optimizer, range(1), lambda: pruner.step(optimizer))
    assert pruner.sparsity == pytest.approx(0.75 - 0.25 * 0.9**3, abs=0.01)
    train(model, optimizer, range(10), lambda: pruner.step(optimizer))
    assert [model[i].layout.density for i in (0, 2)] == [0.25, 0.25]


def test_group_lasso_shortens_blocks_and_ignores_padding():
    layer = bw.nn.Linear(2, 3, bw.patterns.dense((3, 2), (2, 1)))
    layer.values.data[:] = torch.tensor([[3, 4], [0.3, 0.4], [2, 99], [-2, 99]])[..., None]
    expected = torch.tensor([[2.4, 0], [3.2, 0], [1, -1]])
    torch.testing.assert_close(group_lasso_(layer, 1.0).weight.to_dense(), expected)
    pruner = GradualPruner(layer, 0, steps=9, score="magnitude", group_lasso=2)
    pruner.step(torch.optim.SGD(layer.parameters(), 0.25))
    torch.testing.assert_close(layer.weight.to_dense()[2], torch.tensor([0.5, -0.5]))


def test_misuse_is_named():
    model = nn.Sequential(nn.Linear(40, 32))
    early = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(ValueError, match="no sparse layer"):
        Regrower(model, steps=5)
    with pytest.raises(ValueError, match=r"sparsity must be in \[0, 1\)"):
        GradualPruner(model, 80, steps=5)
    pruner = GradualPruner(model, 0.5, steps=5, **OPTIONS)
    with pytest.raises(ValueError, match="make it after"):
        pruner.step(early)
    with pytest.raises(ValueError, match=r"before optimizer\.zero_grad"):
        pruner.step(torch.optim.SGD(model.parameters(), 0.1))


def test_growth_scores_against_the_dense_gradient():
    layout, x, dy = bw.patterns.dense((7, 9), (4, 3)), torch.randn(50, 9), torch.randn(50, 7)
    exact = layout.pack(dy.double().T @ x.double()).square().sum((1, 2)).reshape(layout.grid)

    def scores(growth, seed):
        gathered = GrowthScores(layout, growth, np.random.default_rng(seed))
        for parts in zip(x.split(30), dy.split(30), strict=True):
            gathered.add(*parts)
        return gathered.result().double()

    mean = torch.stack([scores("sketch", seed) for seed in range(600)]).mean(0)
    torch.testing.assert_close(mean, exact, rtol=0.15, atol=0)  # four standard errors
    assert (scores("l2", 0) >= exact).all()
    bound = (dy[:, :4].abs().amax(1) @ x[:, :3].abs().amax(1)) ** 2
    torch.testing.assert_close(scores("max", 0)[0, 0].float(), bound)


@pytest.mark.parametrize(("method", "least"), [("rigl", 19), ("set", 12)])
def test_regrowth_moves_blocks_to_where_they_are_needed(method, least):
    model = bw.nn.Linear(40, 32, bw.patterns.random((32, 40), (16, 1), 0.3, seed=1))
    assert (model.layout.to_mask() & TRUTH.to_mask()).sum() < 9
    grower = Regrower(model, steps=400, every=20, fraction=0.4, method=method)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    train(model, optimizer, range(400), lambda: grower.step(optimizer))
    assert model.layout.nnz == 24
    assert (model.layout.to_mask() & TRUTH.to_mask()).sum() >= least
    assert not model._forward_hooks


def test_hard_concrete_gates_close_on_the_blocks_that_do_nothing():
    model = nn.Sequential(nn.Linear(40, 32))
    gates = HardConcreteGates(model, initial=0.0, **OPTIONS)
    drawn = torch.stack([gates._gate(0, random=True) for _ in range(200)])
    assert (drawn > 0).float().mean() == pytest.approx(gates.expected_density().item(), abs=0.012)
    optimizer = torch.optim.Adam([*model.parameters(), *gates.parameters()], 0.05)
    train(model, optimizer, range(400), penalty=gates.expected_density)
    x = batch(0)[0]
    expected = model.eval()(x)
    gates.finish(optimizer)
    assert model[0].layout == TRUTH
    torch.testing.assert_close(model.train()(x), expected)


def test_the_distillation_loss_against_float64():
    logits, hidden = torch.randn(2, 2, 5, 7), torch.randn(2, 3, 2, 5, 4)
    real = torch.arange(5) < torch.tensor([[5], [2]])
    student, teacher = ((t[real].double() / 2).softmax(-1) for t in logits)
    divergence = 4 * (teacher * (teacher / student).log()).sum(1).mean()
    a, b = hidden[:, :, real].double()
    error = ((a - b).square().mean((1, 2)) / b.square().mean((1, 2))).mean()
    logits[:, ~real] = hidden[:, :, ~real] = math.nan
    outputs = [{"logits": logits[i], "hidden_states": tuple(hidden[i])} for i in (0, 1)]
    loss = distillation_loss(*outputs, attention_mask=real, hidden_weight=3)
    torch.testing.assert_close(loss, (divergence + 3 * error).float())
    student, teacher = torch.tensor([[0.0, 1.0]]), torch.tensor([[2.0, 1.0]], requires_grad=True)
    p = teacher[0, 0].sigmoid().detach()
    expected = (p * (2 * p).log() + (1 - p) * (2 - 2 * p).log()) / 2
    loss = distillation_loss(student, teacher, kind="sigmoid", temperature=1)
    torch.testing.assert_close(loss, expected)
    assert not loss.requires_grad
    assert distillation_loss(student[:, :1], teacher[:, :1]) == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("pruner_class", [GradualPruner, Regrower])
def test_the_trainer_prunes_and_resumes(tmp_path, pruner_class):
    data = [{"input_ids": torch.randint(50, (9,)), "labels": i % 2} for i in range(32)]

    def run(resume):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
        model = transformers.BertForSequenceClassification(config)
        if pruner_class is GradualPruner:
            pruner = GradualPruner(model, 0.75, steps=10, compact_at=0.5)
        else:
            pruner = Regrower(bw.sparsify(model, 0.75), steps=12, every=3)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=12,
            save_steps=5,
            gradient_accumulation_steps=2,
            per_device_train_batch_size=4,
            learning_rate=1e-3,
            report_to=[],
            optim="adafactor" if pruner_class is GradualPruner else "adamw_torch",
            use_cpu=True,
        )
        callbacks = [PruningCallback(pruner)]
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks).train(
            resume
        )
        return model

    whole, resumed = run(None), run(str(tmp_path / "checkpoint-5"))
    layers = [layer for layer in bw.sparsity_report(whole).layers if layer.block]
    assert sum(layer.kept_weights for layer in layers) == 0.25 * 6 * 32 * 32
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())


def test_the_callback_warns_of_a_lost_state_and_of_ending_short(tmp_path):
    callback = PruningCallback(
        GradualPruner(nn.Sequential(nn.Linear(32, 32)), 0.8, steps=9, include="*")
    )
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True)
    arguments.load_best_model_at_end, state = True, transformers.TrainerState(global_step=5)
    with pytest.warns(UserWarning, match="start afresh"):
        callback.on_train_begin(arguments, state, None)
    with pytest.warns(UserWarning, match="0% sparse, not 80%"):
        callback.on_train_end(arguments, state, None)


def test_closed_gates_leave_one_block_of_zeros():
    layer = bw.nn.Linear(32, 32, bw.patterns.dense((32, 32), (16, 1)))
    bw.prune.HardConcreteGates(layer, initial=-9.0).finish()
    assert (layer.layout.nnz, bool(layer.values.any())) == (1, False)


def test_distillation_takes_logits_that_rule_a_class_out():
    logits = torch.tensor([[0.0, -torch.inf, 1.0]], requires_grad=True)
    loss = bw.prune.distillation_loss(logits, logits.detach())
    assert loss == 0
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()
