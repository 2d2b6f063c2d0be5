import json

import pytest
import torch
import transformers

import blockwright as bw
from blockwright.core import timing
from blockwright.nn.hf.loading import PRUNE_RECORD
from blockwright.prune import second_order
from blockwright.workflows import quality, recovery
from blockwright.workflows.demo import read_sentences
from blockwright.workflows.output_folder import OutputFolder

SENTENCES = read_sentences("calibration.txt")[:60]
LARGE = {"initializer_range": 0.3}


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    timed = timing.interleave
    monkeypatch.setattr(
        timing, "interleave", lambda runs, **_: timed(runs, rounds=1, seconds=0.001)
    )


@pytest.fixture(scope="module")
def classifier(tiny_model):
    return tiny_model("BertForSequenceClassification", **LARGE)


@pytest.fixture
def prune(command, tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(SENTENCES))

    def run(model, *options, status=0):
        files = "--data", tmp_path / "data.txt", "-o", tmp_path / "out"
        ended, out, err = command("prune", model, *files, *options)
        assert ended == status, err
        return json.loads(out) if "--json" in options else out or err

    return run


def measures(result):
    return {score["measure"]: (score["dense"], score["sparse"]) for score in result["quality"]}


def test_a_classifier_works_in_a_pipeline_and_scores_as_reported(prune, classifier, tmp_path):
    rows = [f"{text}\tlabel_{i % 2}" for i, text in enumerate(SENTENCES)]
    (tmp_path / "dev.tsv").write_text("\n".join(["Sentence\tLabel", *rows]))
    options = "--sparsity", "75%", "--eval", tmp_path / "dev.tsv"
    result = prune(classifier, *options, "--json")
    assert result["sparsity"] == 0.75
    assert result["size"]["sparse_bytes"] < result["size"]["dense_bytes"]
    accuracies = []
    for model in str(classifier), bw.load(tmp_path / "out"):
        pipeline = transformers.pipeline(
            "text-classification", model, tokenizer=str(tmp_path / "out")
        )
        found = [answer["label"] for answer in pipeline(SENTENCES, truncation=True, max_length=24)]
        accuracies.append(sum(label == f"LABEL_{i % 2}" for i, label in enumerate(found)) / 60)
    assert measures(result)["accuracy"] == pytest.approx(accuracies)
    assert not (tmp_path / "out" / "unfinished").exists()
    table = prune(classifier, *options)  # finished, so it is only shown again
    assert all(word in table for word in ("accuracy", "latency", "size", "75.0% sparse"))
    relabelled = (tmp_path / "dev.tsv").read_text().replace("label_1", "label_0")
    (tmp_path / "dev.tsv").write_text(relabelled)
    assert "another --eval" in prune(classifier, *options, status=2)


@pytest.mark.parametrize(
    ("name", "options", "label", "expected"),
    [
        ("BertForSequenceClassification", {"num_labels": 1}, "{}.5", "correlation"),
        (
            "BertForSequenceClassification",
            {"num_labels": 3, "problem_type": "multi_label_classification"},
            "[{}]",
            "micro F1",
        ),
        ("BertModel", {}, "{}", "top-10 overlap"),
        ("GPT2LMHeadModel", {}, "{}", "perplexity"),
    ],
)
def test_each_kind_of_model_is_pruned_and_recovers(
    prune,
    tiny_model,
    tmp_path,
    name,
    options,
    label,
    expected,
):
    rows = [f"{a}\t{a[::-1]}\t{label.format(i % 3)}" for i, a in enumerate(SENTENCES)]
    (tmp_path / "dev.tsv").write_text("\n".join(["premise\thypothesis\tlabel", *rows]))
    given = (
        "--eval",
        tmp_path / "dev.tsv",
        "--recover",
        "0.3s",
        "--block",
        "8x4",
        "--max-length",
        16,
    )
    result = prune(tiny_model(name, **options, **LARGE), *given, "--json")
    assert result["sparsity"] == pytest.approx(0.5, abs=0.005)
    assert result["recovery"]["steps"] > 0
    assert result["timings"][-1]["what"] == "training step"
    assert expected in measures(result)
    assert type(bw.load(tmp_path / "out")).__name__ == name


@pytest.fixture
def _a_second_a_step(monkeypatch):
    """Recovery's clock, so that nothing depends on how fast the machine is."""
    ticks = iter(range(10**6))
    monkeypatch.setattr(recovery, "time", type("Clock", (), {"monotonic": lambda: next(ticks)}))


@pytest.mark.usefixtures("_a_second_a_step")
@pytest.mark.parametrize(
    ("owner", "name", "calls"), [(second_order, "refit_layer", 5), (recovery.Recovery, "_step", 25)]
)
def test_a_killed_run_resumes_to_the_same_model(
    prune, classifier, tmp_path, monkeypatch, owner, name, calls
):
    options = classifier, "--recover", "40s", "--json"
    prune(*options)
    (tmp_path / "out").rename(tmp_path / "whole")
    original, made = getattr(owner, name), []

    def dying(*arguments):
        made.append(1)
        if len(made) == calls:
            raise ArithmeticError
        return original(*arguments)

    monkeypatch.setattr(owner, name, dying)
    with pytest.raises(ArithmeticError):
        prune(*options)
    assert "another --sparsity" in prune(
        classifier, "--recover", "40s", "--sparsity", 0.6, status=2
    )
    assert prune(*options)["recovery"]["steps"] == 40
    assert len(made) <= (7 if name == "refit_layer" else 45)
    states = (bw.load(tmp_path / folder).state_dict() for folder in ("out", "whole"))
    torch.testing.assert_close(*states)


def test_an_interrupted_run_says_how_to_resume(prune, command, classifier, tmp_path, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("blockwright.workflows.prune._PruningJob.prune", interrupted)
    assert "Repeat the command to resume" in prune(classifier, status=130)
    status, _, error = command("export", tmp_path / "out", "-o", tmp_path / "model.bwx")
    assert (status, "its pruning is unfinished" in error) == (2, True)


@pytest.mark.usefixtures("_a_second_a_step")
def test_recovery_improves_on_one_shot(prune, tiny_model, tmp_path):
    model, options = tiny_model("BertModel", **LARGE), ("--sparsity", 0.9, "--json")
    # Sixty sentences are too few to learn what holds for others.
    options += "--eval", tmp_path / "data.txt"
    once = measures(prune(model, *options))["cosine similarity"][1]
    (tmp_path / "out").rename(tmp_path / "once")
    assert measures(prune(model, *options, "--recover", "300s"))["cosine similarity"][1] > once


@pytest.mark.usefixtures("_a_second_a_step")
@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        (["--max-drop", "0.33"], 0.29, 0.31),
        (["--max-drop", "90%"], 0.79, 0.81),
        (["--max-drop", "0.78", "--recover", "80s"], 0.7, 0.78),
        (["--max-drop", "0.33", "--recover", "8s"], 0.29, 0.31),
    ],
)
def test_max_drop_gives_the_sparsest_within_it(prune, classifier, monkeypatch, options, low, high):
    def scores(_, module):
        layers = [layer for layer in bw.sparsity_report(module).layers if layer.block]
        density = sum(layer.kept_weights for layer in layers) / 8192
        return [quality.QualityScore("accuracy", 1, density)]

    monkeypatch.setattr(quality.QualityEvaluator, "score", scores)
    assert low < prune(classifier, "--sparsity", 0.8, *options, "--json")["sparsity"] <= high


@pytest.mark.usefixtures("_a_second_a_step")
def test_structured_pruning_recovers_and_exports(prune, command, classifier, tmp_path):
    assert "neither --block" in prune(classifier, "--structured", "--block", "16x4", status=2)
    result = prune(classifier, "--structured", "--recover", "10s", "--json")
    assert (result["block"], result["sparsity"] > 0.35) == (None, True)
    assert "by heads and neurons" in prune(classifier, "--structured", "--recover", "10s")
    assert command("export", tmp_path / "out", "-o", tmp_path / "model.bwx")[0] == 0


def test_a_folder_of_the_first_release_is_not_taken_for_a_structured_one(
    prune, classifier, tmp_path
):
    prune(classifier, options := "--calibration-tokens=500")
    record = json.loads((file := tmp_path / "out" / PRUNE_RECORD).read_text())
    del record["settings"]["--structured"]
    file.write_text(json.dumps(record))
    assert "another --structured" in prune(classifier, options, "--structured", status=2)
    prune(classifier, options)


def test_an_impossible_max_drop_fails_and_writes_no_model(prune, tiny_model, tmp_path):
    model = tiny_model("BertModel", **LARGE)
    message = prune(model, "--max-drop", 0, "--sparsity", 0.2, status=1)
    assert "no model of 5%" in message
    assert "20% lost 0." in message
    assert not (tmp_path / "out" / "blockwright.safetensors").exists()


def test_the_dry_run_needs_no_data_and_gets_the_size_right(command, prune, classifier, tmp_path):
    status, out, _ = command("prune", classifier, "--dry-run", "--block", "8", "--json")
    rows = json.loads(out)["predictions"]
    assert (status, len(rows)) == (0, 3 * 3 * 2)
    assert all(0 < row["sparse_layers_seconds"] < row["sparse_seconds"] for row in rows)
    assert "whole model" in prune(classifier, "--dry-run")
    assert not (tmp_path / "out").exists()
    size = prune(classifier, "--block", "8", "--json")["size"]["sparse_bytes"]
    assert rows[0]["sparse_bytes"] == size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sparsity", "1"], "must be in [0, 1)"),
        (["--sparsity", "nan"], "must be in [0, 1)"),
        (["--recover", "30"], "with its unit"),
        (["--max-length", "999"], "--max-length must be from 5 to 24"),
        (["--device", "abacus"], "--device 'abacus' cannot be used"),
        (["--data", "missing.csv"], "No such file"),
        (["--eval", "empty.csv"], "is empty"),
        (["--eval", "unknown.csv"], "line 2: the label 'maybe'"),
        (["-o", "."], "already holds something else"),
        (["-o", "empty.csv"], "is a file"),
    ],
)
def test_bad_input_is_refused_before_any_work(
    prune, classifier, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.csv").touch()
    (tmp_path / "unknown.csv").write_text("text,label\nfine,maybe\n")
    assert message in prune(classifier, *options, status=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "block"),
    [
        ((), (16, 1)),
        (("--device", "cuda:1"), (64, 64)),
        (("--device", "cuda", "--block", "16x4"), (16, 4)),
    ],
)
def test_a_gpu_gets_square_blocks_by_default(prune, classifier, monkeypatch, options, block):
    given = []
    monkeypatch.setattr("blockwright.workflows.prune.run_prune", lambda one, *_: given.append(one))
    assert ("--block 16x1" in prune(classifier, *options)) == (block == (64, 64))
    assert given[0].block == block


def test_the_table_flags_apply_and_the_reading_is_told(command, classifier, tmp_path):
    (data := tmp_path / "a.csv").write_text("Satz:Nr\nthe film:1\nthe end:2\n")
    flags = "--header", "--delimiter", ":", "-o", tmp_path / "out"
    status, _, err = command("prune", classifier, "--data", data, *flags)
    assert (status, "header on line 1, text in column 'Satz', 2 records" in err) == (0, True)


def test_a_model_with_nothing_to_prune_is_refused(prune, tiny_model, tmp_path):
    model = tiny_model("BertForSequenceClassification", num_hidden_layers=0)
    assert "nothing to prune" in prune(model, status=2)
    assert not (tmp_path / "out").exists()


def test_roberta_is_given_no_more_tokens_than_it_has_positions(prune, tiny_model):
    model = tiny_model("RobertaModel", pad_token_id=0, type_vocab_size=2)
    assert "from 5 to 23" in prune(model, "--max-length", 24, status=2)
    assert "short of 80.0%" in prune(model, "--block", 128, "--sparsity", 0.8)


def test_the_texts_that_were_cut_are_counted(prune, classifier):
    tokens = transformers.AutoTokenizer.from_pretrained(classifier)(SENTENCES)["input_ids"]
    lengths = list(map(len, tokens))
    assert 14 in lengths
    cut = sum(length > 14 for length in lengths)
    assert f"--data cut at --max-length 14: {cut}." in prune(classifier, "--max-length", 14)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with OutputFolder(tmp_path, {}).lock(), pytest.raises(ValueError, match="another run"):
        OutputFolder(tmp_path, {}).lock().__enter__()
