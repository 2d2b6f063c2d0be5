"""Named entities and extractive answers, from raw text, beside transformers."""

import csv
import json

import numpy as np
import pytest
import torch
import transformers
from answers import assert_same, parse_lines
from saved_models import LARGE
from seqeval import metrics as seqeval
from torchmetrics.functional.text import squad as score_squad

import blockwright as bw
from blockwright.workflows.demo import read_sentences

SENTENCES = read_sentences("calibration.txt")
SHORT = [" ".join(text.split()[:6]) + " films, Zürich" for text in SENTENCES[:12]]
LONG = " ".join(SENTENCES[:6])
TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))


def with_word_pieces(folder):
    """Rare words give up their places, so that "films" and others take several tokens."""
    vocabulary = transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
    tokens = [token for token in sorted(vocabulary, key=vocabulary.get) if token[-1] != "s"]
    tokens += ["##s", "zu", "##ri", "##ch", ","]
    transformers.BertTokenizer(vocab={t: i for i, t in enumerate(tokens)}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tagger(tiny_model, export):
    return export(
        with_word_pieces(tiny_model("BertForTokenClassification", id2label=TAGS, **LARGE))
    )


@pytest.fixture(scope="module")
def reader(tiny_model, export):
    return export(with_word_pieces(tiny_model("BertForQuestionAnswering", **LARGE)))


def load_source(file, auto_class):
    tokenizer = transformers.AutoTokenizer.from_pretrained(file.parent)
    model = getattr(transformers, auto_class).from_pretrained(file.parent)
    return tokenizer, model.requires_grad_(False)


@pytest.mark.parametrize("strategy", ["simple", "first", "max", "average", "none"])
def test_entities_are_the_pipelines(tagger, strategy):
    theirs = transformers.pipeline("ner", str(tagger.parent), aggregation_strategy=strategy)
    for given in SHORT, SHORT[0]:
        assert_same(bw.pipeline(tagger)(given, aggregation_strategy=strategy), theirs(given))
    assert bw.pipeline(tagger)(["", " "], aggregation_strategy=strategy) == [[], []]


def test_each_token_of_a_long_text_is_labelled_in_its_most_central_window(tagger):
    tokenizer, model = load_source(tagger, "AutoModelForTokenClassification")
    options = {"return_overflowing_tokens": True, "return_offsets_mapping": True}
    encoded, votes = tokenizer(LONG, truncation=True, max_length=24, stride=8, **options), {}
    for ids, offsets in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
        odds = model(torch.tensor([ids])).logits[0].softmax(1)
        for at in range(1, len(ids) - 1):
            vote = min(at, len(ids) - 1 - at), TAGS[int(odds[at].argmax())], float(odds[at].max())
            votes.setdefault(offsets[at], []).append(vote)
    found = bw.pipeline(tagger)(LONG, aggregation_strategy="none", ignore_labels=[], stride=8)
    assert len(encoded["input_ids"]) > 3
    assert_same(
        [[token["start"], token["end"], token["entity"], token["score"]] for token in found],
        [[*offsets, *max(given)[1:]] for offsets, given in votes.items()],
    )


def test_run_adds_entities_to_the_labels(tagger, succeed, tmp_path):
    (data := tmp_path / "texts.txt").write_text("\n".join(texts := [*SHORT, "", LONG]))
    records, program = parse_lines(succeed("run", tagger, data)), bw.runtime.load(tagger)
    assert [record["entities"] for record in records] == bw.pipeline(tagger)(texts)
    assert [r["labels"] for r in records] == [
        program.answer(o)["labels"] for o in program.map(texts)
    ]
    assert json.loads(succeed("run", tagger, "--text", LONG)) == records[-1]["entities"]


def test_entity_f1_reads_conll_and_json(tagger, succeed, fail, tmp_path):
    tokenizer, model = load_source(tagger, "AutoModelForTokenClassification")
    rng, sentences, predicted = np.random.default_rng(0), [], []
    for words in map(str.split, SHORT):
        encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        classes = model(**encoded).logits[0].argmax(1).tolist()
        found = [TAGS[classes[encoded.word_ids().index(word)]] for word in range(len(words))]
        wanted = [tag if rng.random() < 0.8 else "O" for tag in found]
        predicted.append(found)
        sentences.append({"tokens": words, "ner_tags": wanted})
    blocks = ("\n".join(map("{} NN {}".format, *row.values())) for row in sentences)
    (tmp_path / "dev.txt").write_text("-DOCSTART- -X- O\n\n" + "\n\n".join(blocks), newline="\r\n")
    (tmp_path / "dev.jsonl").write_text("\n".join(map(json.dumps, sentences)))
    numbered = (
        "\n".join(f"{n}\t{w}\t{t}" for n, (w, t) in enumerate(zip(*row.values(), strict=True), 1))
        for row in sentences
    )
    (tmp_path / "dev.conll").write_text("id\ttoken\ttag\n" + "\n\n".join(numbered))
    for name in "dev.conll", "dev.jsonl":
        records = parse_lines(succeed("run", tagger, tmp_path / name))
        assert_same([record["entities"] for record in records], bw.pipeline(tagger)(SHORT))
    sides = [row["ner_tags"] for row in sentences], predicted
    scorers = seqeval.f1_score, seqeval.precision_score, seqeval.recall_score
    for name in "dev.txt", "dev.conll", "dev.jsonl":
        result = json.loads(succeed("evaluate", tagger, "--data", tmp_path / name, "--json"))
        values = [row["value"] for row in result["quality"]]
        assert values == pytest.approx([score(*sides) for score in scorers])
    for name, text, message in [
        ("a.conll", "a O\nb c O", "line 2, has 3 columns"),
        ("b.jsonl", '{"tokens": ["a"], "ner_tags": [3]}', "must be named as the model's are"),
    ]:
        (tmp_path / name).write_text(text)
        assert message in fail("evaluate", tagger, "--data", tmp_path / name)


@pytest.mark.parametrize("context", [SHORT[0], LONG])
def test_an_answer_is_the_likeliest_span_of_any_window(reader, context):
    tokenizer, model = load_source(reader, "AutoModelForQuestionAnswering")
    options = {"return_overflowing_tokens": True, "return_offsets_mapping": True, "stride": 5}
    encoded = tokenizer("the film", context, truncation="only_second", max_length=24, **options)
    scores = {}
    for number, offsets in enumerate(encoded.pop("offset_mapping")):
        inputs = {
            name: torch.tensor([encoded[name][number]]) for name in tokenizer.model_input_names
        }
        places = [0, *(at for at, owner in enumerate(encoded.sequence_ids(number)) if owner == 1)]
        starts, ends = (logits[0, places].softmax(0) for logits in model(**inputs).values())
        pairs = [(a, b) for a in range(1, len(places)) for b in range(a, min(a + 4, len(places)))]
        a, b = max(pairs, key=lambda pair: starts[pair[0]] * ends[pair[1]])
        scores[offsets[places[a]][0], offsets[places[b]][1]] = float(starts[a] * ends[b])
    (start, end), score = max(scores.items(), key=lambda pair: pair[1])
    found = bw.pipeline(reader)(
        question="the film", context=context, doc_stride=5, max_answer_len=4, align_to_words=False
    )
    assert_same(found, {"answer": context[start:end], "start": start, "end": end, "score": score})


def test_answers_are_whole_words_in_every_form_of_call(reader):
    answerer = bw.pipeline(reader)
    ranked = answerer(question="the film", context="Zürich films", top_k=9)
    assert {answer["answer"] for answer in ranked} == {"Zürich", "films", "Zürich films"}
    record = {"question": "the film", "context": LONG}
    assert answerer(["the film"] * 2, LONG) == answerer([record] * 2) == [answerer(record)] * 2
    for arguments, message in [
        (("a",), "two texts"),
        (("a", " "), "empty"),
        ((LONG, "a"), "no room"),
    ]:
        with pytest.raises(ValueError, match=message):
            answerer(*arguments)


@pytest.fixture
def squad(tmp_path):
    paragraphs = [
        {
            "context": text,
            "qas": [
                {
                    "id": f"q{number}",
                    "question": "the story",
                    "answers": [{"text": " ".join(text.split()[at : at + 3])} for at in (0, 4)],
                }
            ],
        }
        for number, text in enumerate([*SHORT, LONG])
    ]
    (tmp_path / "dev.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}, indent=1))
    return tmp_path / "dev.json", paragraphs


def test_run_and_evaluate_read_squad(reader, squad, succeed, fail):
    data, paragraphs = squad
    contexts = [paragraph["context"] for paragraph in paragraphs]
    answers, records = (
        bw.pipeline(reader)(["the story"] * 13, contexts),
        parse_lines(succeed("run", reader, data)),
    )
    assert [{key: record[key] for key in answers[0]} for record in records] == answers
    whole = bw.runtime.load(reader)("the story", LONG)["start_logits"][0]
    assert (records[-1]["id"], records[-1]["start_logits"]) == ("q12", whole.tolist())
    assert "two texts" in fail("run", reader, "--text", "a")
    questions = [paragraph["qas"][0] for paragraph in paragraphs]
    scores = score_squad(
        [{"id": r["id"], "prediction_text": r["answer"]} for r in records],
        [
            {"id": q["id"], "answers": {"text": [a["text"] for a in q["answers"]]}}
            for q in questions
        ],
    )
    wanted = [float(scores[name]) / 100 for name in ("f1", "exact_match")]
    result = json.loads(succeed("evaluate", reader, "--data", data, "--json"))
    assert [row["value"] for row in result["quality"]] == pytest.approx(wanted)
    assert wanted[0] > 0


@pytest.mark.parametrize("cell", ["{}", "['other', '{}']", '{{"text": ["{}"]}}'])
def test_a_tables_cell_holds_one_answer_or_several(reader, succeed, tmp_path, cell):
    answer = bw.pipeline(reader)(question="the story", context=SHORT[0])["answer"]
    with (data := tmp_path / "dev.csv").open("w", newline="") as file:
        rows = ["question", "context", "answers"], ["the story", SHORT[0], cell.format(answer)]
        csv.writer(file).writerows(rows)
    result = json.loads(succeed("evaluate", reader, "--data", data, "--json"))
    assert [row["value"] for row in result["quality"]] == [1, 1]


@pytest.mark.slow
def test_both_are_pruned_and_recover(tagger, reader, squad, succeed, tmp_path):
    (texts := tmp_path / "texts.txt").write_text("\n".join(SENTENCES[:30]))
    for file, data, measure in [
        (tagger, ["--data", texts], "entity F1 with the dense model"),
        (reader, ["--data", squad[0], "--eval", squad[0]], "F1"),
    ]:
        folder = tmp_path / file.parent.name
        out = succeed("prune", file.parent, *data, "--recover", "0.2s", "-o", folder, "--json")
        assert json.loads(out)["quality"][0]["measure"] == measure
        assert json.loads(out)["sparsity"] == pytest.approx(0.5, abs=0.01)
        assert type(bw.load(folder)).__name__ in file.parent.name
