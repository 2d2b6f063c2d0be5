import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from parallel_models import assert_same_state, mesh, network, parallel, step
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import blockwright as bw
from blockwright import distributed

pytestmark = pytest.mark.slow

OPTIMIZERS = {
    "torch": partial(torch.optim.AdamW, lr=3e-3),
    "adamw": partial(bw.optim.AdamW, lr=3e-3),
    "adafactor": partial(bw.optim.Adafactor, lr=3e-3),
}


def prune_and_regrow(strategy, optimizer_name, dtype=torch.float32):
    model = network(dtype=dtype)
    wrapped = parallel(model, strategy)
    optimizer, losses, layouts = OPTIMIZERS[optimizer_name](model.parameters()), [], []
    pruner = bw.prune.GradualPruner(model, 0.7, steps=8, every=2, compact_at=0.2, group_lasso=0.1)
    regrower = bw.prune.Regrower(model, steps=30, every=4)
    for number in range(20):
        losses.append(step(wrapped, optimizer, number, strategy, clip=0.5))
        (pruner if number < 10 else regrower).step(optimizer, at=number + 1)
        if number == 9:
            pruner.finish(optimizer)
            wrapped = parallel(model, strategy) if strategy == "plain ddp" else wrapped
        if number % 3 == 0:
            with torch.no_grad():
                wrapped(torch.ones(2, 30, dtype=dtype))
        layouts.append(model[1].layout)
    assert layouts[0].nnz > layouts[9].nnz == layouts[19].nnz
    assert layouts[9] != layouts[19]
    return model, losses


def matches_one_process(strategy, optimizer_name):
    wanted, right = prune_and_regrow("alone", optimizer_name, torch.float64)
    model, losses = prune_and_regrow(strategy, optimizer_name)
    assert losses == pytest.approx(right, rel=2e-6)
    assert_same_state(model, wanted)


@pytest.mark.parametrize(
    ("strategy", "optimizer_name"),
    [
        ("ddp", "torch"),
        ("plain ddp", "adamw"),
        ("fsdp", "torch"),
        ("fsdp by layer", "adamw"),
        ("fsdp", "adafactor"),
    ],
)
def test_twenty_steps_with_a_prune_and_a_regrow_match_one_process(ranks, strategy, optimizer_name):
    ranks(matches_one_process, strategy, optimizer_name)


def gradient_bytes(strategy):
    sent = []

    def counted(state, bucket):
        sent.append(bucket.buffer().nbytes)
        return allreduce_hook(state, bucket)

    def wrap(model):
        wrapper = DistributedDataParallel(model)
        wrapper.register_comm_hook(None, counted)
        assert not wrapper.modules_buffers
        return wrapper

    class Counter(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "reduce_scatter" in str(function):
                sent.append(args[1].nbytes)
            return function(*args, **(kwargs or {}))

    def traffic(layer):
        sent.clear()
        if strategy == "ddp":
            model = distributed.DataParallel(layer, wrap)
        else:
            model = distributed.ShardedDataParallel(layer)
        loss = (2 * model(torch.ones(4, 1024))).sum()
        with Counter():
            loss.backward()
        return sum(sent)

    layout = bw.patterns.random((1024, 1024), (16, 1), 0.1, seed=0)
    return traffic(bw.nn.Linear(1024, 1024, layout)), traffic(nn.Linear(1024, 1024))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_only_the_blocks_present_are_sent(ranks, strategy):
    for sparse, dense in ranks(gradient_bytes, strategy):
        assert dense >= 4 * 1024 * 1024
        assert 0.1 * dense <= sparse <= 0.11 * dense


def refuses_other_layouts():
    def odd_one_out(density):
        model = network()
        if dist.get_rank() == dist.get_world_size() - 1:
            bw.set_layout(model[1], bw.patterns.random((50, 100), 8, density, seed=5))
        return model

    takers = (
        DistributedDataParallel,
        distributed.DataParallel,
        distributed.ShardedDataParallel,
        distributed.check_layouts,
    )
    for take in takers:
        for density, words in ((0.6, "as many in other places"), (0.3, "27 blocks of 8x8")):
            with pytest.raises(ValueError, match=f"layer '1' differs between ranks.*{words}"):
                take(odd_one_out(density))
    with pytest.raises(ValueError, match="differs between ranks"):
        distributed.RowParallel(odd_one_out(0.3)[1], mesh())

    model = network()
    wrapped = distributed.DataParallel(model)
    if dist.get_rank() == 1:
        bw.set_layout(model[0], bw.patterns.random((100, 30), (16, 1), 0.2, seed=1))
    with pytest.raises(ValueError, match="layer '0' differs"):
        wrapped(torch.ones(2, 30))


def test_ranks_with_different_layouts_are_told_which_layer(ranks):
    ranks(refuses_other_layouts)


def plain_wrappers_fail_loudly(folder):
    smaller = bw.patterns.random((50, 100), 8, 0.2, seed=0)
    model = network()
    wrapped = DistributedDataParallel(model)
    bw.set_layout(model[1], smaller)
    with pytest.raises(RuntimeError, match="layer '1' has changed size"):
        wrapped(torch.ones(2, 30))

    layer = network()[0]
    wanted = layer(torch.ones(2, 30))
    fully_shard(layer, mesh=mesh())
    with pytest.raises(ValueError, match="only a part of the model"):
        bw.save(layer, folder / "part.safetensors")
    torch.testing.assert_close(layer(torch.ones(2, 30)), wanted)
    with pytest.raises(RuntimeError, match="ShardedDataParallel"):
        bw.set_layout(layer, bw.patterns.random((100, 30), (16, 1), 0.2, seed=0))
    with pytest.raises(ValueError, match="plain model"):
        distributed.DataParallel(wrapped)


def test_pytorchs_own_wrappers_refuse_what_they_would_get_wrong(pools, tmp_path):
    pools[2](plain_wrappers_fail_loudly, tmp_path)


def accumulates():
    model, wanted = network(), network()
    wrapped, x = distributed.DataParallel(model), torch.randn(2, 2, 5, 30)
    for module in (model, wanted):
        bw.set_layout(module[1], bw.patterns.random((50, 100), 8, 0.2, seed=0))
    with wrapped.no_sync():
        wrapped(x[0, dist.get_rank()]).sum().backward()
    wrapped(x[1, dist.get_rank()]).sum().backward()
    (wanted(x).sum() / 2).backward()
    torch.testing.assert_close(model[1].values.grad, wanted[1].values.grad)


def test_gradients_accumulate_across_a_new_wrapper(pools):
    pools[2](accumulates)


def other_layers_train(strategy):
    def make_model():
        torch.manual_seed(0)
        layout = bw.patterns.random((16, 8), 4, 0.7, seed=0)
        conv, lstm = bw.nn.Conv1d(8, 16, 3, layout), bw.nn.LSTM(16, 16, density=0.5)
        return Tagger(conv, lstm)

    class Tagger(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).permute(2, 0, 1))[0].clone()

    states = []
    for current in ("alone", strategy):
        model = make_model()
        wrapped = parallel(model, current)
        optimizer, average = (
            bw.optim.AdamW(model.parameters()),
            bw.optim.MovingAverage(model.parameters()),
        )
        for blocks in (None, 0.4, 0.0, 0.5):
            if blocks is not None:
                layout = bw.patterns.random((16, 8), 4, blocks, seed=1)
                bw.set_layout(model[0], layout, optimizers=[optimizer, average])
            x = torch.randn(6, 8, 5)
            x = x if current == "alone" else x[dist.get_rank() :: dist.get_world_size()]
            optimizer.zero_grad()
            wrapped(x).square().mean().backward()
            if blocks == 0:
                model[0].values.grad = None  # so that both runs count the same steps
            gates = {model[0]: torch.arange(model[0].layout.nnz) % 2}
            optimizer.step(gates=gates)
            average.step(gates=gates)
        with average.applied():
            states.append(distributed.full_state_dict(model))
    torch.testing.assert_close(*states)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_convolutions_lstms_gates_and_an_emptied_layer(pools, strategy):
    pools[3](other_layers_train, strategy)


def calibrates_together(method):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(24, 64), nn.GELU(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 4)
    ).double()
    batches = [torch.randn(20 + 9 * n, 24).double() * (1 + n) + n for n in range(7)]
    wanted = bw.sparsify(copy.deepcopy(model), 0.6, calibration=batches, method=method)
    local = batches[dist.get_rank() :: dist.get_world_size()]
    options = {"method": method, "group": dist.group.WORLD}
    if method != "magnitude":
        with pytest.raises(ValueError, match="no batches on rank 1"):
            bw.sparsify(model, 0.6, calibration=local * (dist.get_rank() != 1), **options)
    other = copy.deepcopy(model)
    other[0].bias.data += dist.get_rank()
    with pytest.raises(ValueError, match="layer '0' differs between ranks 0 and 1"):
        bw.sparsify(other, 0.6, calibration=local, **options)
    bw.sparsify(model, 0.6, calibration=local, **options)
    assert_same_state(model, wanted, 1e-9)


@pytest.mark.parametrize("method", ["second_order", "least_squares", "magnitude"])
def test_calibration_is_summed_across_ranks(ranks, method):
    ranks(calibrates_together, method)


def splits_a_layer():
    for cls in (distributed.ColumnParallel, distributed.RowParallel):
        layers = [*network(dtype=torch.float64), bw.nn.weight_norm(network(dtype=torch.float64)[0])]
        for layer in layers if cls is distributed.ColumnParallel else layers[:3]:
            split = cls(layer, mesh())
            x = torch.randn(2, 5, layer.in_features, dtype=torch.float64, requires_grad=True)
            dense = layer.weight.to_dense()
            wanted = nn.functional.linear(x, dense, layer.bias)
            wanted = nn.functional.gelu(wanted) if getattr(layer, "activation", None) else wanted
            actual, grad = split(x), torch.randn_like(wanted)
            torch.testing.assert_close(actual, wanted)
            torch.testing.assert_close(
                *(torch.autograd.grad(y, x, grad)[0] for y in (actual, wanted))
            )
            assert_same_state(split, layer, 0)

    states = []
    for strategy in ("alone", "split"):
        model = parallel(network(), strategy)
        optimizer = OPTIMIZERS["adamw"](model.parameters())
        losses = [step(model, optimizer, number, strategy, clip=0.1) for number in range(20)]
        states.append((losses, distributed.full_state_dict(model)))
    torch.testing.assert_close(*states, rtol=0, atol=2e-5)
    with pytest.raises(ValueError, match=r"1 runs of 16 features.*too few"):
        distributed.ColumnParallel(bw.nn.Linear(4, 9, bw.patterns.dense((9, 4), (16, 1))), mesh())
    with pytest.raises(ValueError, match=r"needs \[..., 100\]"):
        distributed.RowParallel(network()[1], mesh())(torch.ones(3, 101))


def test_split_layers_compute_and_train_as_whole_ones(ranks):
    ranks(splits_a_layer)


def splits_attention(block):
    torch.manual_seed(0)
    windows = [bw.masks.sliding_window(192, size, block=16) for size in [192, 192] + [8] * 10]
    mask = bw.Mask.stack(windows, along="heads")
    layer = bw.nn.Attention(
        16, 12, mask, num_kv_heads=6, head_dim=8, alibi=True, dtype=torch.float64
    )
    if block:
        bw.sparsify(layer, 0.5, block=block, include="*")
    split = distributed.HeadParallel(layer, mesh())
    x, context = torch.randn(2, 2, 192, 16, dtype=torch.float64, requires_grad=True)
    for given in ((x,), (x, context)):
        actual, wanted = split(*given), layer(*given)
        torch.testing.assert_close(actual, wanted)
        for y in (actual, wanted):
            y.square().sum().backward(
                inputs=[*split.parameters(), *layer.parameters()], retain_graph=True
            )
        torch.testing.assert_close(
            *(torch.autograd.grad(y.square().sum(), given) for y in (actual, wanted))
        )
    for module in (split, layer):
        torch.optim.SGD(module.parameters(), 0.01).step()
    assert_same_state(split, layer, 1e-9)
    cache = bw.nn.KeyValueCache()
    steps = [split(x[:, :40], cache=cache), split(x[:, 40:], cache=cache)]
    torch.testing.assert_close(torch.cat(steps, 1), layer(x))
    return split.heads


@pytest.mark.parametrize("block", [None, (16, 1), 8])
def test_attention_is_split_by_heads_of_equal_work(ranks, block):
    heads = ranks(splits_attention, block)
    assert sorted(head for rank_heads in heads for head in rank_heads) == list(range(12))
    if block is None:
        assert len(heads[0]) < len(heads[1])  # it has the two that see everything


def blocks_of_a_hub_layout():
    counts = []
    for links in (1, 2, 8):
        layout = bw.patterns.barabasi_albert((256 * 4, 256 * 4), 4, links, seed=links)
        layer = bw.nn.Linear(1024, 1024, layout)
        for cls in (distributed.ColumnParallel, distributed.RowParallel):
            counts.append(cls(layer, mesh()).local.layout.nnz / (layout.nnz / 4))
    return counts


def in_two_dimensions():
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    wanted, model, x = network(), network(), torch.randn(2, 5, 30)
    model[0], model[1] = distributed.split_pair(model[0], model[1], mesh=grid["tensor"])
    wrap = partial(DistributedDataParallel, process_group=grid["data"].get_group())
    wrapped = distributed.DataParallel(model, wrap)
    wrapped(x[grid["data"].get_local_rank()]).mean().backward()
    wanted(x).mean().backward()
    for module in (model, wanted):
        torch.optim.SGD(module.parameters(), 1.0).step()
    assert_same_state(model, wanted)
    with pytest.raises(ValueError, match="pick one"):
        distributed.ColumnParallel(wanted[0], grid)


def test_four_ranks_balance_a_barabasi_albert_layout_and_form_a_grid(pools):
    shares = torch.tensor(pools[4](blocks_of_a_hub_layout))
    assert shares.max() <= 1.05
    assert shares.mean(0).tolist() == pytest.approx([1] * 6)
    pools[4](in_two_dimensions)
    pools[4].close()


def test_a_wrapper_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.DataParallel(network())


def gates_and_averages(strategy):
    states = []
    for current in ("alone", strategy):
        model = network()
        gates = bw.prune.HardConcreteGates(model, initial=-1.0)
        wrapped = parallel(model, current)
        optimizer = bw.optim.AdamW([*model.parameters(), *gates.parameters()], lr=0.1)
        average = bw.optim.MovingAverage(model.parameters(), 0.5)
        for number in range(4):
            step(wrapped, optimizer, number, current)
            average.step()
            with average.applied(), torch.no_grad():
                wrapped(torch.ones(2, 30))
        gates.finish(optimizer)
        states.append(distributed.full_state_dict(model))
    torch.testing.assert_close(*states, rtol=0, atol=2e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_learned_gates_and_evaluating_an_average_match_one_process(pools, strategy):
    pools[2](gates_and_averages, strategy)


def prunes_after_wrapping():
    states = []
    for strategy in ("alone", "ddp"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(30, 64), nn.Linear(64, 4))
        wrapped = parallel(model, strategy)
        pruner = bw.prune.GradualPruner(model, 0.5, steps=3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for number in range(5):
            step(wrapped, optimizer, number, strategy)
            pruner.step(optimizer)
            if dist.get_rank() == 0:
                with torch.no_grad():
                    wrapped(torch.ones(2, 30))
        states.append(model.state_dict())
    torch.testing.assert_close(*states)


def test_layers_may_become_sparse_later_and_one_rank_may_evaluate(pools):
    pools[2](prunes_after_wrapping)
