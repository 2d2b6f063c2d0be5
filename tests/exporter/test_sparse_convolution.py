import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from guards import guarded, poisoned
from programs import Lambda, assert_agrees, exported, operators
from torch import nn

import blockwright as bw
from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.common.view import View
from blockwright.cpu.conv.launch import ConvCall, ConvLaunch
from blockwright.jit.scalars import f32, q8
from blockwright.program.summary import summarise_file


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def sparse(cls=bw.nn.Conv2d, block=(16, 1), kernel=3, density=0.4, **options):
    return cls(22, 37, kernel, bw.patterns.random((37, 22), block, density, seed=0), **options)


def residual_block(conv):
    norm = (nn.BatchNorm1d if len(conv.kernel_size) == 1 else nn.BatchNorm2d)(37)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.detach().uniform_(0.5, 2)
    return Lambda(
        lambda x, skip, conv, norm: (norm(conv(x)) + skip.movedim(-1, 1)).relu(),
        conv=conv,
        norm=norm,
    ).eval()


def inputs_for(conv, *size):
    x = torch.randn(2, 22, *size)
    return x, torch.randn(conv(x).movedim(1, -1).shape)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"padding": 1}, "sparse_conv"),
        ({"kernel": 1}, "linear"),
        ({"kernel": 1, "stride": 2}, "linear"),
        ({"cls": bw.nn.ConvTranspose2d, "kernel": 2, "stride": 3, "block": (3, 4)}, "sparse_conv"),
    ],
    ids=str,
)
def test_norm_residual_and_activation_join_one_layer(options, name, tmp_path):
    model = residual_block(conv := sparse(**options))
    program = exported(tmp_path, model, *(inputs := inputs_for(conv, 7, 9)))
    assert_agrees(program, model, *inputs)
    assert set(operators(program)) - {"transpose", "slice"} == {name}
    (layer,) = summarise_file(tmp_path / "model.bwx")["layers"]
    assert (layer["block"], layer["fused"]) == (list(conv.layout.block), ["residual", "relu"])
    assert layer["sparsity"] == pytest.approx(1 - conv.layout.density)


@pytest.mark.parametrize(
    ("storage", "error"), [("float16", 1e-3), ("bfloat16", 8e-3), ("int8", 0.015)]
)
def test_every_storage(storage, error, tmp_path):
    model = residual_block(conv := sparse(block=(7, 3), padding=1, stride=2))
    program = exported(tmp_path, model, *(inputs := inputs_for(conv, 12, 9)), storage=storage)
    found, wanted = program(*inputs)["output_0"], model(*inputs).detach().numpy()
    assert summarise_file(tmp_path / "model.bwx")["layers"][0]["storage"] == storage
    assert np.linalg.norm(found - wanted) < error * np.linalg.norm(wanted)
    for run in (program.interpret, bw.to_module(program)):
        np.testing.assert_allclose(found, run(*inputs)["output_0"], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "size", "is_integer"),
    [
        ({"block": (16, 4), "padding": (1, 2), "stride": (2, 1), "kernel": (3, 2)}, (9, 8), True),
        ({"cls": bw.nn.Conv1d, "block": (16, 4), "padding": 1, "dilation": 2}, (19,), True),
        ({"density": 0.1}, (6, 6), False),
        ({"cls": bw.nn.ConvTranspose2d, "block": (16, 4)}, (4, 4), False),
    ],
    ids=str,
)
def test_integers_are_used_or_else_reported(options, size, is_integer, tmp_path):
    model = residual_block(conv := sparse(**options))
    inputs, path = inputs_for(conv, *size), tmp_path / "model.bwx"
    report = bw.export(model, inputs, path, activations="int8")
    program = bw.runtime.load(path)
    assert len(report.float_layers) == operators(program).count("sparse_conv") == (not is_integer)
    wanted = copy.deepcopy(model).double()(*(x.double() for x in inputs)).detach()
    for run in (program, program.interpret, bw.to_module(program)):
        assert (torch.as_tensor(run(*inputs)["output_0"]) - wanted).norm() < 0.015 * wanted.norm()


def test_an_absent_channel_passes_no_nan_and_a_layer_may_have_no_blocks(tmp_path):
    x = torch.randn(2, 22, 5, 5)
    x[:, 3] = torch.nan
    for density in (0.3, 0):
        conv = sparse(density=density)
        assert_agrees(exported(tmp_path, conv, x.nan_to_num()), conv, x)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("window=[3, 1, 1, 1, 3,", "window=[3, 1, 1, 1, 4,"),
        ("window=[3, 1, 1, 1, 3, 1, 1, 1]", "window=[9, 1, 1, 1]"),
        ("window=[3, 1, 1, 1,", "window=[3, 0, 1, 1,"),
        ("window=[3, 1, 1, 1,", "window=[3, 1, 1, -1,"),
        ("size=[5, 5]", "size=[-5, 5]"),
        ("outs=37", "outs=48"),
        ("[37, 22]", "[37, 23]"),
    ],
)
def test_a_damaged_layer_is_refused(old, new, program_text):
    text, tensors = program_text
    assert old in text
    with pytest.raises(bw.FormatError):
        bw.runtime.assemble(text.replace(old, new), tensors)


@pytest.fixture(scope="module")
def program_text(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("conv"), torch.ones(2, 22, 5, 5)
    return exported(folder, sparse(padding=1), x).disassemble()


@pytest.mark.parametrize("at_end", [False, True])
def test_a_layer_stays_inside_its_operands_whatever_size_it_names(at_end, tmp_path):
    conv = sparse(block=(7, 3), padding=1)
    model, (x, skip) = residual_block(conv), inputs_for(conv, 5, 5)
    graph = exported(tmp_path, model, x, skip, storage="int8")._definition.graph
    (node,) = (node for node in graph.nodes if node.op.name == "sparse_conv")
    values, scales, bias = (guarded(value.array, at_end=at_end) for value in node.inputs[1:4])
    x = guarded(x.movedim(1, -1).numpy(), at_end=at_end)
    for size in ((5, 5), (2, 9), (11, 1)):
        op = replace(node.op, size=size)
        skip = guarded(torch.randn(2, *size, 37).numpy(), at_end=at_end)
        y = poisoned(skip.shape, np.float32, at_end=at_end)
        views = (
            View(f32, z.shape, tuple(n // 4 for n in z.strides))
            for z in (np.moveaxis(x, -1, 1), np.moveaxis(y, -1, 1))
        )
        call = ConvCall(conv.layout, op.geometry, False, *views, q8, True, "relu")
        launch = ConvLaunch("forward", call, this_machine())
        memory = poisoned(launch.call.scratch_bytes, np.uint8, at_end=at_end)
        operands = memory, x, values, y, bias, scales, skip
        this_machine().pool.run(launch.call.packer()(*(array.ctypes.data for array in operands)))
        np.testing.assert_allclose(y, op.reference(x, values, scales, bias, skip), atol=1e-5)
