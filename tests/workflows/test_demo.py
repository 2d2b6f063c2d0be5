import copy
import json
import sys

import pytest
import torch
import transformers

import blockwright as bw
from blockwright import cli
from blockwright.core import timing
from blockwright.nn.hf.loading import ModelLoader
from blockwright.workflows import demo
from blockwright.workflows.text_model import load_text_model


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `blockwright demo`, with one short round of timing."""
    timed = timing.interleave
    monkeypatch.setattr(timing, "interleave", lambda runs, **_: timed(runs, rounds=1, seconds=0))

    def run(model, *options):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["blockwright", "demo", "--model", str(model), *options])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    return run


MODELS = [
    ("BertForSequenceClassification", {}, "same_label", 6, 1),
    ("BertForSequenceClassification", {"num_labels": 1}, "mean_score_difference", 6, 0),
    ("BertForMaskedLM", {}, "mean_cosine_similarity", 6, 1),
    ("GPT2LMHeadModel", {}, "same_next_token", 4, 1),
]


@pytest.mark.slow
@pytest.mark.parametrize(("class_name", "options", "measure", "layers", "perfect"), MODELS)
def test_each_kind_of_model_is_measured(
    command, tiny_model, monkeypatch, class_name, options, measure, layers, perfect
):
    folder = tiny_model(class_name, **options)
    status, output, progress = command(folder, "--json")
    result = json.loads(output)
    assert status == 0
    assert "Pruning" in progress
    assert (result["sparsity"], result["pruned_layers"]) == (0.5, layers)
    assert result["agreement"]["measure"] == measure
    assert [latency["sentences"] for latency in result["latencies"]] == [1, 8, 32]
    whole, pruned = result["model_size"], result["pruned_layers_size"]
    assert 0.5 < pruned["sparse_bytes"] / pruned["dense_bytes"] < 0.6
    saved = pruned["dense_bytes"] - pruned["sparse_bytes"]
    assert whole["dense_bytes"] - whole["sparse_bytes"] == saved

    monkeypatch.setattr(demo, "SPARSITY", 0)
    unpruned = json.loads(command(folder, "--json")[1])["agreement"]["value"]
    assert unpruned == pytest.approx(perfect, abs=1e-6)


def test_agreement_falls_when_nearly_everything_is_removed(command, tiny_model, monkeypatch):
    folder = tiny_model("GPT2LMHeadModel", initializer_range=0.5)
    half = json.loads(command(folder, "--json")[1])["agreement"]["value"]
    monkeypatch.setattr(demo, "SPARSITY", 0.99)
    assert json.loads(command(folder, "--json")[1])["agreement"]["value"] < half < 1


def test_the_table_goes_to_standard_output(command, tiny_model):
    status, output, _ = command(tiny_model("BertForSequenceClassification"))
    assert status == 0
    for text in ("Removed 50%", "Latency, 32 x", "Size, whole model", "same label for"):
        assert text in output
    assert "Loading" not in output


def assert_refused(outcome, message):
    status, output, errors = outcome
    assert (status, output) == (2, "")
    error = errors[errors.index("error:") :]
    assert message in error
    assert error.count("\n") == 1


def test_a_missing_model_gives_one_message(command, tmp_path):
    assert_refused(command(tmp_path / "absent"), "there is no such folder")
    assert_refused(command(tmp_path), "holds no config.json")
    assert_refused(command("not a/valid/name"), "give the name of a model")


@pytest.mark.parametrize(
    ("files", "content", "message"),
    [
        ("config.json", "{", "cannot load model"),
        ("model.safetensors", "damaged", "its weights must be there"),
        ("model.safetensors", None, "its weights must be there"),
        ("tokenizer*", None, "tokenizer"),
    ],
)
def test_a_damaged_folder_gives_one_message(command, tiny_model, files, content, message):
    folder = tiny_model("BertModel")
    for file in folder.glob(files):
        if content is None:
            file.unlink()
        else:
            file.write_text(content)
    assert_refused(command(folder), message)


def test_a_head_without_weights_is_refused(command, tiny_model):
    folder = tiny_model("BertModel")
    config = folder / "config.json"
    config.write_text(config.read_text().replace("BertModel", "BertForSequenceClassification"))
    assert_refused(command(folder), "such as classifier.bias")


@pytest.mark.parametrize("config", [transformers.T5Config, transformers.ViTConfig])
def test_other_kinds_of_model_are_refused(command, tmp_path, config):
    config().save_pretrained(tmp_path)
    assert_refused(command(tmp_path), "a causal language model is needed")


def test_a_models_code_is_never_run(command, tmp_path):
    marker = tmp_path / "imported"
    (tmp_path / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_refused(command(tmp_path), "never runs such code")
    assert not marker.exists()


def test_agreement_is_measured_on_other_sentences_than_the_refit():
    calibration, unseen = map(demo.read_sentences, ("calibration.txt", "comparison.txt"))
    assert len({*calibration, *unseen}) == len(calibration) + len(unseen)
    assert all(calibration + unseen)


def test_agreement_is_of_what_the_model_answers(tiny_model):
    """An embedding is pooled as the model says, and a set of labels must be the same in full."""
    sentences = demo.read_sentences("comparison.txt")

    def compare(folder):
        model = load_text_model(ModelLoader(str(folder)))
        sparse, batch = bw.sparsify(copy.deepcopy(model.module), 0.5), model.encode(sentences)
        outputs = [module(**batch)[0].detach() for module in (model.module, sparse)]
        return demo._measure_agreement(model, sparse, sentences).value, *outputs

    folder = tiny_model("BertModel", initializer_range=0.3)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    value, dense, sparse = compare(folder)
    cosines = torch.cosine_similarity(dense[:, 0], sparse[:, 0])
    assert value == pytest.approx(cosines.mean().item(), 1e-4)

    settings = {"num_labels": 5, "problem_type": "multi_label_classification"}
    folder = tiny_model("BertForSequenceClassification", initializer_range=0.3, **settings)
    value, dense, sparse = compare(folder)
    assert value == pytest.approx(((dense > 0) == (sparse > 0)).all(1).double().mean().item())
