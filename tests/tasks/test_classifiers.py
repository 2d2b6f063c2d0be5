"""Text classifiers, from raw text, beside transformers' pipelines."""

import json

import pytest
import transformers
from answers import assert_same, parse_lines
from saved_models import LARGE
from sklearn import metrics

import blockwright as bw
from blockwright.workflows.demo import read_sentences

TEXTS = [" ".join(text.split()[:7]) for text in read_sentences("calibration.txt")[:20]]
NLI = {0: "contradiction", 1: "neutral", 2: "entailment"}
TOPICS = ["film", "story", "the end"]


@pytest.fixture(scope="module")
def nli(tiny_model, export):
    labels = {"id2label": NLI, "label2id": {name: i for i, name in NLI.items()}}
    return export(tiny_model("BertForSequenceClassification", **labels, **LARGE))


@pytest.mark.parametrize(
    "options",
    [
        {"num_labels": 3},
        {"num_labels": 1},
        {"num_labels": 2, "problem_type": "regression"},
        {"num_labels": 3, "problem_type": "multi_label_classification"},
    ],
)
def test_every_form_of_call_is_the_pipelines(tiny_model, export, options):
    folder = tiny_model("BertForSequenceClassification", **options, **LARGE)
    ours, theirs = (
        bw.pipeline(export(folder)),
        transformers.pipeline("text-classification", folder.as_posix()),
    )
    pair = {"text": TEXTS[0], "text_pair": TEXTS[1]}
    for given in TEXTS[0], TEXTS, pair, [pair, pair]:
        for call in {}, {"top_k": None}, {"top_k": 2, "function_to_apply": "none"}:
            assert_same(ours(given, **call), theirs(given, **call))


@pytest.mark.parametrize(
    "call",
    [
        {"candidate_labels": TOPICS},
        {"candidate_labels": "film, story", "hypothesis_template": "it is a {}"},
        {"candidate_labels": TOPICS, "multi_label": True},
        {"candidate_labels": ["film"]},
    ],
)
def test_zero_shot_is_the_pipelines(nli, call):
    theirs = transformers.pipeline("zero-shot-classification", str(nli.parent))
    for given in TEXTS[0], TEXTS[:4]:
        assert_same(bw.pipeline(nli)(given, **call), theirs(given, **call))


def test_barts_classifier_exports(tiny_model, export):
    sizes = {f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")}
    special = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 3}
    labels = {"id2label": NLI, "label2id": {name: i for i, name in NLI.items()}}
    sizes |= {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.5}
    folder = tiny_model("BartForSequenceClassification", **sizes, **special, **labels)
    theirs = transformers.pipeline("zero-shot-classification", str(folder))
    assert_same(bw.pipeline(export(folder))(TEXTS[:5], TOPICS), theirs(TEXTS[:5], TOPICS))


def test_run_gives_the_same_answers(nli, succeed, fail, tmp_path):
    (data := tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    classifier = bw.pipeline(nli)
    records = parse_lines(succeed("run", nli, data, "--top-k", 2))
    assert [record["top"] for record in records] == classifier(TEXTS, top_k=2)
    flags = [word for topic in TOPICS for word in ("--candidate-label", topic)]
    for record, wanted in zip(
        parse_lines(succeed("run", nli, data, *flags)), classifier(TEXTS, TOPICS), strict=True
    ):
        assert (record["label"], record["score"]) == (wanted["labels"][0], wanted["scores"][0])
    assert "need --candidate-label" in fail("run", nli, data, "--multi-label")
    assert "needs {}" in fail("run", nli, data, *flags, "--hypothesis-template", "it is")


def test_zero_shot_needs_a_label_for_entailment(nli):
    classifier = bw.pipeline(bw.runtime.load(nli)._with_notes(labels=("a", "b", "c")))
    with pytest.raises(ValueError, match="needs an NLI model"):
        classifier("a film", TOPICS)


def test_evaluate_gives_scikit_learns_figures(nli, succeed, tmp_path):
    wanted = [NLI[number % 3] for number in range(len(TEXTS))]
    rows = map("{}\t{}".format, TEXTS, wanted)
    (data := tmp_path / "dev.tsv").write_text("\n".join(["text\tlabel", *rows]))
    found = [answer["label"] for answer in bw.pipeline(nli)(TEXTS)]
    result = json.loads(succeed("evaluate", nli, "--data", data, "--json"))
    assert {row["measure"]: row["value"] for row in result["quality"]} == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(wanted, found),
            "macro F1": metrics.f1_score(wanted, found, average="macro"),
        }
    )
    assert "On 5 records" in succeed("evaluate", nli, "--data", data, "--limit", 5)


def test_a_file_with_no_task_has_no_pipeline():
    program = bw.runtime.assemble('inputs ["x"]\noutputs ["y"]\nmain(%x: float32[2])\nreturn %x')
    with pytest.raises(ValueError, match="carries no tokenizer"):
        bw.pipeline(program)
