import copy
import json
import random
import sys
import zlib
from pathlib import Path

import pytest
import torch
from nn_helpers import (
    is_input_major,
    make_sparse,
    pattern,
    sparse_layer,
    sparse_layers,
    tiny_transformer,
)
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import blockwright as bw


def dense_model():
    encoder = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0)
    return nn.Sequential(nn.Linear(6, 8), encoder, nn.Linear(8, 3, bias=False))


def sparse_model():
    model = make_sparse(dense_model())
    model[0].activation = "gelu"
    bw.nn.weight_norm(model[2]).gain.detach().normal_()
    return model


def assert_same_state(actual, expected):
    assert [type(m) for m in actual.modules()] == [type(m) for m in expected.modules()]
    for tensors in (nn.Module.named_parameters, nn.Module.named_buffers):
        torch.testing.assert_close(dict(tensors(actual)), dict(tensors(expected)), rtol=0, atol=0)


def rewrite(path, change):
    """Apply `change(header, tensors)` to a file and repair its checksums, as the docs define."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["blockwright"])
    change(header, tensors)
    manifest = header["manifest"]
    manifest["checksums"] = {name: zlib.crc32(t.numpy().tobytes()) for name, t in tensors.items()}
    header["checksum"] = zlib.crc32(json.dumps(manifest, separators=(",", ":")).encode())
    save_file(tensors, path, {"blockwright": json.dumps(header)})


def assert_refused(path, model, message):
    before, modules = copy.deepcopy(model), list(model.modules())
    with pytest.raises(bw.FormatError, match=message) as caught:
        bw.load(path, model=model)
    assert str(path) in str(caught.value)
    assert list(model.modules()) == modules
    assert repr(model) == repr(before)
    assert_same_state(model, before)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("start", ["dense", "sparse", "meta"])
def test_round_trip_into_a_given_model(start, dtype, path):
    source = sparse_model().to(dtype)
    bw.set_layout(source[1].linear2, pattern(density=0.0, shape=(8, 12)))
    bw.save(source, path)
    model = dense_model().to("meta" if start == "meta" else dtype)
    if start == "sparse":
        bw.nn.weight_norm(make_sparse(model, block=(2, 2))[0])
    assert bw.load(path, model=model) is model
    assert_same_state(model, source)
    assert repr(model) == repr(source)
    assert all(is_input_major(layer.values) for layer in sparse_layers(model).values())
    assert all(parameter.requires_grad for parameter in model.parameters())
    x = torch.randn(4, 6, dtype=dtype)
    assert torch.equal(model(x), source(x))


def test_a_given_model_keeps_its_dtype_mode_and_frozen_parameters(path):
    source = sparse_model()
    bw.save(source, path)
    model = bw.load(path, model=dense_model().double().eval().requires_grad_(False))
    assert_same_state(model, source.double())
    assert not any(module.training for module in model.modules())
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_a_bare_layer_and_a_compiled_wrapper(path):
    layer = sparse_layer()
    bw.save(torch.compile(layer, backend="eager"), path)
    assert_same_state(bw.load(path, model=nn.Linear(15, 22)), layer)


def test_ties_and_shared_modules_are_stored_once_and_restored(path):
    shared, twin, norm = sparse_layer(), sparse_layer(), nn.LayerNorm(4)
    twin.values = shared.values
    norm.weight.data, norm.bias.data = torch.randn(2, 4)
    source = nn.ModuleList([shared, shared, twin, norm])
    bw.save(source, path)
    assert [name for name in load_file(path) if name.endswith("values")] == ["0.values"]
    dense = nn.Linear(15, 22)
    model = bw.load(path, model=nn.ModuleList([dense, dense, nn.Linear(15, 22), nn.LayerNorm(4)]))
    assert model[0] is model[1]
    assert model[0].values is model[2].values
    assert_same_state(model, source)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "t5"])
def test_transformers_models_are_rebuilt(family, dtype, path):
    source, within, inputs = tiny_transformer(family)
    make_sparse(source, within).to(dtype)
    bw.save(source, path)
    model = bw.load(path)
    assert_same_state(model, source)  # ties and unsaved buffers included
    assert model.config.id2label == source.config.id2label
    assert torch.equal(model(**inputs).logits, source(**inputs).logits)


def test_generation_and_attention_settings_are_kept(path):
    source, within, inputs = tiny_transformer("gpt2")
    source.set_attn_implementation("eager")
    source.generation_config.max_new_tokens = 3
    bw.save(make_sparse(source, within), path)
    model = bw.load(path)
    assert model.config._attn_implementation == "eager"
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.generation_config.max_new_tokens == 3
    assert torch.equal(model.generate(**inputs), source.generate(**inputs))


def test_code_that_a_file_names_is_never_imported(path, monkeypatch):
    (path.parent / "planted.py").write_text("class Model: pass")
    monkeypatch.syspath_prepend(path.parent)
    bw.save(tiny_transformer("bert")[0], path)

    def describe(**fields):
        rewrite(path, lambda header, _: header["manifest"]["transformers"].update(fields))

    def plant(header, _):
        header["manifest"]["transformers"]["config"].update(
            auto_map={"AutoModel": "planted.Model"},
            attn_implementation="planted",
            _attn_implementation_internal="planted",
            experts_implementation="planted",
        )

    rewrite(path, plant)
    describe(attention="planted")
    assert "planted" not in repr({**vars(bw.load(path).config), "_name_or_path": ""})
    for name in ("planted.Model", "pipeline", "AutoModel", "BertConfig", 3):
        describe(model_class=name)
        with pytest.raises(bw.FormatError, match="not a PreTrainedModel built into"):
            bw.load(path)
    describe(model_class="BertModel", config={"backbone": "planted"})
    with pytest.raises(bw.FormatError, match="outside transformers"):
        bw.load(path)
    describe(config={"hidden_size": 7})
    with pytest.raises(bw.FormatError, match="cannot build a model from its config"):
        bw.load(path)
    assert "planted" not in sys.modules


def test_other_architectures_need_a_model(path):
    source = tiny_transformer("bert")[0]
    source.__class__ = type("BertForSequenceClassification", (type(source),), {})
    for model in (source, sparse_model()):
        bw.save(model, path)
        with pytest.raises(bw.FormatError, match=r"model=\.\.\."):
            bw.load(path)


def test_folders(tmp_path):
    source = sparse_model()
    with pytest.raises(bw.FormatError, match=r"has no blockwright\.safetensors"):
        bw.load(tmp_path)
    with pytest.raises(FileNotFoundError):
        bw.load(tmp_path / "absent")
    for folder in (tmp_path, f"{tmp_path}/new/folder/"):
        bw.save(source, folder)
        assert_same_state(bw.load(folder, model=dense_model()), source)
    first, second = tmp_path.rglob("blockwright.safetensors")
    assert first.read_bytes() == second.read_bytes()


def test_an_interrupted_save_leaves_the_old_file(path, monkeypatch):
    def interrupted(tensors, temporary, metadata):
        temporary.write_bytes(b"half")
        raise KeyboardInterrupt

    path.write_bytes(b"old")
    monkeypatch.setattr("blockwright.nn.io.checkpoint.save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bw.save(sparse_model(), path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_bad_arguments_are_named(path):
    with pytest.raises(TypeError, match="got OrderedDict"):
        bw.save(sparse_model().state_dict(), path)
    with pytest.raises(TypeError, match="got type"):
        bw.load(path, model=nn.Linear)
    with pytest.raises(ValueError, match="'values' is on the meta device"):
        bw.save(sparse_layer(device="meta"), path)
    bw.save(sparse_model(), path)
    model = dense_model()
    model.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="'table' is on the meta device"):
        bw.load(path, model=model)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x7f"), "tensor .* checksum"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"gelu", b"relu")), "manifest"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda path: torch.save({}, path), r"torch\.save"),
        (lambda path: save_file({"a": torch.ones(1)}, path), r"not one that blockwright\.save"),
    ],
)
def test_damaged_and_foreign_files(damage, message, path):
    bw.save(sparse_model(), path)
    damage(path)
    assert_refused(path, dense_model(), message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(version=3), "format version 3"),
        (lambda _, tensors: tensors["2.block_cols"].add_(99), "layer '2'.*outside the range"),
        (lambda _, tensors: tensors.pop("1.norm1.bias"), "lacks '1.norm1.bias'"),
        (lambda _, tensors: tensors.update(more=torch.ones(1)), "holds 'more'"),
        (lambda _, t: t.update({"0.bias": t["0.bias"].int()}), "'0.bias' is torch.int32"),
        (lambda h, _: h["manifest"]["layers"]["2"].update(activation="tanh"), "'tanh'"),
        (lambda h, _: h["manifest"]["layers"].update({"2": 1}), "'layers'"),
        (lambda h, _: h["manifest"].update(attention=None), "'attention'"),
        (lambda h, _: h["manifest"].update(attention=["0"]), "'0' is a MultiheadAttention"),
        (lambda h, _: h["manifest"].update(tied={"a": "b"}), "ties 'a' to 'b'"),
    ],
)
def test_bad_contents_under_good_checksums(change, message, path):
    bw.save(sparse_model(), path)
    rewrite(path, change)
    assert_refused(path, dense_model(), message)
    assert_refused(path, make_sparse(dense_model(), block=(2, 2)), message)


@pytest.mark.parametrize(
    ("name", "module", "message"),
    [
        ("2", nn.Linear(7, 3, bias=False), r"\[3, 8\].*\(3, 7\)"),
        ("2", nn.Linear(8, 3), "lacks '2.bias'"),
        ("2", nn.ReLU(), "the model's is a ReLU"),
        ("1", nn.ReLU(), "'1.self_attn', which the model lacks"),
        ("1.norm2", nn.LayerNorm(9), r"shape \(8,\), but the model's has \(9,\)"),
    ],
)
def test_a_model_that_does_not_fit(name, module, message, path):
    bw.save(sparse_model(), path)
    model = dense_model()
    model.set_submodule(name, module)
    assert_refused(path, model, message)


def test_a_model_that_ties_what_differs_in_the_file(path):
    bw.save(sparse_model(), path)
    model = dense_model()
    model[1].norm1.bias = model[1].norm1.weight
    assert_refused(path, model, "the model ties them")


def test_a_changed_byte_is_refused_or_harmless(path):
    source, rng = sparse_model(), random.Random(0)
    bw.save(source, path)
    original = path.read_bytes()
    for _ in range(150):
        data = bytearray(original)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        try:
            model = bw.load(path, model=dense_model())
        except bw.FormatError:
            continue
        assert_same_state(model, source)


def test_a_version_1_file_still_opens():
    """The file must never be regenerated: it stands for those that users have stored."""
    model = nn.Sequential(nn.Linear(3, 5), nn.MultiheadAttention(4, 2), nn.LayerNorm(2))
    bw.load(Path(__file__).with_name("version_1.safetensors"), model=model)
    assert model[0].layout == bw.Layout([[1, 0], [0, 1], [1, 1]], (2, 2), (5, 3))
    assert model[0].activation == "relu"
    expected = [[0, 1, 0], [3, 4, 0], [0, 0, 8], [0, 0, 11], [12, 13, 14]]
    assert model[0].weight.to_dense().tolist() == expected
    assert model[1].k_proj.layout == bw.patterns.dense((4, 4), (4, 1))
    assert model[1].k_proj.gain.tolist() == [1, 2, 3, 4]
    assert model[2].bias is model[2].weight
