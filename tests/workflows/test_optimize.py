"""`optimize` on tiny models, with a clock and speeds that do not depend on the machine."""

import itertools
import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from generating_models import save_generator, save_whisper
from image_models import save_image_model, save_pictures
from saved_models import save_embedder
from sentence_transformers import SentenceTransformer

import blockwright as bw
from blockwright.cli import optimize as cli
from blockwright.core import timing
from blockwright.program.operators.products import WeightProduct
from blockwright.tasks.regression import RegressionTask
from blockwright.workflows.demo import read_sentences
from blockwright.workflows.optimizing import call, candidates, job, speed, student, teacher
from blockwright.workflows.optimizing.data import UserData, read_data
from blockwright.workflows.optimizing.quality import QualityMeter, drop_with_margin
from blockwright.workflows.optimizing.resemblance import weigh_by_resemblance
from blockwright.workflows.optimizing.settings import OptimizeSettings

WORDS = sorted(set(re.findall(r"\w+", " ".join(read_sentences("calibration.txt")).lower())))
WIDE = {"initializer_range": 0.1}


def make_texts(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS[:40], k=rng.randint(4, 9))) for _ in range(count)]


def write_lines(path, lines):
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.fixture(autouse=True)
def _machine(monkeypatch):
    """A look at the clock takes a second. A file's speed goes by its first stage's bytes."""
    clock = SimpleNamespace(monotonic=itertools.count().__next__)
    for module in (cli, candidates, student, teacher):
        monkeypatch.setattr(module, "time", clock)
    for module in (call, job):
        monkeypatch.setattr(module, "monotonic", clock.monotonic)
    for module in (candidates, job, speed):
        monkeypatch.setattr(module, "seconds_for_each", lambda prepare, most: 0.05)
    monkeypatch.setattr(speed, "_ROUNDS", 1)
    monkeypatch.setattr(timing, "sample", lambda run, seconds: [(run() and 1.0) or 1.0])
    measure = speed.SpeedMeter.measure

    def by_bytes(speed_meter, file):
        measure(speed_meter, file)
        files = (bw.runtime.load(x)._definition for x in (file.with_stem("1"), file))
        nodes = (one.entries.get("first_stage", one).graph.nodes for one in files)
        dense, ours = (
            2000
            + sum(
                node.inputs[1].type.nbytes for node in graph if isinstance(node.op, WeightProduct)
            )
            for graph in nodes
        )
        return speed.Speed(ours / dense, speed_meter.speed.throughput * dense / ours)

    def share_evenly(*arguments):
        """The kernels' real times would decide which heads are pruned."""
        shares = speed.time_branches(*arguments)
        assert 0 < sum(shares) < 1
        return [0.5 / np.count_nonzero(shares) * (share > 0) for share in shares]

    monkeypatch.setattr(speed.SpeedMeter, "measure", by_bytes)
    monkeypatch.setattr("blockwright.workflows.optimizing.rounds.time_branches", share_evenly)


@pytest.fixture(scope="module")
def classifier(tiny_model):
    folder = tiny_model("BertForSequenceClassification", 2, **WIDE)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    encoded = transformers.AutoTokenizer.from_pretrained(folder)(
        make_texts(200), padding=True, return_tensors="pt"
    )
    with torch.no_grad():  # so that it gives both labels, and surely
        model.classifier.weight *= 100
        model.classifier.bias -= model(**encoded).logits.mean(0)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def texts(tmp_path):
    return write_lines(tmp_path / "data.txt", make_texts(300))


def label_texts(model, texts, path):
    labels = [
        row["label"] for row in transformers.pipeline("text-classification", str(model))(texts)
    ]
    return write_lines(path, ["text,label", *map(",".join, zip(texts, labels, strict=True))])


def draw_labels(model, texts, path):
    """Labels for which the model's probabilities are right, as the proxy takes them to be."""
    rng, classify = random.Random(0), transformers.pipeline("text-classification", str(model))
    labels = [
        rng.choices(rows, [row["score"] for row in rows])[0]["label"]
        for rows in classify(texts, top_k=None)
    ]
    return write_lines(path, ["text,label", *map(",".join, zip(texts, labels, strict=True))])


def test_the_file_is_the_fastest_within_the_budget_and_scores_as_reported(
    command, classifier, tmp_path
):
    texts = label_texts(classifier, make_texts(700), tmp_path / "train.csv")
    held_back = label_texts(classifier, make_texts(200, 1), tmp_path / "dev.csv")
    output, kept, page = tmp_path / "model.bwx", tmp_path / "kept", tmp_path / "page.html"
    status, out, err = command(
        *("optimize", classifier, "--data", texts, "--eval", held_back, "-o", output, "--json"),
        *("--max-drop", "30%", "--time", "300s", "--keep", kept, "--report", page),
    )
    assert status == 0, err
    report = json.loads(out)
    rows, chosen = report["candidates"], report["chosen"]
    assert [one["precision"] for one in rows[:3]] == ["float32", "int8", "int8"]
    assert chosen["layers"]
    assert chosen["file_bytes"] == output.stat().st_size
    within = [one["throughput"] for one in rows if one["is_within_budget"]]
    assert chosen["is_within_budget"]
    assert 1.03 * chosen["throughput"] >= max(within)
    assert report["seconds"] <= 306
    assert not list(tmp_path.glob("*unfinished"))

    measured = json.loads(command("evaluate", output, "--data", held_back, "--json")[1])
    assert report["quality"]["original"] == 1
    assert report["quality"]["value"] == measured["quality"][0]["value"]
    assert report["quality"]["interval"][0] <= 0.3
    assert page.read_text().count("data:image/svg+xml") == 2

    in_torch = transformers.pipeline("text-classification", bw.load(kept), tokenizer=str(kept))
    both = ([row["label"] for row in f(make_texts(50))] for f in (in_torch, bw.pipeline(output)))
    assert np.equal(*both).mean() > 0.9
    assert command("export", kept, "-o", tmp_path / "again.bwx")[0] == 0


@pytest.mark.slow
def test_an_interrupted_run_leaves_a_valid_file_and_resumes(
    command, classifier, texts, tmp_path, monkeypatch
):
    output, train, calls = tmp_path / "model.bwx", student.Student.train, itertools.count(1)

    def interrupt_the_second(*arguments):
        if next(calls) == 2:
            raise KeyboardInterrupt
        train(*arguments)

    monkeypatch.setattr(student.Student, "train", interrupt_the_second)
    arguments = "optimize", classifier, "--data", texts, "-o", output, "--time", "300s"
    status, _, first = command(*arguments, "--max-drop", "40%")
    assert (status, "Repeat the command" in first) == (130, True)
    assert output.read_bytes() == (tmp_path / "model.bwx.unfinished/2.bwx").read_bytes()
    status, _, err = command(*arguments, "--max-drop", "9%")
    assert (status, "another --max-drop" in err) == (2, True)
    status, out, err = command(*arguments, "--max-drop", "40%")
    assert (status, "Resuming after 3 candidates" in err) == (0, True)
    assert re.findall(r"Exporting candidate (\d+)", err)[0] == "4"
    assert "as fast as dense int8" in out


@pytest.mark.slow
def test_a_model_that_loses_too_much_alone_serves_as_a_first_stage(command, classifier, tmp_path):
    texts = write_lines(tmp_path / "train.txt", make_texts(2000))
    held_back = draw_labels(classifier, make_texts(300, 1), tmp_path / "dev.csv")
    output = tmp_path / "model.bwx"
    report = bw.optimize(classifier, texts, output, max_drop=0.1, time=200, eval=held_back)
    cascade, rows = report.chosen.cascade, report.candidates
    assert [rows[n].is_within_budget for n in (cascade.first, cascade.second)] == [False, True]
    assert 0 < cascade.deferred <= 0.6
    assert report.quality.interval[0] <= 0.1
    measured = json.loads(command("evaluate", output, "--data", held_back, "--json")[1])
    assert report.quality.value == measured["quality"][0]["value"]
    assert "It is a cascade" in str(report)
    report.save_html(tmp_path / "page.html")
    assert "first stage" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_an_embedder_of_long_texts_keeps_the_whole_model_for_queries(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(student.Student, "train", lambda *arguments: None)
    monkeypatch.setattr("blockwright.workflows.optimizing.rounds._LEAST_TRAINING", 0.75)
    model = save_embedder(tiny_model("BertModel", 2, max_position_embeddings=256, **WIDE))
    documents = [". ".join(make_texts(16, seed)) for seed in range(300)]
    data, output = write_lines(tmp_path / "data.txt", documents), tmp_path / "model.bwx"
    report = bw.optimize(model, data, output, max_drop=0.14, time=400)
    cascade, rows = report.chosen.cascade, report.candidates
    assert [rows[n].is_within_budget for n in (cascade.first, cascade.second)] == [False, True]
    assert (cascade.second, cascade.deferred) == (1, 0)
    assert "go to the unpruned model" in str(report)
    texts = [make_texts(1)[0], documents[0]]
    errors = bw.pipeline(output).encode(texts) - SentenceTransformer(str(model)).encode(texts)
    assert 3 * np.linalg.norm(errors[0]) < np.linalg.norm(errors[1])


@pytest.mark.slow
def test_when_pruning_loses_too_much_it_delivers_int8(classifier, texts, tmp_path, monkeypatch):
    def ruin(self, *arguments):
        self.model.classifier.weight.data *= -1

    monkeypatch.setattr(student.Student, "train", ruin)
    monkeypatch.setattr("blockwright.workflows.optimizing.rounds._LEAST_TRAINING", 0.75)
    report = bw.optimize(classifier, texts, tmp_path / "model.bwx", max_drop=0.1, time=400)
    assert report.chosen is report.candidates[1]
    assert not any(one.is_within_budget for one in report.candidates[2:])
    assert len(report.candidates) > 2
    assert "Nothing beat dense int8" in str(report)


def test_a_candidate_whose_outputs_are_not_finite_has_lost_everything(classifier, tmp_path):
    source = job.load_source(job.ExportSettings(str(classifier)), print)
    source.write(source.module, original := tmp_path / "original.bwx", job.Precision(), None)
    source.module.classifier.bias.data[:] = torch.nan
    source.write(source.module, broken := tmp_path / "broken.bwx", job.Precision(), None)
    dataset = source.task.make_dataset([(text,) for text in make_texts(9)], np.zeros(9, int))
    meter = QualityMeter(dataset, bw.runtime.load(original))
    assert meter.measure_program(bw.runtime.load(broken)).drop == 1
    with pytest.raises(ValueError, match="not finite"):
        QualityMeter(dataset, bw.runtime.load(broken))


@pytest.mark.slow
def test_when_int8_loses_too_much_the_file_is_wider(tiny_model, texts, tmp_path):
    model = tiny_model("BertModel", initializer_range=0.5)
    report = bw.optimize(model, texts, path := tmp_path / "model.bwx", max_drop=0, time=300)
    assert [one.precision for one in report.candidates] == ["float32", "int8", "bfloat16"]
    assert report.chosen.precision != "int8"
    assert drop_with_margin(report.chosen.quality) == 0
    assert path.stat().st_size == report.chosen.file_bytes


def _make_case(name, tiny_model, folder):
    lines, others = make_texts(90), make_texts(90, 1)
    texts = write_lines(folder / "data.txt", lines)
    pairs = ["question,context", *map(",".join, zip(lines, others, strict=True))]
    if name == "embedder":
        prompts = {"query": "a film ", "document": "the story of "}
        return save_embedder(tiny_model("BertModel"), prompts=prompts, include_prompt=False), texts
    if name == "reranker":
        records = (json.dumps({"_id": n, "text": text}) for n, text in enumerate(lines))
        write_lines(folder / "corpus.jsonl", records)
        return tiny_model("BertForSequenceClassification", num_labels=1, **WIDE), folder
    if name == "entities":
        tags = dict(enumerate(["O", "B-PER", "I-PER"]))
        extra = write_lines(folder / "extra.txt", others)
        return tiny_model("BertForTokenClassification", id2label=tags), [texts, extra]
    if name == "reader":
        return tiny_model("BertForQuestionAnswering"), write_lines(folder / "pairs.csv", pairs)
    if name == "labels":
        options = {"problem_type": "multi_label_classification", "num_labels": 3}
        return tiny_model("RobertaForSequenceClassification", **options, **WIDE), texts
    save_pictures(folder / "photos", 40)
    return save_image_model(folder / "model", name), folder / "photos"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "measure"),
    [
        ("embedder", "expected nDCG@10"),
        ("reranker", "expected nDCG@10"),
        ("entities", "expected entity F1"),
        ("reader", "expected F1"),
        ("labels", "expected micro F1"),
        ("ViTForImageClassification", "expected accuracy"),
        ("ResNetForImageClassification", "expected accuracy"),
        ("Dinov2Model", "expected nDCG@10"),
    ],
)
def test_every_encoder_is_pruned_without_labels(tiny_model, tmp_path, monkeypatch, name, measure):
    monkeypatch.setattr("blockwright.workflows.optimizing.rounds._TRAINING", 0.9)
    model, data = _make_case(name, tiny_model, tmp_path)
    report = bw.optimize(model, data, path := tmp_path / "model.bwx", max_drop="90%", time=200)
    assert report.quality.measure == measure
    assert sum(kept < had for _, _, kept, had in report.chosen.layers)
    # Dinov2's seven pictures are too few for a verdict.
    assert (report.can_mix_vectors is None) == (name != "embedder")
    assert bw.pipeline(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "T5ForConditionalGeneration", "whisper"])
def test_a_model_that_generates_gets_narrower_types(tmp_path, name):
    folder, data = tmp_path / "model", tmp_path / "data.txt"
    if name == "whisper":
        save_whisper(folder)
        (data := tmp_path / "talks").mkdir()
        for number in range(1, 5):
            soundfile.write(data / f"{number}.wav", np.sin(number * np.arange(9000)), 8000)
    else:
        save_generator(folder, name)
        write_lines(data, make_texts(500 if name.startswith("Llama") else 6))
    report = bw.optimize(folder, data, tmp_path / "model.bwx", max_drop="99%", time=900)
    assert report.unit == ("tokens" if name.startswith("Llama") else "items")
    # With random weights, one changed token changes the rest of a text, so int8 may not pass.
    is_int4_tried = report.candidates[2].precision.startswith("int4")
    assert is_int4_tried == report.candidates[1].is_within_budget
    assert report.chosen.precision.startswith("int4") or not name.startswith("Llama")
    assert report.quality.is_relative == name.startswith("Llama")


def test_the_validation_set_is_stretched_to_see_the_budget(classifier, texts, tmp_path):
    report = bw.optimize(classifier, texts, tmp_path / "model.bwx", max_drop="10%", time=10)
    assert report.chosen.quality.examples == 10  # its share of the time has room for 8


def test_without_data_nothing_is_pruned(classifier, tmp_path):
    report = bw.optimize(classifier, None, tmp_path / "text.bwx", max_drop="5%")
    assert report.chosen.precision == "int8"
    assert "Nothing was pruned: that needs --data." in report.notes
    resnet = save_image_model(tmp_path / "resnet", "ResNetForImageClassification")
    report = bw.optimize(resnet, None, path := tmp_path / "picture.bwx")
    assert (report.chosen, "in float32" in str(report)) == (None, True)
    report.save_html(tmp_path / "page.html")
    assert bw.pipeline(path)


def test_no_text_is_in_two_parts(classifier, tmp_path):
    lines = make_texts(900)
    first = label_texts(classifier, lines[:700] + lines[:100], tmp_path / "train.csv")
    extra = write_lines(tmp_path / "extra.txt", lines[300:])
    reported = write_lines(tmp_path / "dev.txt", lines[650:750])
    settings = OptimizeSettings(str(classifier), [first, extra], tmp_path, 0.01, 1, reported)
    source = job.load_source(job.ExportSettings(str(classifier)), print)
    parts = read_data(source, settings, print).split(250, 0.1)
    sides = parts.training + parts.extra, parts.validation.items, parts.test.items
    assert sum(len(set(side)) for side in sides) == len(set().union(*sides)) == 900
    original = transformers.pipeline("text-classification", str(classifier))
    found = [row["label"] for row in original([text for (text,) in parts.validation.items])]
    assert found == [f"LABEL_{label}" for label in parts.validation.labels]


@pytest.mark.parametrize(
    ("max_drop", "measure"),
    [(0.08, "accuracy"), (0.07, "expected accuracy"), (0, "expected accuracy")],
)
def test_labels_that_are_too_few_to_show_the_budget_only_report(
    classifier, tmp_path, max_drop, measure
):
    data = label_texts(classifier, make_texts(900), tmp_path / "train.csv")
    parts = read_parts(classifier, data, 250, max_drop=max_drop)
    assert (parts.validation.quality or parts.validation.agreement)[0].name == measure
    assert parts.test.quality[0].name == "accuracy"


@pytest.mark.slow
@pytest.mark.parametrize("has_labels", [True, False])
def test_the_report_says_when_labels_were_set_aside(classifier, tmp_path, has_labels):
    if has_labels:
        texts = label_texts(classifier, make_texts(60), tmp_path / "train.csv")
    else:
        texts = write_lines(tmp_path / "train.txt", make_texts(60))
    report = bw.optimize(classifier, texts, tmp_path / "model.bwx", time=60)
    assert ("judged by expected accuracy, which needs none" in str(report)) == has_labels


def test_scored_pairs_keep_their_labels_since_their_proxy_is_another_measure():
    pairs = list(zip(make_texts(500), make_texts(500, 1), strict=True))
    data = UserData(RegressionTask(), pairs, np.linspace(0, 5, 500), [], [], None)
    assert data.split(250, 0.01).validation.labels.tolist() == data.labels[:250].tolist()


def read_parts(model, data, held_out, evaluation=None, max_drop=0.01):
    settings = OptimizeSettings(str(model), [data], data.parent, max_drop, 1, evaluation)
    source = job.load_source(job.ExportSettings(str(model)), print)
    return read_data(source, settings, print).split(held_out, max_drop)


def test_no_query_is_in_two_parts(tiny_model, tmp_path):
    rows = map(",".join, zip(make_texts(12) * 20, make_texts(240, 1), strict=True))
    pairs = write_lines(tmp_path / "pairs.csv", ["question,context", *rows])
    parts = read_parts(tiny_model("BertForSequenceClassification", num_labels=1), pairs, 3)
    sides = parts.training, parts.validation.items, parts.test.items
    queries = [{query for query, _ in side} for side in sides]
    assert (list(map(len, queries)), len(set().union(*queries))) == ([6, 3, 3], 12)
    assert list(map(len, sides)) == [6 * 20, 3 * 8, 3 * 8]


def test_a_language_model_is_not_calibrated_on_its_test_set(tmp_path):
    model = save_generator(tmp_path / "model", "LlamaForCausalLM")
    data = write_lines(tmp_path / "data.txt", make_texts(300))
    with pytest.raises(ValueError, match="apart from what is in --eval"):
        read_parts(model, data, 1, data)


@pytest.mark.slow
def test_an_earlier_output_is_kept(classifier, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    (output := tmp_path / "model.bwx").write_bytes(b"the work of hours")
    data = write_lines(tmp_path / "data.txt", make_texts(9))
    with monkeypatch.context() as patch:
        patch.setattr(candidates.CandidatePool, "_measure", interrupt)
        with pytest.raises(KeyboardInterrupt):
            bw.optimize(classifier, data, output)
    assert output.read_bytes() == b"the work of hours"
    report = bw.optimize(classifier, data, output, max_length=9, keep=tmp_path / "kept")
    assert (tmp_path / "model.previous.bwx").read_bytes() == b"the work of hours"
    assert output.stat().st_size == report.chosen.file_bytes
    assert "so few examples (3)" in str(report)
    assert "give --prompt and --max-length again" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--max-drop", "1"], "--max-drop must be in [0, 1)"),
        (["--time", "30"], "with its unit"),
        (["--time", "0s"], "more than 0"),
        (["--eval", "absent.csv"], "absent.csv"),
        (["--eval", "data.txt"], "not in --eval"),
        (["--keep", "."], "new or empty folder"),
        (["--keep", "a.bwx"], "the output cannot be in it"),
        (["--data", "a text " * 99], "must be a file or a folder"),
        (["--report", "page.txt"], "must end in .html"),
        (["--split", "train"], "BEIR folder"),
        (["--device", "nowhere"], "cannot be used"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(
    command, classifier, texts, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    status, _, err = command("optimize", classifier, "--data", texts, "-o", "a.bwx", *options)
    assert (status, message in err) == (2, True), err
    assert [file.name for file in tmp_path.iterdir()] == ["data.txt"]


@pytest.mark.parametrize("option", ["keep", "eval"])
def test_pictures_need_data_for_what_is_measured_or_kept(tiny_model, tmp_path, option):
    model, photos = _make_case("ViTForImageClassification", tiny_model, tmp_path)
    given = {"keep": tmp_path / "kept", "eval": photos}[option]
    with pytest.raises(ValueError, match="need --data"):
        bw.optimize(model, None, tmp_path / "a.bwx", **{option: given})
    assert not (tmp_path / "a.bwx").exists()


def test_further_texts_are_drawn_more_if_they_are_like_the_data():
    own = [f"In {1900 + n} Anna Berg met Carl in Oslo." for n in range(30)]
    texts = ["By 1850 Dora Eck had left Rome.", *make_texts(400)]
    weights = weigh_by_resemblance(texts, own)
    assert (weights / [len(text) for text in texts]).argmax() == 0
    assert weights[0] > 3 * np.median(weights)
    assert (weights > 0).all()
