import itertools

import numpy as np
import pytest
import torch
from programs import operators
from torch import nn

import blockwright as bw
from blockwright.finishing.calibration import MAX_ITEMS, InputSample

INPUTS, OUTLIER = 70, 5


def rows(count, seed, size=100.0):
    x = torch.randn(count, INPUTS, generator=torch.Generator().manual_seed(seed))
    x[:, OUTLIER] *= size
    return x


def make_layer(block=None, density=1.0, outputs=50):
    """As in a trained model, the large input has small weights."""
    dense = nn.Linear(INPUTS, outputs)
    dense.weight.data[:, OUTLIER] /= 100
    if block is None:
        return dense
    return bw.nn.Linear.from_dense(
        dense, bw.patterns.random((outputs, INPUTS), block, density, seed=0)
    )


def error(found, layer, x):
    with torch.no_grad():
        bias = layer(torch.zeros(1, INPUTS)).double()
        wanted = x.double() @ (layer(torch.eye(INPUTS)).double() - bias) + bias
    return np.linalg.norm(np.asarray(found) - wanted.numpy()) / np.linalg.norm(wanted)


@pytest.fixture
def export(tmp_path):
    numbers = itertools.count()

    def run(model, x, data, activations="int8"):
        path = tmp_path / f"{next(numbers)}.bwx"
        report = bw.export(model, x, path, activations=activations, data=data)
        return bw.runtime.load(path), report

    torch.manual_seed(0)
    return run


@pytest.mark.parametrize(
    ("block", "density"), [(None, 1), ((16, 4), 0.5), (32, 0.7), ((8, 2), 0.7)], ids=str
)
def test_an_input_100_times_the_rest_is_smoothed_away(export, block, density):
    layer, x = make_layer(block, density), rows(40, seed=1)
    plain, _ = export(layer, x, None)
    program, report = export(nn.Sequential(layer), x, iter(rows(200, seed=0)))
    assert (report.smoothed_layers, report.float_layers) == (("0",), ())
    assert report.calibration_items == 200
    found = program(x)["output_0"]
    assert error(plain(x)["output_0"], layer, x) > 0.08
    assert error(found, layer, x) < 0.02
    assert error(bw.to_module(program)(x)["output_0"], layer, x) < 0.02
    np.testing.assert_allclose(found, program.interpret(x)["output_0"], atol=2e-6)
    np.testing.assert_array_equal(program(x[7:8])["output_0"], found[7:8])


def test_a_layer_that_smoothing_cannot_save_stays_in_float(export):
    """Large inputs cancel, so their rounding shows however they are scaled."""
    layer, x = nn.Linear(INPUTS, 50), rows(300, seed=0, size=1000)
    x[:, 0] = x[:, 1] = x[:, OUTLIER] / -2
    layer.weight.data[:, [0, 1, OUTLIER]] = layer.weight.data[:, :1].clone()
    program, report = export(nn.Sequential(layer, nn.Linear(50, 8)), x, x)
    assert report.float_layers == ("0",)
    assert operators(program) == ["linear", "integer_linear"]


def test_a_layer_whose_blocks_do_not_suit_integers_is_not_smoothed(export):
    layer, x = make_layer((16, 1), 0.1), rows(40, seed=1)
    program, report = export(layer, x, x)
    assert (operators(program), report.smoothed_layers) == (["linear"], ())
    np.testing.assert_array_equal(program(x)["output_0"], export(layer, x, None)[0](x)["output_0"])


def test_layers_that_share_a_weight_still_do(export):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = make_layer()

        def forward(self, a, b):
            return self.layer(a), self.layer(b)

    model, x = Twice(), (rows(40, seed=1, size=1), rows(40, seed=2))
    program, _ = export(model, x, zip(rows(99, seed=3, size=1), rows(99, seed=4), strict=True))
    assert sum(tensor.dtype == np.int8 for tensor in program.disassemble()[1].values()) == 1
    for found, given in zip(program(*x).values(), x, strict=True):
        assert error(found, model.layer, given) < 0.02


def test_a_table_that_is_tied_to_a_smoothed_layer_is_unchanged(export):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.table = make_layer(outputs=96), nn.Embedding(96, INPUTS)
            self.table.weight = self.head.weight

        def forward(self, ids, x):
            return self.table(ids), self.head(x)

    model, x = Tied(), (torch.arange(96), rows(96, seed=1))
    program, report = export(model, x, [(x[0], rows(96, seed=0))])
    vectors, logits = program(*x).values()
    assert report.smoothed_layers == ("head",)
    np.testing.assert_array_equal(vectors, export(model, x, None)[0](*x)["output_0"])
    assert error(logits, model.head, x[1]) < 0.02


def test_padding_that_comes_with_an_item_is_not_sampled(export):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer = nn.Embedding(9, INPUTS), nn.Linear(INPUTS, 16)
            self.table.weight.data[0, OUTLIER] = 1000

        def forward(self, input_ids, attention_mask):
            return (self.layer(self.table(input_ids)) * attention_mask[..., None]).sum(1)

    model, ids = Pooled(), torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0]])
    x = ids, (ids > 0).long()
    padded, _ = export(model, x, [x])
    bare, _ = export(model, x, [(row[row > 0], torch.ones_like(row[row > 0])) for row in ids])
    np.testing.assert_array_equal(padded(*x)["output_0"], bare(*x)["output_0"])


def test_an_input_that_was_silent_in_the_sample_is_not_amplified(export):
    layer, sample, x = make_layer(), rows(200, seed=0), rows(40, seed=1)
    sample[:, 9], sample[:, 10] = 0, sample[:, 10] * 1e-6
    assert error(export(layer, x, sample)[0](x)["output_0"], layer, x) < 0.02


def test_endless_data_is_cut_short_and_results_repeat(export):
    layer, x = make_layer(), rows(40, seed=1)
    (first, report), (second, _) = (export(layer, x, itertools.cycle(x)) for _ in range(2))
    assert report.calibration_items == MAX_ITEMS
    np.testing.assert_array_equal(first(x)["output_0"], second(x)["output_0"])
    assert export(layer, x, itertools.repeat(rows(4096, seed=0)))[1].calibration_items == 16


def test_rows_are_sampled_from_first_to_last():
    sample = InputSample(1)
    for part in np.arange(10_000, dtype="f").reshape(100, -1, 1):
        sample.add(-part)
    assert sample.peaks == 9999
    assert len(np.unique(sample.rows)) == 512
    assert np.histogram(-sample.rows, 4, (0, 10_000))[0].min() > 90


@pytest.mark.parametrize(
    ("data", "activations", "kind", "message"),
    [
        ([], "int8", ValueError, "data is empty"),
        ("texts.txt", "int8", TypeError, "iterable of items, got one str"),
        (["a text"], "int8", TypeError, "item 1: this program has no tokenizer"),
        ([torch.ones(INPUTS), torch.ones(3)], "int8", ValueError, "item 2: .*needs"),
        ([torch.full((INPUTS,), torch.inf)], "int8", ValueError, "item 1 .* NaN or infinity"),
        ([torch.ones(INPUTS)], "float32", ValueError, "needs activations int8"),
    ],
)
def test_unsuitable_data_is_refused(export, tmp_path, data, activations, kind, message):
    with pytest.raises(kind, match=message):
        export(make_layer(), rows(2, seed=0), data, activations)
    assert not list(tmp_path.iterdir())


def test_the_factors_are_optional_and_checked(export):
    layer, x = make_layer(), rows(40, seed=1)
    text, tensors = (program := export(layer, x, x)[0]).disassemble()
    (name,) = (name for name, tensor in tensors.items() if tensor.shape == (INPUTS,))
    smoothed = x.numpy() * tensors[name]
    for ending in ("", ", _"):  # the first is how the release wrote the node
        plain = bw.runtime.assemble(text.replace(f", @{name}", ending), tensors)
        np.testing.assert_array_equal(plain(smoothed)["output_0"], program(x)["output_0"])
    for wrong in (tensors[name][:-1], tensors[name].astype("float16")):
        with pytest.raises(bw.FormatError, match="factors must be float32"):
            bw.runtime.assemble(text, tensors | {name: wrong})
    with pytest.raises(bw.FormatError, match="it takes 6 operands"):
        bw.runtime.assemble(text.replace(f", @{name}", ", _, _"), tensors)


def test_a_rare_large_pixel_keeps_a_convolution_in_float(export):
    """It sets the range of its whole image, though few of the sampled patches hold it."""
    x = torch.randn(4, 16, 64, 64)
    x[:, :, 9, 9] = 3000
    program, report = export(model := nn.Sequential(nn.Conv2d(16, 32, 3)), x, iter(x))
    assert report.float_layers == ("0",)
    found, wanted = (y[..., 20:, 20:] for y in (program(x)["output_0"], model(x).detach().numpy()))
    assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted)
