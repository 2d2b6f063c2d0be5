"""Resizing, transposed convolution, sorting, scatters and recurrence, at sizes that vary."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim
from versions import needs_torch_2_13

import blockwright as bw


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.fixture
def check(tmp_path):
    def run(function, example, *others, axes=(0,), atol=1e-5):
        """The kernels, the interpreter and the module, each on every set of inputs."""
        model, path = Function(function).eval(), tmp_path / "model.bwx"
        dims = tuple(dict.fromkeys([a for a in axes if a < x.dim()], Dim.AUTO) for x in example)
        bw.export(model, example, path, dynamic_shapes=None if axes == (0,) else list(dims))
        program, module = bw.runtime.load(path), bw.to_module(path)
        for inputs in example, *others:
            with torch.no_grad():
                wanted = torch.utils._pytree.tree_leaves(model(*inputs))
                for runner in program, program.interpret, module:
                    for found, right in zip(runner(*inputs).values(), wanted, strict=True):
                        np.testing.assert_allclose(found, right, 1e-5, atol, strict=True)
        return program

    torch.manual_seed(0)
    return run


def images(*sizes, channels=4):
    return [(torch.randn(batch, channels, *sides),) for batch, *sides in sizes]


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest", "scale_factor": 2},
        {"mode": "nearest", "size": (7, 30)},
        {"mode": "nearest-exact", "scale_factor": 0.75},
        {"mode": "bilinear", "scale_factor": 1.5},
        {"mode": "bilinear", "size": (1, 23), "align_corners": True},
        {"mode": "bicubic", "size": (5, 31)},
        {"mode": "bicubic", "scale_factor": 2, "align_corners": True},
    ],
)
def test_resizing(check, options):
    inputs = images((2, 12, 10), (1, 5, 17), (3, 8, 3))
    check(lambda x: F.interpolate(x, **options), *inputs, axes=(0, 2, 3), atol=2e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 2, "stride": 2},
        {"kernel_size": 3, "stride": 2, "padding": 1, "output_padding": 1},
        {"kernel_size": (4, 1), "stride": (2, 3), "groups": 2, "bias": False},
        {"kernel_size": 3, "stride": 2, "dilation": 2, "padding": 1, "groups": 4},
    ],
)
def test_transposed_convolution(check, options):
    check(nn.ConvTranspose2d(4, 8, **options), *images((2, 6, 7), (1, 9, 3)), axes=(0, 2, 3))


def test_convolutions_of_one_and_three_axes(check):
    check(nn.ConvTranspose1d(4, 6, 5, 3, 2), *images((2, 6), (1, 11)), axes=(0, 2))
    check(nn.Sequential(nn.Conv3d(4, 6, 2, padding=1), nn.MaxPool3d(2)), *images((2, 3, 4, 5)))


@pytest.mark.parametrize("options", [{}, {"ceil_mode": True}, {"dilation": 2}])
@needs_torch_2_13
def test_padded_max_pooling_at_any_size(check, options):
    inputs = images((2, 12, 14), (1, 7, 8), (1, 5, 33), (2, 5, 6))
    check(nn.MaxPool2d(3, 2, 1, **options), *inputs, axes=(0, 2, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int16])
@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable(check, dtype, descending):
    inputs = [(torch.randint(-9, 9, shape).to(dtype),) for shape in ((3, 70), (1, 1), (40, 5))]
    if dtype.is_floating_point:
        inputs[0][0][0, :5] = torch.tensor([np.nan, -0.0, np.inf, -np.nan, -np.inf])
    check(lambda x: [x.sort(stable=True, dim=d, descending=descending) for d in (0, 1)], *inputs)


def test_top_k(check):
    inputs = [(torch.randn(shape),) for shape in ((3, 500), (64, 4001), (1, 5))]
    check(lambda x: (x.topk(5), x.topk(1, 0, largest=False), x.argsort(stable=True)), *inputs)


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_scatters(check, reduce):
    def scatter(x, index, updates):
        reduced = [
            x.scatter_reduce(1, index, updates, reduce, include_self=s) for s in (True, False)
        ]
        return *reduced, x.scatter(1, index, 2.5), x.scatter_add(1, index, updates)

    inputs = [(torch.randn(n, 6), torch.randint(6, (n, 4)), torch.randn(n, 4)) for n in (3, 1, 9)]
    program = check(scatter, *inputs)
    with pytest.raises(bw.runtime.LayerError, match="index 6 is out of range"):
        program(inputs[1][0], torch.full((1, 4), 6), inputs[1][2])


def test_assignment_by_index(check):
    def assign(x, rows, values):
        y, z = x.clone(), x.clone()
        y[rows], z[:, rows, rows] = values, values[:, 0, 0]
        return (
            y,
            z,
            x.index_put((rows % 2,), values, accumulate=True),
            x.index_add(0, rows % 2, values),
        )

    inputs = torch.randn(5, 5, 20), torch.tensor([3, -1, 0]), torch.randn(3, 5, 20)
    check(assign, inputs, axes=())


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum"},
        {"mode": "mean", "padding_idx": 2},
        {"mode": "max", "include_last_offset": True},
    ],
)
def test_embedding_bags(check, options):
    bag = nn.EmbeddingBag(9, 20, **options)
    cases = (11, [0, 4, 4, 11]), (6, [0, 1, 6])
    inputs = [(torch.randint(9, (count,)), torch.tensor(starts)) for count, starts in cases]
    program = check(bag, *inputs)
    with pytest.raises(bw.runtime.LayerError, match="out of range"):
        program(inputs[0][0], torch.tensor([0, 5, 4, 11]))
    check(bag, (torch.randint(9, (3, 5)),), (torch.randint(9, (1, 8)),))


def test_remainders_of_reals_are_exact(check):
    a, b = (torch.randn(400) * 10 ** torch.empty(400).uniform_(-36, 36) for _ in "ab")
    a[:6], b[:6] = torch.tensor([[1, np.inf, np.nan, -5, -0.0, 6], [0, 1, 1, np.inf, 2, -3]])
    program = check(torch.fmod, (torch.randn(50), torch.randn(50)), atol=0)
    with np.errstate(invalid="ignore"):
        wanted = np.fmod(a.numpy(), b.numpy())
    np.testing.assert_array_equal(program(a, b)["output_0"], wanted)
    check(lambda x, y: (x % y, x % 0.7), (9 * torch.randn(50), torch.randn(50)))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(5, 18, 2, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(5, 18, bias=False, proj_size=3),
        lambda: nn.GRU(5, 18, 2, bidirectional=True),
        lambda: nn.RNN(5, 18, nonlinearity="relu"),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_at_any_length(check, layer):
    check(layer(), *((torch.randn(*sizes, 5),) for sizes in ((3, 4), (1, 1), (40, 33))))


def test_a_recurrent_layer_runs_in_int8_and_is_not_batched_along_time(tmp_path):
    model, x = nn.LSTM(16, 32), torch.randn(6, 4, 16)
    wrapper = Function(lambda x: model(x)[0])
    wrapper.layer = model
    bw.export(wrapper, (x,), tmp_path / "a.bwx", activations="int8")
    program = bw.runtime.load(tmp_path / "a.bwx")
    np.testing.assert_allclose(program(x)["output_0"], model(x)[0].detach(), atol=0.02)
    assert (
        program.disassemble()[0].count("integer_linear"),
        program._definition.notes.batches,
    ) == (2, False)


SMALL_RESNET = {
    "embedding_size": 8,
    "hidden_sizes": [8, 16],
    "depths": [1, 1],
    "layer_type": "basic",
}


def make_segformer():
    sizes = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_attention_heads": [1, 2]}
    stages = {"sr_ratios": [2, 1], "patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2]}
    config = transformers.SegformerConfig(
        num_encoder_blocks=2, decoder_hidden_size=16, **sizes, **stages
    )
    return transformers.SegformerForSemanticSegmentation(config)


def make_detr():
    layers = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("ffn_dim", 32), ("attention_heads", 2))
    }
    backbone = transformers.ResNetConfig(**SMALL_RESNET, out_features=["stage2"])
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, **layers)
    return transformers.DetrForObjectDetection(config)


@pytest.mark.slow
@pytest.mark.parametrize("make", [make_segformer, make_detr])
def test_vision_models_export_at_any_size(tmp_path, make):
    model, path = make().eval(), tmp_path / "model.bwx"
    dims = {"pixel_values": dict.fromkeys((0, 2, 3), Dim.AUTO)}
    bw.export(model, (torch.randn(2, 3, 64, 80),), path, dynamic_shapes=dims)
    x = torch.randn(1, 3, 97, 70)
    np.testing.assert_allclose(
        bw.runtime.load(path)(x)["logits"], model(x).logits.detach(), atol=1e-4
    )
