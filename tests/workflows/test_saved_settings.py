"""From raw text, an exported file does what the library that saved the model does."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from saved_models import LARGE, edit_json, save_embedder
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import nn

import blockwright as bw
from blockwright.nn.hf.loading import ModelLoader
from blockwright.workflows.demo import read_sentences
from blockwright.workflows.module_model import ModuleModel
from blockwright.workflows.text_model import load_text_model

TEXTS = [*read_sentences("calibration.txt")[:5], "", "The FILM", "the " * 30 + "film " * 30]
PROMPTS = {"query": "the story is ", "document": "a film "}
ENCODER, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"


@pytest.fixture
def export(command, tmp_path):
    def run(folder, *options):
        status, _, err = command("export", folder, "-o", tmp_path / "model.bwx", *options)
        assert status == 0, err
        return bw.runtime.load(tmp_path / "model.bwx")

    return run


@pytest.fixture
def refusal(command, tmp_path):
    def run(folder):
        """The message, which `export` and `prune` share."""
        exporting = command("export", folder, "-o", tmp_path / "model.bwx")
        pruning = command("prune", folder, "--dry-run")
        assert exporting[0] == pruning[0] == 2
        assert exporting[2].splitlines()[-1] == pruning[2].splitlines()[-1]
        assert not (tmp_path / "model.bwx").exists()
        return exporting[2]

    return run


def embed(program, texts=TEXTS):
    return np.stack([outputs["embedding"] for outputs in program.map(texts)])


def embed_for_pruning(folder):
    model = load_text_model(ModelLoader(str(folder)))
    return np.stack(list(ModuleModel(model, model.module).first_outputs(TEXTS)))


def assert_close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, atol=2e-4, rtol=1e-3)


def make_prompted(tiny_model):
    """It has every pooling, with the prompt left out, and a tokenizer that is cut on the left."""
    folder = tiny_model("BertModel", **LARGE)
    edit_json(folder / "tokenizer_config.json", truncation_side="left", padding_side="left")
    every = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "similarity_fn_name": "dot"}
    dense = modules.Dense(6 * 32, 16, use_residual=True)
    save_embedder(folder, dense, pooling=every, include_prompt=False, truncate_dim=12, **options)
    edit_json(folder / ENCODER, max_seq_length=16)
    return folder


def make_decoder(tiny_model):
    """As Qwen3-Embedding is saved, with a limit beyond the tokenizer's and the config's."""
    folder = tiny_model("Qwen3ForCausalLM", num_key_value_heads=1, head_dim=16, **LARGE)
    save_embedder(folder, modules.Normalize(), pooling="lasttoken", prompts=PROMPTS)
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    edit_json(folder / ENCODER, max_seq_length=40)
    return folder


def make_layered(tiny_model):
    """It has every module after the pooling, and older files' ways of saying things."""
    folder = tiny_model("BertForMaskedLM", **LARGE)
    edit_json(folder / "tokenizer_config.json", do_lower_case=False, model_max_length=8)
    norm = modules.LayerNorm(32)
    nn.init.normal_(norm.norm.bias)
    dense = modules.Dense(32, 32, activation_function=nn.SiLU(), use_residual=True)
    later = dense, modules.Dropout(0.5), norm, modules.Dense(32, 8, bias=False)
    save_embedder(folder, *later, prompts=PROMPTS, default_prompt_name="document")
    torch.save(
        load_file(file := folder / "2_Dense/model.safetensors"), file.with_name("pytorch_model.bin")
    )
    file.unlink()
    (folder / ENCODER).unlink()
    options = {"do_lower_case": True, "tokenizer_args": {"truncation_side": "left"}}
    edit_json(folder / "sentence_roberta_config.json", max_seq_length=20, **options)
    edit_json(folder / "config.json", return_dict=False)
    return folder


@pytest.mark.parametrize("make", [make_prompted, make_decoder, make_layered])
def test_embeddings_are_those_of_sentence_transformers(export, tiny_model, make):
    folder = make(tiny_model)
    source, program = SentenceTransformer(str(folder), device="cpu"), export(folder)
    wanted = source.encode(TEXTS, batch_size=1)
    assert_close(embed(program), wanted)
    assert_close(program(TEXTS)["embedding"], wanted)
    assert_close(embed_for_pruning(folder), wanted)
    assert program.prompts == PROMPTS
    for name, prompt in [*PROMPTS.items(), (None, "")]:
        wanted = source.encode(TEXTS, prompt=prompt, batch_size=1)
        assert_close(embed(program.with_prompt(name)), wanted)
    with pytest.raises(ValueError, match="no prompt called 'passage'; it has 'document', 'query'"):
        program.with_prompt("passage")


@pytest.mark.parametrize(("name", "prompt"), [("document", PROMPTS["document"]), ("", "")])
def test_run_takes_the_name_of_a_prompt(command, export, tiny_model, tmp_path, name, prompt):
    export(folder := make_prompted(tiny_model))
    _, out, _ = command("run", tmp_path / "model.bwx", "--text", TEXTS[0], "--prompt-name", name)
    wanted = SentenceTransformer(str(folder), device="cpu").encode(TEXTS[0], prompt=prompt)
    assert_close(np.array(json.loads(out)), wanted)


def test_narrow_embeddings_are_judged_by_their_cosine(command, tiny_model, tmp_path):
    flags = "-o", tmp_path / "model.bwx", "--activations", "int8"
    _, out, err = command("export", make_prompted(tiny_model), *flags)
    assert float(re.search(r"cosine similarity with PyTorch's outputs is (\S+)\.", out)[1]) > 0.99
    assert ("labels" in out, "a good deal" in err) == (False, False)


@pytest.mark.slow
@pytest.mark.parametrize("make", [make_prompted, make_decoder])
def test_pruning_keeps_every_setting(command, export, tiny_model, tmp_path, make):
    folder, pruned = make(tiny_model), tmp_path / "pruned"
    (data := tmp_path / "data.txt").write_text("\n".join(read_sentences("calibration.txt")[:20]))
    status, out, err = command("prune", folder, "--data", data, "-o", pruned)
    assert (status, "cosine similarity" in out) == (0, True), err
    program = export(pruned)
    # With the pruned weights put beside them, the folder's settings are read by their library.
    shutil.copy(folder / "model.safetensors", pruned)
    for saved in (folder, pruned):
        source = SentenceTransformer(str(saved), device="cpu")
        source[0].model = bw.load(pruned)
        assert_close(embed(program), source.encode(TEXTS, batch_size=1))
    sides = {transformers.AutoTokenizer.from_pretrained(f).padding_side for f in (folder, pruned)}
    assert len(sides) == 1

    edit_json(folder / "1_Pooling/config.json", pooling_mode="max")
    (pruned / "model.safetensors").unlink()
    status, _, err = command("prune", folder, "--data", data, "-o", pruned)
    assert (status, "another sentence-transformers set-up" in err) == (2, True)


def test_a_classifier_reads_the_end_that_its_tokenizer_keeps(export, tiny_model):
    folder = tiny_model("BertForSequenceClassification", **LARGE)
    options = {"truncation_side": "left", "model_max_length": 8, "split_special_tokens": True}
    edit_json(folder / "tokenizer_config.json", **options)
    texts, program = ["rain " * 8 + "sun " * 8, *TEXTS, "a [SEP] film"], export(folder)
    wanted = transformers.pipeline("text-classification", str(folder))(texts, truncation=True)
    for outputs, answer in zip(program.map(texts), wanted, strict=True):
        assert program.answer(outputs) == pytest.approx(answer, abs=1e-4)


PAIRS = [(TEXTS[0], text) for text in TEXTS[1:]]
IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.mark.parametrize(
    ("config", "saved"),
    [
        ({}, None),
        ({"sbert_ce_default_activation_function": IDENTITY}, None),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}, None),
        ({}, {"activation_fn": nn.Identity(), "prompts": PROMPTS, "default_prompt_name": "query"}),
    ],
)
def test_a_rerankers_score_is_a_cross_encoders(export, tiny_model, config, saved):
    folder = tiny_model("BertForSequenceClassification", num_labels=1, **LARGE)
    edit_json(folder / "config.json", **config)
    if saved:
        CrossEncoder(str(folder), max_length=15, **saved).save(str(folder), create_model_card=False)
    program = export(folder)
    scores = [program.answer(outputs)["score"] for outputs in program.map(PAIRS)]
    assert_close(scores, CrossEncoder(str(folder), device="cpu").predict(PAIRS))


def test_a_regression_models_score_is_a_pipelines(export, tiny_model):
    options = {"num_labels": 1, "problem_type": "regression"}
    program = export(folder := tiny_model("BertForSequenceClassification", **options, **LARGE))
    (wanted,) = transformers.pipeline("text-classification", str(folder))("a film")
    assert program.answer(program("a film")) == pytest.approx({"score": wanted["score"]}, abs=1e-4)


@pytest.fixture(scope="module")
def embedder(tiny_model):
    return save_embedder(tiny_model("BertModel"), modules.Dense(32, 8), modules.Normalize())


CHAT = {"message": {"method": "forward", "method_output_name": "last_hidden_state"}}


@pytest.mark.parametrize(
    ("file", "setting", "value"),
    [
        (MODEL, "model_type", "SparseEncoder"),
        (MODEL, "default_prompt_name", "absent"),
        (MODEL, "truncate_dim", "128"),
        (MODEL, "a_later_setting", True),
        (ENCODER, "modality_config", CHAT),
        (ENCODER, "transformer_task", "fill-mask"),
        (ENCODER, "query_length", 32),
        (ENCODER, "max_seq_length", 0),
        (ENCODER, "tokenizer_name_or_path", "other/model"),
        ("1_Pooling/config.json", "pooling_mode", "median"),
        ("2_Dense/config.json", "activation_function", "my_package.Tanh"),
        ("2_Dense/config.json", "module_input_name", "token_embeddings"),
        ("3_Normalize/config.json", "module_output_name", "other"),
        ("config.json", "quantization_config", {"quant_method": "gptq", "bits": 4}),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(refusal, embedder, tmp_path, file, setting, value):
    folder = shutil.copytree(embedder, tmp_path / "model")
    edit_json(folder / file, **{setting: value})
    assert setting in refusal(folder)


def edit_module(folder, number, **changes):
    listed = json.loads((folder / "modules.json").read_text())
    listed[number] |= changes
    (folder / "modules.json").write_text(json.dumps(listed))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "1_Pooling/config.json").unlink(), "1_Pooling/config.json is missing"),
        (lambda f: (f / "2_Dense/model.safetensors").unlink(), "2_Dense has no weights"),
        (lambda f: edit_json(f / "2_Dense/config.json", out_features=9), "do not fit"),
        (lambda f: (f / MODEL).write_text("{"), f"{MODEL} is not JSON"),
        (lambda f: edit_json(f / ENCODER, config_args={"is_causal": False}), "is_causal"),
        (lambda f: edit_module(f, 0, type="custom_st.Transformer"), "code of its own"),
        (lambda f: edit_module(f, 0, path="0_Transformer"), "subfolder 0_Transformer"),
        (lambda f: edit_module(f, 2, type="sentence_transformers.models.LSTM"), "module LSTM"),
        (lambda f: edit_module(f, 2, path="../elsewhere"), "outside the model"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "adapter"),
    ],
)
def test_a_folder_that_cannot_be_followed_is_refused(refusal, embedder, tmp_path, damage, message):
    damage(folder := shutil.copytree(embedder, tmp_path / "model"))
    assert message in refusal(folder)


def test_a_classifier_without_its_pooler_is_refused(refusal, tiny_model):
    file = tiny_model("BertForSequenceClassification") / "model.safetensors"
    save_file({key: value for key, value in load_file(file).items() if "pooler" not in key}, file)
    assert "lack 2 tensors, such as bert.pooler" in refusal(file.parent)


def test_weights_in_fp8_are_widened(tiny_model):
    folder = tiny_model("Qwen3ForCausalLM", num_key_value_heads=1, head_dim=16, **LARGE)
    weights = load_file(folder / "model.safetensors")
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        weights[f"{key}_scale_inv"] = torch.full([size // 16 for size in weights[key].shape], 2.0)
        weights[key] = weights[key].to(torch.float8_e4m3fn)
    save_file(weights, folder / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    edit_json(folder / "config.json", quantization_config=settings)
    loaded = load_text_model(ModelLoader(str(folder))).module.state_dict()
    key = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(loaded[key], 2 * weights[key].float())


def test_export_checks_its_tokens_against_transformers(command, tiny_model, tmp_path, monkeypatch):
    """A tokenizer may do part of its work in Python, which no file can carry."""
    call = transformers.BertTokenizer.__call__

    def call_without_digits(self, texts, *rest, **options):
        return call(self, [text.replace("1234", "the the") for text in texts], *rest, **options)

    monkeypatch.setattr(transformers.BertTokenizer, "__call__", call_without_digits)
    status, _, err = command("export", tiny_model("BertModel"), "-o", tmp_path / "model.bwx")
    assert (status, "input_ids differ from those of transformers'" in err) == (1, True)
    assert not any(tmp_path.iterdir())
