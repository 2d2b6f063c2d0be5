"""Every row of the table against float64, and a made-up format that only the table knows."""

import pickle

import numpy as np
import pytest
import torch
from layout_cases import normal
from programs import Lambda, assert_agrees, exported
from torch import nn

import blockwright as bw
from blockwright.program.graph import Type
from blockwright.weights import table
from blockwright.weights.blocks import cut_into_strips, join_blocks
from blockwright.weights.int8 import Int8Format

# The largest error in a weight, as a share of its output's largest. A new format needs a line.
ERRORS = {"float32": 0, "float16": 2**-11, "bfloat16": 2**-8, "int8": 1 / 254, "int4": 1 / 6}
SHAPE = 50, 70

every_format = pytest.mark.parametrize(
    "row", table.FORMATS, ids=lambda row: f"{row.name} for {row.activations}"
)


def make_weight(block):
    """The matrix, its layout, and its blocks, which hold NaN past the matrix's edges."""
    matrix = (normal(*SHAPE) * np.geomspace(0.01, 100, SHAPE[0])[:, None]).astype("f")
    matrix[3] = 0
    layout = block and bw.patterns.random(SHAPE, block, 0.7, seed=0)
    to_blocks = (lambda dense: layout.pack(dense).mT) if layout else cut_into_strips
    blocks = np.where(to_blocks(np.ones_like(matrix)), to_blocks(matrix), np.nan)
    return (layout.unpack(layout.pack(matrix)) if layout else matrix), layout, blocks


def assert_rounds_to(found, matrix, row):
    bound = ERRORS[row.name] * abs(matrix.astype(float)).max(1, keepdims=True) * (1 + 1e-4)
    assert found.dtype == np.float64
    assert (abs(found - matrix) <= bound).all()


def type_of(array):
    return None if array is None else Type(array.dtype.name, array.shape)


@every_format
@pytest.mark.parametrize("block", [None, (16, 4), (8, 2), (16, 1), (3, 5)], ids=str)
def test_a_stored_weight_is_read_back_within_its_rounding(row, block):
    matrix, layout, blocks = make_weight(block)
    stored = row.store(blocks, SHAPE[0], layout)
    reader = table.stored_format(stored.values.dtype.name, stored.format.activations)
    types = type_of(stored.values), type_of(stored.scales)
    assert reader.verify(*types, SHAPE[0], stored.layout) == SHAPE[1]
    reader.verify_values(stored.values)
    unpacked = reader.unpack(stored.values, stored.scales, stored.layout, np.float64)
    assert np.isfinite(unpacked).all()
    assert_rounds_to(join_blocks(unpacked, SHAPE[0], stored.layout), matrix, row)


@every_format
def test_packing_in_chunks_gives_what_storing_gives(row, monkeypatch):
    matrix, layout, blocks = make_weight((16, 4))
    stored = row.store(blocks, SHAPE[0], layout)
    if stored.layout != layout:  # int4 fills its strips out
        layout, blocks = stored.layout, stored.layout.pack(matrix).mT
    starts = layout.row_starts
    monkeypatch.setattr("blockwright.weights.base._CHUNK_ELEMENTS", 1)
    values, scales = row.pack(layout, lambda first, end: blocks[starts[first] : starts[end]])
    np.testing.assert_array_equal(values, stored.values, strict=True)
    unpacked = row.unpack(values, scales, layout, np.float64)
    assert_rounds_to(join_blocks(unpacked, SHAPE[0], layout), matrix, row)


@every_format
@pytest.mark.parametrize("block", [None, (16, 4)], ids=str)
def test_a_weight_that_kernels_would_misread_is_refused(row, block):
    _, layout, blocks = make_weight(block)
    _, layout, values, scales = row.store(blocks, SHAPE[0], layout)
    for arrays, outs in [
        ((values[1:], scales), SHAPE[0]),
        ((values[..., 1:], scales), SHAPE[0]),
        ((np.zeros(values.shape, np.int32), scales), SHAPE[0]),
        ((values, np.ones(SHAPE[0], "f") if scales is None else None), SHAPE[0]),
        ((values, np.ones(SHAPE[0] - 1, "f")), SHAPE[0]),
        ((values, scales), SHAPE[0] + 32),
    ]:
        with pytest.raises(ValueError, match=r"weight|layout"):
            row.verify(*map(type_of, arrays), outs, layout)


class FourBitLevels(Int8Format):
    max_level = 7


@pytest.fixture
def _with_four_bits(monkeypatch):
    monkeypatch.setattr(table, "FORMATS", (*table.FORMATS, FourBitLevels("q4", dtype="int8")))


def round_to_four_bits(weight):
    scales = abs(weight).reshape(len(weight), -1).max(1) / 7
    scales = np.where(scales, scales, 1)
    return (np.rint(weight.T / scales) * scales).T


@pytest.mark.usefixtures("_with_four_bits")
def test_a_new_format_works_in_a_packed_linear():
    weight, x = normal(*SHAPE).astype("f"), normal(3, SHAPE[1], seed=1).astype("f")
    layer = pickle.loads(pickle.dumps(bw.PackedLinear(weight, storage="q4")))
    assert layer.storage == "q4"
    np.testing.assert_array_equal(layer.unpack(), round_to_four_bits(weight))
    np.testing.assert_allclose(layer(x), x @ round_to_four_bits(weight).astype(float).T, atol=1e-4)
    assert table.describe_storages().endswith("int8 or q4")


@pytest.mark.usefixtures("_with_four_bits")
def test_a_new_format_is_exported_and_loaded(tmp_path):
    def forward(ids, image, words, dense, sparse, conv):
        return sparse(dense(words(ids)).relu()), conv(image)

    torch.manual_seed(0)
    layout = bw.patterns.random(SHAPE, (16, 1), 0.5, seed=0)
    layers = {
        "words": nn.Embedding(90, 64),
        "dense": nn.Linear(64, 70),
        "sparse": bw.nn.Linear(70, 50, layout),
        "conv": nn.Conv2d(3, 5, 3),
    }
    model, inputs = Lambda(forward, **layers), (torch.randint(90, (2, 5)), torch.randn(2, 3, 6, 6))
    program = exported(tmp_path, model, *inputs, storage="q4")

    for name in ("words", "dense", "conv"):
        weight = layers[name].weight.detach().numpy()
        weight[...] = round_to_four_bits(weight)
    values = layers["sparse"].values.detach().numpy()
    values[...] = layout.pack(round_to_four_bits(layout.unpack(values)))
    assert_agrees(program, model, *inputs)

    with pytest.raises(ValueError, match="int8 activations need int8 or int4 storage, got 'q4'"):
        exported(tmp_path, model, *inputs, storage="q4", activations="int8")


@pytest.mark.parametrize(("step", "base"), [(17, -127), (16, -112), (1, -128)])
def test_an_int4_group_whose_bytes_would_overflow_is_refused(step, base):
    row, _, values, _ = table.formats_for("int8")["int4"].store(
        make_weight(None)[2], SHAPE[0], None
    )
    values.reshape(-1)[-2:] = step, base % 256
    with pytest.raises(ValueError, match="pass 127"):
        row.verify_values(values)
