import copy

import guards
import numpy as np
import pytest
import torch
from conv_reference import check, convolutions
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import assert_agrees, exported
from torch import nn
from torch.utils.checkpoint import checkpoint

import blockwright as bw
from blockwright.jit import scratch
from blockwright.ops.conv import on_cpu, operators

SEEDED = {"derandomize": True, "deadline": None, "database": None}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def layer_of(cls=bw.nn.Conv2d, channels=(12, 20), block=(8, 2), kernel=3, **options):
    return cls(*channels, kernel, bw.patterns.random(channels[::-1], block, 0.6, seed=0), **options)


@settings(max_examples=40, **SEEDED)
@given(convolutions([(16, 1), (3, 2)]))
def test_any_geometry_equals_dense(case):
    check(*case)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("block", [(1, 1), (7, 3), (40, 8)], ids=str)
def test_blocks_and_dtypes(block, dtype):
    layer = layer_of(channels=(19, 45), block=block, padding=1, stride=(1, 2), dtype=dtype)
    check(layer, torch.randn(2, 19, 9, 50, dtype=dtype, requires_grad=True))


def guarded_images(images, *, last, at_end):
    moved = images.movedim(1, -1) if last else images
    copy = torch.from_numpy(guards.guarded(moved.numpy(), at_end=at_end))
    return copy.movedim(-1, 1) if last else copy


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(
    ("cls", "block", "kernel", "stride"),
    [
        (bw.nn.Conv2d, (16, 1), 1, 1),
        (bw.nn.Conv2d, (16, 1), 1, 2),
        (bw.nn.Conv2d, (16, 1), 3, 1),
        (bw.nn.ConvTranspose2d, (1, 1), 3, 2),
    ],
)
def test_images_and_scratch_are_guarded(cls, block, kernel, stride, last, at_end, monkeypatch):
    def guard(images):
        return guarded_images(images.detach(), last=last, at_end=at_end)

    def empty(like, channels, size):
        return guard(torch.full((len(like), channels, *size), torch.nan))

    monkeypatch.setattr(on_cpu, "empty_like_images", empty)
    layer = layer_of(cls, (13, 37), block, kernel, padding=kernel // 2, stride=stride)
    with guards.guarded_scratch(at_end=at_end):
        for batch, *size in ((1, 1, 1), (2, 4, 4), (23, 7, 7), (3, 30, 33), (1, 2, 700)):
            check(layer, guard(torch.randn(batch, 13, *size)).requires_grad_(), guard)


@pytest.mark.parametrize("threads", [2, 3, 6])
@pytest.mark.parametrize(("batch", "side"), [(1, 5), (9, 20)])
def test_threads_share_the_pixels_or_else_the_weight(threads, batch, side, monkeypatch):
    machine = on_cpu.machine.current()._replace(threads=threads)
    monkeypatch.setattr(on_cpu.machine, "current", lambda: machine)
    layer = layer_of(channels=(200, 150), block=(16, 1), padding=1)
    x = torch.randn(batch, 200, side, side, requires_grad=True)
    check(layer, x)
    runs = [torch.autograd.grad(layer(x).square().sum(), [x, layer.values]) for _ in range(2)]
    assert all(map(torch.equal, *runs))


def test_scratch_does_not_grow_with_the_batch(monkeypatch):
    sizes, borrow, most = [], scratch.borrow, []
    monkeypatch.setattr(scratch, "borrow", lambda size: sizes.append(size) or borrow(size))
    for batch in (230, 2300):
        layer_of(padding=1)(torch.randn(batch, 12, 11, 9, requires_grad=True)).sum().backward()
        most.append(max(sizes))
    assert most[1] < 1.1 * most[0]


@pytest.mark.parametrize("kernel", [1, 3])
def test_images_may_be_any_view(kernel):
    layer, whole = (
        layer_of(channels=(13, 37), block=(16, 1), kernel=kernel),
        torch.randn(3, 26, 9, 12),
    )
    last = whole.to(memory_format=torch.channels_last)
    for x in (
        whole[::2, ::2, 1:, 2:],
        whole[:, :13, :, ::2],
        whole[:, 13:].mT,
        whole[:1, :1].expand(2, 13, 9, 12),
        last[:, 3:16, ::2, 1:],
    ):
        check(layer, x.requires_grad_())


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_with_an_even_kernel(mode):
    layer = layer_of(kernel=(2, 3), padding="same", dilation=(1, 2), padding_mode=mode)
    check(layer, torch.randn(2, 12, 5, 6, requires_grad=True))


def test_memory_format_single_images_no_images_and_output_size():
    layer, x = layer_of(), torch.randn(2, 12, 6, 6)
    assert layer(x).is_contiguous()
    assert layer(x.to(memory_format=torch.channels_last)).is_contiguous(
        memory_format=torch.channels_last
    )
    torch.testing.assert_close(layer(x[1]), layer(x)[1])
    layer(x[:0]).sum().backward()
    assert not layer.values.grad.any()
    transposed = layer_of(bw.nn.ConvTranspose2d, stride=2)
    torch.testing.assert_close(transposed(x, (14, 13)), transposed.to_dense()(x, (14, 13)))


def test_lists_of_channels_may_overlap_and_an_absent_channel_passes_no_nan():
    groups = [(range(5), range(8)), ([3, 4, 9], range(4, 12)), ([0], [14, 15, 12, 13])]
    layer, connected = bw.nn.Conv1d(11, 16, 3, groups), np.zeros((16, 11), bool)
    for inputs, outputs in groups:
        connected[np.ix_(outputs, inputs)] = True
    assert layer.layout.block == (4, 1)
    assert np.array_equal(layer.to_dense().weight.all(2), connected)
    check(layer, x := torch.randn(2, 11, 7, requires_grad=True))
    assert np.array_equal(
        layer(x.index_fill(1, torch.tensor(9), torch.nan)).isnan()[0, :, 0], connected[:, 9]
    )


@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_grouped_convolution_converts(cls):
    dense, x = cls(6, 8, 3, stride=2, groups=2), torch.randn(1, 6, 7, 7)
    groups = [(range(3), range(4)), (range(3, 6), range(4, 8))]
    torch.testing.assert_close(getattr(bw.nn, cls.__name__).from_dense(dense, groups)(x), dense(x))


@pytest.mark.parametrize("cls", [bw.nn.Conv1d, bw.nn.ConvTranspose1d])
def test_second_derivatives_and_opcheck(cls):
    layer = layer_of(cls, (3, 4), (2, 2), stride=2, padding=1, dtype=torch.float64)
    x = torch.randn(1, 3, 4, dtype=torch.float64, requires_grad=True)
    matrix = layer.row_starts, layer.block_cols, (4, 3), [3, 2, 1, 1], layer.transposed
    rest = *matrix, list(layer(x).shape[2:]), False
    assert torch.autograd.gradgradcheck(
        lambda *tensors: operators.convolve(*tensors, *rest), (x, layer.values, layer.bias)
    )
    torch.library.opcheck(operators.convolve, (x, layer.values, layer.bias, *rest))


def test_compiling_and_autocast():
    layer, x = layer_of(padding=1), torch.randn(2, 12, 6, 6)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    grads = [torch.autograd.grad(run(x).square().sum(), layer.values) for run in (compiled, layer)]
    torch.testing.assert_close(*grads)
    with torch.autocast("cpu"):
        assert layer(x).dtype is torch.bfloat16


def test_weight_norm():
    layer, x = layer_of(block=(8, 5)), torch.randn(2, 12, 6, 6)
    before = layer(x)
    torch.testing.assert_close(bw.nn.weight_norm(layer)(x), before)
    layer.gain.detach().fill_(2)
    lengths = layer.weight.to_dense().flatten(1).norm(dim=1)
    torch.testing.assert_close(lengths[lengths > 0], torch.full_like(lengths[lengths > 0], 2))


@pytest.mark.parametrize("cls", [bw.nn.Conv2d, bw.nn.ConvTranspose2d])
def test_edge_bias_classes_outputs_by_the_taps_that_meet_padding(cls):
    conv = cls(1, 2, 3, bw.patterns.dense((2, 1), 1), stride=2, padding=(2, 1), dilation=(2, 1))
    edges, probe = (
        bw.nn.EdgeBias(conv, (5, 6)),
        cls._dense_class(1, 9, 3, 2, (2, 1), dilation=(2, 1), bias=False),
    )
    probe.weight.detach().copy_(torch.eye(9).view(probe.weight.shape))
    inside = probe(torch.ones(1, 5, 6)).bool()
    # On a larger image, the same outputs show which taps fall between the strides.
    possible = (
        probe(torch.ones(1, 15, 16))[:, 4:, 4:][:, : inside.shape[1], : inside.shape[2]].bool()
        if conv.transposed
        else True
    )
    numbers = {(False,) * 9: 0}
    wanted = [
        numbers.setdefault(tuple(padded_taps), len(numbers))
        for padded_taps in (possible & ~inside).flatten(1).T.tolist()
    ]
    assert edges.classes.flatten().tolist() == wanted
    y = conv(torch.randn(3, 1, 5, 6))
    torch.testing.assert_close(edges(y), y)
    edges.gain.detach().fill_(2), edges.bias.detach().fill_(1)
    torch.testing.assert_close(edges(y), torch.where(edges.classes > 0, 2 * y + 1, y))


def network():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.Conv2d(16, 32, 3, 2, 1, padding_mode="reflect"),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, padding=1, groups=32),
        nn.ConvTranspose2d(32, 16, 2, 2),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(64, 32),
        nn.Linear(32, 4),
    ).eval()


@pytest.mark.parametrize("method", ["least_squares", "second_order"])
def test_sparsify_refits_saves_and_loads(method, tmp_path):
    dense, x = network(), torch.randn(64, 3, 8, 8)
    plain = bw.sparsify(copy.deepcopy(dense), 0.5, block=(8, 1))
    fitted = bw.sparsify(copy.deepcopy(dense), 0.5, block=(8, 1), calibration=[x], method=method)
    report = bw.sparsity_report(fitted).layers
    pruned = [layer for layer in report if layer.block]
    assert [layer.name for layer in pruned] == ["1", "5", "8"]
    assert 2 * sum(one.kept_weights for one in pruned) == sum(one.weights for one in pruned)
    assert (method == "least_squares") == all(layer.sparsity == 0.5 for layer in pruned)
    assert (report[0].note, report[2].note) == ("few input channels", "has groups")
    for count in (2, 6):
        errors = [(model[:count](x) - dense[:count](x)).norm() for model in (fitted, plain)]
        assert errors[0] < 0.7 * errors[1]
    bw.save(fitted, tmp_path / "model")
    assert torch.equal(bw.load(tmp_path / "model", model=network())(x), fitted(x))


def test_a_new_layout_keeps_the_blocks_that_remain_and_their_moments():
    layer, other = layer_of(), bw.patterns.random((20, 12), (8, 2), 0.5, seed=1)
    optimizer = torch.optim.AdamW(layer.parameters())
    layer(torch.randn(1, 12, 4, 4)).sum().backward()
    optimizer.step()
    wanted = bw.nn.Conv2d.from_dense(layer.to_dense(), other)
    bw.set_layout(layer, other, optimizers=[optimizer])
    assert torch.equal(layer.values, wanted.values)
    assert torch.equal(optimizer.state[layer.values]["exp_avg"] != 0, layer.values != 0)
    with pytest.raises(ValueError, match="keeps its block shape"):
        bw.set_layout(layer, bw.patterns.dense((20, 12), 4))


@settings(max_examples=12, **SEEDED)
@given(st.data())
def test_any_geometry_exports(tmp_path_factory, data):
    layer, x = data.draw(convolutions([(16, 1), (3, 2)]))
    program = exported(tmp_path_factory.mktemp("conv"), layer, x.detach(), dynamic_shapes=[None])
    assert_agrees(program, layer.to_dense(), x.detach())


def test_a_pruned_network_exports_for_any_batch_and_size(tmp_path):
    model = bw.sparsify(network(), 0.5)[:6]
    auto = torch.export.Dim.AUTO
    model[1].padding_mode = "zeros"
    program = exported(
        tmp_path, model, torch.randn(2, 3, 8, 10), dynamic_shapes=[{0: auto, 2: auto, 3: auto}]
    )
    assert_agrees(program, model, torch.randn(3, 3, 13, 6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_size": 0}, "kernel_size must be"),
        ({"kernel_size": (1, 2, 3)}, "kernel_size must be an int or 2"),
        ({"stride": 0}, "stride must be"),
        ({"dilation": -1}, "dilation must be"),
        ({"padding": -1}, "padding must be"),
        ({"padding": "full"}, "padding must be"),
        ({"padding": "same", "stride": 2}, "stride of 1"),
        ({"output_padding": 1}, "output_padding"),
        ({"padding_mode": "wrap"}, "padding_mode"),
        ({"layout": [([0], [1]), ([4], [0])]}, r"input channels of group 1\[0\] is 4"),
        ({"layout": [([0], [-1])]}, "output channels of group 0"),
        ({"layout": bw.patterns.dense((4, 4), 2)}, "out_channels, in_channels"),
    ],
)
def test_impossible_layers_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        bw.nn.Conv2d(4, 6, **{"kernel_size": 3, "layout": [([0], [0])]} | options)


def test_bad_images_are_refused():
    for shape, message in (((1, 12, 2, 9), "too small"), ((1, 11, 4, 4), r"needs \[batch, 12\]")):
        with pytest.raises(ValueError, match=message):
            layer_of()(torch.ones(shape))
    with pytest.raises(TypeError, match="float64"):
        layer_of()(torch.ones(1, 12, 4, 4).double())


@pytest.mark.parametrize(
    ("cls", "kernel"), [(bw.nn.Conv2d, (3, 1)), (bw.nn.ConvTranspose2d, (1, 3))]
)
def test_another_kernel_with_as_many_taps_is_not_loaded(cls, kernel, tmp_path):
    saved, other = layer_of(kernel=(1, 3)), layer_of(cls, kernel=kernel)
    with pytest.raises(RuntimeError, match="kernel_size"):
        other.load_state_dict(saved.state_dict())
    bw.save(saved, tmp_path / "model")
    with pytest.raises(bw.FormatError, match="kernel_size"):
        bw.load(tmp_path / "model", model=other.to_dense())


def test_a_direct_call_and_the_operator_agree_and_recompute_for_each_other():
    layer, x = layer_of(padding=1), torch.randn(2, 12, 5, 6, requires_grad=True)
    inputs, grad = [x, *layer.parameters()], torch.randn(2, 20, 5, 6)
    direct = layer(x)
    with torch.profiler.profile() as profile:
        registered = layer(x)
        checkpointed = checkpoint(layer, x, use_reentrant=False)
    assert "blockwright::convolve" in {event.name for event in profile.events()}
    assert type(direct.grad_fn) is not type(registered.grad_fn)
    wanted = torch.autograd.grad(registered, inputs, grad)
    for y in (direct, checkpointed):
        assert torch.equal(y, registered)
        assert all(map(torch.equal, torch.autograd.grad(y, inputs, grad), wanted))
