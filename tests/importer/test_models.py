"""Whole models, as PyTorch and ONNX Runtime write them, beside ONNX Runtime."""

import json
import shutil
import subprocess
import sys
import warnings
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
import transformers
from answers import assert_same
from image_models import save_image_model, save_pictures
from saved_models import LARGE, save_embedder
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from text_models import tiny, tokens
from torch import nn

import blockwright as bw
from blockwright.bench.models import onnx_peer
from blockwright.workflows.demo import read_sentences

TEXTS = read_sentences("calibration.txt")[:12]
TOKEN_AXES = {0: "batch_size", 1: "sequence_length"}


class FirstOutput(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        result = self.model(**dict(zip(self.names, inputs, strict=True)))
        return result if isinstance(result, torch.Tensor) else result[0]


def write_onnx(model, inputs, path, axes=TOKEN_AXES, opset=17):
    path.parent.mkdir(exist_ok=True)
    options = {"input_names": list(inputs), "output_names": ["y"], "opset_version": opset}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            FirstOutput(model, list(inputs)).eval(),
            tuple(inputs.values()),
            path,
            dynamic_axes=dict.fromkeys(inputs, axes),
            dynamo=False,
            **options,
        )
    return path


def run_both(path, inputs, program=None):
    arrays = {name: np.asarray(x) for name, x in inputs.items()}
    peer = onnx_peer.load(path, 1, exact_sums=True)
    return (program or bw.from_onnx(path))(**arrays)["y"], peer(**arrays)


def operators(program):
    return Counter(node.op.name for node in program._definition.graph.all_nodes())


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    model = tiny("BertModel", attn_implementation="eager")
    return write_onnx(model, tokens(9, 5), tmp_path_factory.mktemp("bert") / "model.onnx", opset=14)


@pytest.mark.parametrize(
    ("name", "attention", "opset"),
    [
        ("BertModel", "eager", 14),
        ("BertModel", "sdpa", 17),
        ("DistilBertModel", "sdpa", 20),
        ("RobertaForSequenceClassification", "sdpa", 18),
    ],
)
def test_decomposed_layers_are_recognised(tmp_path, name, attention, opset):
    model = tiny(name, attn_implementation=attention)
    path = write_onnx(model, tokens(9, 5), tmp_path / "model.onnx", opset=opset)
    program = bw.from_onnx(path)
    for inputs in tokens(13, 4, 7), tokens(1):
        np.testing.assert_allclose(*run_both(path, inputs, program), atol=1e-4)
    found = operators(program)
    assert (found["attention"], found["matmul"], found["erf"]) == (2, 0, 0)
    assert program.skips_padding
    narrow = operators(bw.from_onnx(path, activations="int8"))
    assert (narrow["integer_attention"], narrow["linear"]) == (2, 0)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_language_models(tmp_path, name):
    path = write_onnx(tiny(name, use_cache=False), tokens(9, 5), tmp_path / "model.onnx")
    np.testing.assert_allclose(*run_both(path, tokens(12, 12)), atol=2e-4)


def fused_graph():
    """As ONNX Runtime's transformer optimiser leaves an encoder."""
    rng, make = np.random.default_rng(0), onnx.helper.make_node
    shapes = {"words": (150, 32), "places": (40, 32), "qkv": (32, 96), "b": (96,), "w": (32, 32)}
    shapes |= dict.fromkeys(("gain", "shift"), (32,))
    stored = [
        onnx.numpy_helper.from_array(rng.normal(0, 0.3, shape).astype(np.float32), name)
        for name, shape in shapes.items()
    ]
    domain, heads = {"domain": "com.microsoft"}, {"num_heads": 2}
    embedded = ["input_ids", "", "words", "places", "", "gain", "shift", "attention_mask"]
    nodes = [
        make("EmbedLayerNormalization", embedded, ["x", "lengths"], **domain),
        make("Attention", ["x", "qkv", "b", "lengths"], ["a"], **heads, **domain),
        make("SkipLayerNormalization", ["a", "x", "gain", "shift", "shift"], ["n"], **domain),
        make("MatMul", ["n", "w"], ["h"]),
        make("BiasGelu", ["h", "shift"], ["g"], **domain),
        make(
            "MultiHeadAttention", ["g", "n", "x", "b", "attention_mask"], ["m"], **heads, **domain
        ),
        make("FastGelu", ["m", "gain"], ["y"], **domain),
    ]
    info = onnx.helper.make_tensor_value_info
    inputs = [info(name, onnx.TensorProto.INT32, ["b", "n"]) for name in embedded[::7]]
    graph = onnx.helper.make_graph(nodes, "g", inputs, [info("y", 1, ["b", "n", 32])], stored)
    opsets = [onnx.helper.make_opsetid(*pair) for pair in (("", 17), ("com.microsoft", 1))]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)


def test_onnx_runtimes_fused_operators(tmp_path):
    onnx.save(fused_graph(), path := tmp_path / "model.onnx")
    program = bw.from_onnx(path)
    inputs = {name: x.int() for name, x in tokens(13, 4, 7).items()}
    np.testing.assert_allclose(*run_both(path, inputs, program), atol=1e-4)
    assert (operators(program)["attention"], program.skips_padding) == (2, True)
    ours, theirs = run_both(onnx_peer.quantise(path), inputs)
    assert np.abs(ours - theirs).max() < 0.05 * np.abs(theirs).max()


def test_a_dynamically_quantised_graph_is_nearer_to_float_than_onnx_runtime_is(bert):
    path, inputs = onnx_peer.quantise(bert, per_channel=True), tokens(13, 13)
    (ours, theirs), wanted = run_both(path, inputs), run_both(bert, inputs)[1]
    assert np.abs(ours - wanted).mean() < np.abs(theirs - wanted).mean() < 0.05
    program = bw.from_onnx(path, activations="int8")
    assert (operators(program)["integer_linear"], program.skips_padding) == (8, True)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.middle = nn.Sequential(
            nn.MaxPool2d(3, 2, 1), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU6()
        )
        self.up, self.last = nn.ConvTranspose2d(16, 8, 4, 2, 1), nn.Conv2d(24, 2, 1)

    def forward(self, x):
        near = self.down(x)
        far = nn.functional.interpolate(self.up(self.middle(near)), x.shape[2:], mode="bilinear")
        return self.last(torch.cat([near, far], 1))


@pytest.fixture(scope="module")
def unet(tmp_path_factory):
    torch.manual_seed(0)
    axes, path = {0: "n", 2: "height", 3: "width"}, tmp_path_factory.mktemp("unet") / "model.onnx"
    return write_onnx(UNet(), {"x": torch.randn(2, 3, 16, 16)}, path, axes)


def test_a_u_net_takes_any_size(unet):
    program = bw.from_onnx(unet)
    for shape in (1, 3, 9, 14), (3, 3, 20, 7):
        np.testing.assert_allclose(*run_both(unet, {"x": torch.randn(shape)}, program), atol=1e-5)
    fixed = bw.from_onnx(unet, sizes={"height": 8})
    assert str(fixed.inputs["x"]) == "float32[n, 3, 8, width]"
    with pytest.raises(ValueError, match="no size called 'depth'; it has 'height', 'n', 'width'"):
        bw.from_onnx(unet, sizes={"depth": 8})


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_statically_quantised_graph(unet, tmp_path, form):
    from onnxruntime import quantization

    images = iter([{"x": x.numpy()} for x in 3 * torch.randn(4, 1, 3, 16, 16)])
    quantization.quantize_static(
        unet,
        path := tmp_path / "int8.onnx",
        SimpleNamespace(get_next=lambda: next(images, None)),
        getattr(quantization.QuantFormat, form),
        ["Conv", "Relu", "Clip", "MaxPool"],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    inputs = {"x": 2 * torch.randn(2, 3, 12, 12)}
    exact, wanted = run_both(path, inputs)
    assert np.mean(np.abs(exact - wanted) < 1e-5) > 0.9  # a tie may round either way
    program = bw.from_onnx(path, activations="int8")
    assert np.abs(run_both(path, inputs, program)[0] - wanted).mean() < 0.02 * np.abs(wanted).max()
    assert ("round(" in program.disassemble()[0]) == (form == "QOperator")


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_take_any_length(tmp_path, kind):
    layer = kind(5, 7, num_layers=2, bidirectional=True, batch_first=True)
    path = write_onnx(layer, {"input": torch.randn(1, 4, 5)}, tmp_path / "model.onnx")
    np.testing.assert_allclose(*run_both(path, {"input": torch.randn(3, 19, 5)}), atol=1e-5)


def test_zero_blocks_become_sparse_layers(tmp_path):
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.Flatten(), nn.Linear(128, 64), nn.Linear(64, 64))
    for layer, block in (model[0], (16, 1)), (model[2], (16, 4)):
        mask = bw.patterns.random(layer.weight.shape[:2], block, 0.3, seed=0).to_mask()
        mask = torch.tensor(np.kron(mask, np.ones(block)), dtype=torch.float32)
        layer.weight.data *= mask.reshape(*mask.shape, *[1] * (layer.weight.dim() - 2))
    x = torch.randn(2, 16, 4, 4)
    bw.export(model, (x,), tmp_path / "model.bwx")
    path = write_onnx(model, {"input": x}, tmp_path / "model.onnx", {0: "batch"})
    for program in bw.from_onnx(path), bw.runtime.load(tmp_path / "model.bwx"):
        layers = [node.op for node in program._definition.graph.nodes if hasattr(node.op, "outs")]
        assert [op.layout and op.layout.block for op in layers] == [(16, 1), (16, 4), None]
        np.testing.assert_allclose(*program(x).values(), model(x).detach(), atol=1e-5)


def as_onnx_folder(folder, model, inputs, axes=TOKEN_AXES):
    shutil.copytree(
        folder, copy := folder / "converted", ignore=shutil.ignore_patterns("converted")
    )
    (copy / "model.safetensors").unlink()
    write_onnx(model.from_pretrained(folder), inputs, copy / "onnx/model.onnx", axes)
    return copy


@pytest.mark.parametrize(
    "pooling", ["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"]
)
def test_a_folders_tokenizer_and_pooling(tiny_model, command, tmp_path, pooling):
    later = modules.Dense(32, 8), modules.LayerNorm(8), modules.Normalize()
    options = {"prompts": {"query": "the story "}, "include_prompt": pooling == "max"}
    folder = save_embedder(tiny_model("BertModel", **LARGE), *later, pooling=pooling, **options)
    converted = as_onnx_folder(folder, transformers.AutoModel, tokens(9, 5))
    status, _, err = command("export", converted, "-o", tmp_path / "model.bwx")
    assert status == 0, err
    models = bw.pipeline(tmp_path / "model.bwx"), SentenceTransformer(str(folder), device="cpu")
    np.testing.assert_allclose(*(model.encode_query(TEXTS) for model in models), atol=2e-4)


def test_an_image_classifiers_folder(tmp_path, command):
    folder = save_image_model(tmp_path / "vit", "ViTForImageClassification")
    example, axes = {"pixel_values": torch.randn(2, 3, 32, 32)}, dict(enumerate("nchw"))
    converted = as_onnx_folder(folder, transformers.ViTForImageClassification, example, axes)
    paths = list(map(str, save_pictures(tmp_path / "photos", 3)))
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    theirs = transformers.pipeline("image-classification", str(folder), image_processor=processor)
    assert_same(bw.pipeline(bw.from_onnx(converted))(paths), theirs(paths))
    options = "--activations", "int8", "--data", tmp_path / "photos", "--json"
    _, out, _ = command("export", converted / "onnx/model.onnx", "-o", tmp_path / "a.bwx", *options)
    assert json.loads(out)["calibration_items"] == 3


def test_the_command_needs_no_pytorch_and_reads_external_data(bert, tmp_path, command):
    path, out = tmp_path / "model.onnx", tmp_path / "model.bwx"
    onnx.save(
        onnx.load(bert), path, save_as_external_data=True, location="weights", size_threshold=9
    )
    code = "import sys; sys.modules['torch'] = None; from blockwright.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, "export", path, "-o", out], check=True)
    np.testing.assert_allclose(*run_both(bert, tokens(6, 3), bw.runtime.load(out)), atol=1e-4)
    (tmp_path / "weights").write_bytes(b"short")
    assert "weights is truncated" in command("export", path, "-o", out)[2]
    (tmp_path / "weights").unlink()
    assert "weights, which is missing" in command("export", path, "-o", out)[2]


def test_each_row_of_a_tensor_file_calibrates_as_an_item(bert, tmp_path, command):
    np.savez(
        data := tmp_path / "rows.npz", **{name: x.numpy() for name, x in tokens(*[6] * 9).items()}
    )
    options = "--activations", "int8", "--data", data, "-o", tmp_path / "model.bwx"
    status, out, err = command("export", bert, *options)
    assert (status, "9 records" in err, "Calibrated on 9 items" in out) == (0, True, True)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_an_embedding_bag_of_any_size(tmp_path, mode):
    def draw(rows, length):
        return {"input": torch.randint(20, (rows, length))}

    path = write_onnx(nn.EmbeddingBag(20, 6, mode=mode), draw(2, 3), tmp_path / "model.onnx")
    for inputs in draw(1, 1), draw(4, 7):
        np.testing.assert_allclose(*run_both(path, inputs), atol=1e-5)


def test_a_language_models_folder_is_no_embedder(tiny_model):
    folder = tiny_model("GPT2LMHeadModel", use_cache=False)
    converted = as_onnx_folder(folder, transformers.GPT2LMHeadModel, tokens(9, 5))
    assert bw.from_onnx(converted)._definition.notes.task == "next_token"
