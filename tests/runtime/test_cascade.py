"""A cascade answers as its second stage where a text is doubtful or short, or else as its first."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from commands import command
from saved_models import save_embedder
from sentence_transformers import SentenceTransformer
from tiny_models import tiny_model

import blockwright as bw
from blockwright.program import file
from blockwright.program.notes import Notes
from blockwright.runtime.cascade import join_stages, measure_confidence
from blockwright.tasks import TASKS
from blockwright.workflows.demo import read_sentences
from blockwright.workflows.export import ExportSettings, run_export

__all__ = ["command", "tiny_model"]

TEXTS = [
    text[:length]
    for text, length in zip(read_sentences("comparison.txt"), range(5, 65), strict=False)
]


def source_logits(folder, architecture):
    model = getattr(transformers, architecture).from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        return [
            model(**tokenizer(text, return_tensors="pt", truncation=True)).logits[0]
            for text in TEXTS
        ]


@pytest.fixture(
    scope="module", params=["BertForSequenceClassification", "BertForTokenClassification"]
)
def cascade(request, tiny_model, tmp_path_factory):
    """Its file, and what transformers' two models give when a third of the texts are deferred."""
    folder, stages, logits = tmp_path_factory.mktemp("cascade"), [], []
    for layers in 1, 2:
        model = tiny_model(request.param, layers, initializer_range=0.2 * layers)
        run_export(ExportSettings(str(model)), folder / f"{layers}.bwx", print)
        stages.append(file.read(folder / f"{layers}.bwx"))
        logits.append(source_logits(model, request.param))
    highest = [torch.atleast_1d(rows.double().softmax(-1).amax(-1)) for rows in logits[0]]
    confidences = np.array([x.unfold(0, min(len(x), 32), 1).mean(1).min() for x in highest])
    threshold = float(np.quantile(confidences, 1 / 3, method="midpoint"))
    file.write(join_stages(*stages, defers_below=threshold), folder / "model.bwx")
    wanted = [logits[int(sure < threshold)][n].numpy() for n, sure in enumerate(confidences)]
    return folder / "model.bwx", wanted


def test_every_way_of_calling_it_gives_the_right_stage(cascade):
    path, wanted = cascade
    program = pickle.loads(pickle.dumps(bw.runtime.load(path)))
    calls = program, program.interpret, lambda texts: program.submit(texts).result()
    ways = [call(TEXTS)["logits"] for call in calls]
    ways.append([outputs["logits"] for outputs in program.map(TEXTS, batch_size=7)])
    ways.append([program(text)["logits"][0] for text in TEXTS])
    for found in ways:
        for ours, theirs in zip(found, wanted, strict=True):
            np.testing.assert_allclose(ours[: len(theirs)], theirs, atol=2e-4)


def test_stages_that_compute_padding_do_not_share_a_plan(cascade, monkeypatch):
    path, wanted = cascade
    program = bw.runtime.load(path)
    for name in "unpadded_runner", "first_stage_runner":
        monkeypatch.setattr(program._requests, name, None)
    for text, theirs in zip(TEXTS[:20], wanted, strict=False):
        np.testing.assert_allclose(program(text)["logits"][0], theirs, atol=2e-4)


def test_what_runs_only_the_second_stage_says_so(cascade, command, tmp_path):
    path, _ = cascade
    with pytest.warns(UserWarning, match="a module runs only its larger model"):
        bw.to_module(path)
    with pytest.warns(UserWarning, match="a C library runs only its larger model"):
        assert command("compile", "program", path, "--shape", "1x8", "-o", tmp_path)[0] == 0
    with pytest.warns(UserWarning, match="an entry runs only its larger model"):
        (program := bw.runtime.load(path)).with_entry("again", program)
    shown = command("inspect", path)[1]
    assert ("Cascade:" in shown, "first_stage: " in shown) == (True, True)


@pytest.fixture(scope="module")
def by_length(tiny_model, tmp_path_factory):
    """Its file, and sentence-transformers' vectors from the model that each text's length picks."""
    folder, stages, models = tmp_path_factory.mktemp("by_length"), [], []
    for layers in 1, 2:
        saved = save_embedder(tiny_model("BertModel", layers, initializer_range=0.2 * layers))
        run_export(ExportSettings(str(saved)), folder / f"{layers}.bwx", print)
        stages.append(file.read(folder / f"{layers}.bwx"))
        models.append(SentenceTransformer(str(saved), device="cpu"))
    lengths = np.array([len(ids) for ids in models[0].tokenizer(TEXTS)["input_ids"]])
    tokens = int(np.sort(lengths)[len(TEXTS) // 2])
    assert lengths.min() < tokens
    file.write(join_stages(*stages, defers_shorter_than=tokens), folder / "model.bwx")
    first, second = (model.encode(TEXTS) for model in models)
    return folder / "model.bwx", np.where(lengths[:, None] < tokens, second, first)


def test_an_embedders_short_texts_go_to_the_second_stage(by_length, command):
    path, wanted = by_length
    program = pickle.loads(pickle.dumps(bw.runtime.load(path)))
    calls = program, program.interpret, lambda texts: program.submit(texts).result()
    ways = [call(TEXTS)["embedding"] for call in calls]
    ways.append(bw.pipeline(path).encode(TEXTS))
    ways.append([program(text)["embedding"][0] for text in TEXTS])
    for found in ways:
        np.testing.assert_allclose(found, wanted, atol=2e-4)
    assert "skip the first stage" in command("inspect", path)[1]


def test_a_cascade_by_length_refuses_what_any_program_would(by_length):
    program = bw.runtime.load(by_length[0])
    inputs = dict(zip(program.inputs, program._tokenizer.encode_batch(TEXTS), strict=True))
    with pytest.raises(ValueError, match="batch"):
        program(**inputs | {"input_ids": inputs["input_ids"][1:]})
    with pytest.raises(ValueError, match=rf"has shape \[{len(TEXTS)}, "):
        program(**inputs | {"input_ids": inputs["input_ids"][:, 1:]})
    for row in 0, -1:
        ids = inputs["input_ids"].copy()
        ids[row, 1] = 1 << 30
        with pytest.raises(bw.runtime.LayerError, match="word_embeddings"):
            program(**inputs | {"input_ids": ids})
    first = program._definition.entries["first_stage"]
    with pytest.raises(ValueError, match="by confidence or by length"):
        join_stages(first, program._definition, 0.5, 8)
    with pytest.raises(ValueError, match="needs a padded attention_mask"):
        join_stages(first, replace(first, notes=Notes(batches=True)), defers_shorter_than=8)


def test_one_doubtful_stretch_defers_a_long_text():
    logits, is_real = np.tile(np.float32([0, 30]), (2, 500, 1)), np.arange(500) < [[500], [40]]
    logits[:, 100:116] = 0
    np.testing.assert_allclose(measure_confidence(logits, is_real), [0.75, 1])


def test_an_nli_model_gets_no_cascade():
    notes = (Notes(labels=labels) for labels in (("no", "yes"), ("neutral", "ENTAILMENT")))
    assert list(map(TASKS["label"].suits_cascade, notes)) == [True, False]


def test_a_file_whose_stages_do_not_fit_is_refused(cascade):
    program = bw.runtime.load(cascade[0])
    text, tensors = program.disassemble()
    for wrong, message in (
        (text.replace('entry "first_stage"', 'entry "other"'), "needs an entry called first_stage"),
        (text.replace("note defers_below 0.", "note defers_below 7."), "makes no sense"),
        (text.replace('outputs ["logits"]', 'outputs ["scores"]', 1), "first stage of a cascade"),
    ):
        with pytest.raises(bw.FormatError, match=message):
            bw.runtime.assemble(wrong, tensors)
    first = program._definition.entries["first_stage"]
    with pytest.raises(ValueError, match="must batch"):
        join_stages(replace(first, notes=Notes()), program._definition, 0.5)
