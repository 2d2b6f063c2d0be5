import copy
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from attention_reference import assert_all_close
from programs import assert_agrees, exported
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

import blockwright as bw
from blockwright.nn import reuse
from blockwright.ops import lstm


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def as_torch(ours):
    """PyTorch's LSTM in float64, and each of our layers under its name there."""
    settings = ours.bias, ours.batch_first, ours.dropout, ours.bidirectional, ours.proj_size
    dense = nn.LSTM(ours.input_size, ours.hidden_size, ours.num_layers, *settings).double()
    layers = {}
    for number, cell in enumerate(ours.cells):
        layer, direction = divmod(number, 1 + ours.bidirectional)
        layers |= {
            f"{name}_l{layer}{'_reverse' * direction}": child
            for name, child in cell.named_children()
        }
    dense.load_state_dict(
        {
            f"{part}_{name}": t
            for name, layer in layers.items()
            for part, t in layer.to_dense().state_dict().items()
        }
    )
    return dense, layers


@pytest.mark.parametrize("input_form", ["batch", "single", "packed"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "num_layers": 2,
            "bidirectional": True,
            "batch_first": True,
            "proj_size": 5,
            "bias": False,
        },
    ],
    ids=["plain", "everything"],
)
def test_values_and_gradients_are_pytorchs(options, input_form):
    ours = bw.nn.LSTM(7, 19, **options, density=0.5, block=(4, 1))
    (dense, layers), x, results = as_torch(ours), torch.randn(3, 3, 7), []
    start = [torch.randn(len(ours.cells), 3, size) for size in (ours.proj_size or 19, 19)]
    for module, dtype in ((ours, torch.float32), (dense, torch.float64)):
        leaves = [tensor.to(dtype).clone().requires_grad_() for tensor in (x, *start)]
        given, *state = [leaf[:, 0] for leaf in leaves] if input_form == "single" else leaves
        if input_form == "packed":
            given = pack_sequence([given[0, :2], given[1], given[2, :1]], enforce_sorted=False)
        y, (h, c) = module(given, tuple(state))
        y = y.data if input_form == "packed" else y
        (y.sin().sum() + h.square().sum() + c.cos().sum()).backward()
        results.append([y, h, c, *(leaf.grad for leaf in leaves)])
    for name, layer in layers.items():
        results[0].append(layer.values.grad)
        results[1].append(layer.layout.pack(getattr(dense, f"weight_{name}").grad))
        if layer.bias is not None:
            results[0].append(layer.bias.grad)
            results[1].append(getattr(dense, f"bias_{name}").grad)
    assert_all_close(*results, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_fused_gates_on_extreme_values(dtype):
    first = torch.randn(40, 4 * 37) * torch.logspace(-6, 3, 40)[:, None]
    leaves, results = (first, torch.zeros(4 * 37).expand(40, -1), torch.randn(37, 40).T), []
    for wide in (dtype, torch.float64):
        inputs = [t.to(dtype).to(wide).detach().requires_grad_() for t in leaves]
        h, c = lstm.gates(*inputs)
        results.append([h, c, *torch.autograd.grad(h.sum() + 2 * c.sum(), inputs)])
    assert_all_close(*results, dtype)
    assert lstm.gates(first * torch.nan, *leaves[1:])[0].isnan().all()


def test_each_recurrent_weight_gets_its_gradient_from_one_product(monkeypatch):
    depths, real = [], reuse.sampled_matmul
    monkeypatch.setattr(
        reuse, "sampled_matmul", lambda a, *rest: depths.append(a.shape[1]) or real(a, *rest)
    )
    model = bw.nn.LSTM(4, 8, density=0.5, block=4)
    y = model(torch.randn(6, 5, 4))[0].sum()
    first, second = (
        torch.autograd.grad(y, model.cells[0].hh.values, retain_graph=True) for _ in range(2)
    )
    assert depths == [30, 30]
    torch.testing.assert_close(first, second)


def test_reused_in_a_loop_that_ends_early():
    layer = bw.nn.weight_norm(bw.nn.Linear(8, 8, bw.patterns.random((8, 8), 2, 0.6, seed=0)))
    x, reused = torch.randn(3, 8), bw.nn.Reused(layer, [3] * 5)
    results = reused(1, reused(0, x).tanh()), layer(layer(x).tanh())
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), list(layer.parameters())) for y in results)
    )
    with pytest.raises(ValueError, match="called already"):
        reused(0, x)
    y = reused(2, x)
    x += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


def gated(sums, norm, c):
    i, f, u, o = (F.group_norm(sums, 4, norm.weight, norm.bias)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * u.tanh()
    return o.sigmoid() * c.tanh(), c


def normalised_step(cell, x, h, c):
    return gated(cell.ih(x) + cell.hh(h), cell.norm, c)


def small_world_step(cell, x, h, c):
    factor, term = (
        norm(half) for norm, half in zip(cell.entry_norms, cell.entry(x).chunk(2, 1), strict=True)
    )
    h = cell.norms[0](cell.layers[0](h)) * factor
    h = (cell.norms[1](cell.layers[1](h)) + term).relu()
    return gated(cell.gates(cell.norms[2](cell.layers[2](h)).relu()), cell.gate_norm, c)


@pytest.mark.parametrize("step", [normalised_step, small_world_step])
def test_the_cells_with_layer_norm_follow_their_formulas(step):
    if step is normalised_step:
        model = bw.nn.LSTM(5, 16, density=0.5, block=4, layer_norm=True)
    else:
        model = bw.nn.SmallWorldLSTM(
            5, 16, bw.patterns.barabasi_albert((16, 16), 4, 1, seed=0), depth=3
        )
    for parameter in model.parameters():
        parameter.detach().add_(0.3 * torch.randn_like(parameter))
    wide, x, outputs = copy.deepcopy(model).double(), torch.randn(3, 2, 5), []
    h = c = torch.zeros(2, 16, dtype=torch.float64)
    for x_t in x.double():
        h, c = step(wide.cells[0], x_t, h, c)
        outputs.append(h)
    results = (
        [y, *torch.autograd.grad(y.sin().sum(), list(module.parameters()))]
        for y, module in ((model(x)[0], model), (torch.stack(outputs), wide))
    )
    assert_all_close(*results, torch.float32)


@pytest.mark.parametrize("way", ["whole", "checkpointed", "hooked"])
def test_a_small_world_sequence_in_one_pass_has_the_gradients_of_its_steps(way):
    model = bw.nn.SmallWorldLSTM(5, 24, bw.patterns.random((24, 24), 4, 0.5, seed=0), depth=4)
    bw.nn.weight_norm(model.cells[0].layers[1])
    for parameter in model.parameters():
        parameter.detach().add_(0.3 * torch.randn_like(parameter))
    model.cells[0].gates.values.requires_grad_(False)
    wide, inputs = copy.deepcopy(model).double(), [torch.randn(4, 3, 5), *torch.randn(2, 1, 3, 24)]
    seen = []
    if way == "hooked":
        model.cells[0].norms[2].register_forward_hook(lambda *_: seen.append(1))

    def run(module, dtype):
        x, h, c = leaves = [tensor.to(dtype).clone().requires_grad_() for tensor in inputs]
        call = partial(checkpoint, module, use_reentrant=False) if way == "checkpointed" else module
        y, state = call(x, (h, c))
        loss = y.mul_(2).sin().sum() + state[0].cos().sum() + state[1].square().sum()
        leaves += [parameter for parameter in module.parameters() if parameter.requires_grad]
        return [y, *state, *torch.autograd.grad(loss, leaves)]

    assert_all_close(run(model, torch.float32), run(wide, torch.float64), torch.float32)
    assert len(seen) == 4 * (way == "hooked")
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(
            model(inputs[0])[0].sum(), model.cells[0].entry.weight, create_graph=True
        )


def test_a_small_world_state_detaches_in_place_and_global_hooks_see_each_step():
    model, seen = bw.nn.SmallWorldLSTM(5, 8, bw.patterns.dense((8, 8), 4), depth=2), []
    assert not any(part.detach_().requires_grad for part in model(torch.randn(4, 3, 5))[1])
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(torch.randn(4, 3, 5))
    (cell,) = model.cells
    assert [seen.count(one) for one in (cell.layers[0], cell.norms[1], cell.gate_norm)] == [4] * 3


def test_a_dense_lstm_converts_prunes_trains_and_exports(tmp_path):
    dense, x = nn.LSTM(8, 16, 2, batch_first=True), torch.randn(4, 3, 8)
    model = bw.nn.LSTM.from_dense(dense)
    torch.testing.assert_close(model(x), dense(x))
    bw.sparsify(model, 0.5, calibration=[x], uniform=True)
    assert [layer.sparsity for layer in bw.sparsity_report(model).layers] == [0.5] * 4
    pruner, optimizer = (
        bw.prune.GradualPruner(model, 0.75, steps=3),
        bw.optim.AdamW(model.parameters()),
    )
    for _ in range(4):
        with torch.autocast("cpu"):
            model(x)[0].sum().backward()
        optimizer.step()
        pruner.step(optimizer)
    assert pruner.sparsity == pytest.approx(0.75, abs=0.01)
    program = exported(tmp_path, model, x, dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert_agrees(
        program, lambda batch: (lambda y, state: (y, *state))(*as_torch(model)[0](batch)), x[:3]
    )


def test_bad_input_is_named():
    model = bw.nn.LSTM(4, 8)
    for arguments, message in (
        ([torch.ones(2, 3, 5)], "with 4 in the last"),
        ([torch.ones(0, 3, 4)], "no time step"),
        ([torch.ones(2, 3, 4), (torch.ones(1, 2, 8),) * 2], r"shapes \(1, 3, 8\)"),
    ):
        with pytest.raises(ValueError, match=message):
            model(*arguments)
    with pytest.raises(ValueError, match="proj_size"):
        bw.nn.LSTM(4, 8, proj_size=8)
    with pytest.raises(ValueError, match="multiple of the block"):
        bw.nn.SmallWorldLSTM(4, 10, bw.patterns.dense((10, 10), 4))


def test_the_example_learns_with_equal_parameters(tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text("to be or not to be, " * 200)
    options = "--width", 128, "--steps", 60, "--length", 8, "--batch", 8
    monkeypatch.setattr(sys, "argv", ["train_lstm.py", *map(str, (tmp_path / "text", *options))])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/train_lstm.py"), run_name="__main__")
    sparse, dense = (line.split() for line in capsys.readouterr().out.splitlines())
    # Knowing only each byte's frequency would cost 2.7 bits.
    assert max(float(sparse[1]), float(dense[1])) < 1
    assert int(sparse[-2]) == pytest.approx(int(dense[-2]), rel=0.01)


def test_second_derivatives_are_refused_and_never_dropped():
    model, x = bw.nn.LSTM(4, 4), torch.randn(1, 2, 4, requires_grad=True)
    for y in (model(x)[0], bw.nn.Reused(model.cells[0].hh, [2])(0, x[0])):
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad(y.sum(), x, create_graph=True)
