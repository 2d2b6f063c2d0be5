"""`blockwright bench model --case texts`, on tiny models and a small copy of the data's layout."""

import json
import os
from statistics import geometric_mean

import numpy as np
import onnx
import pytest

from blockwright.bench import sampling
from blockwright.bench.models import text_peers, text_samples, texts
from blockwright.core.errors import FormatError
from blockwright.workflows.demo import read_sentences

SENTENCES = read_sentences("calibration.txt")[:40]


@pytest.fixture
def datasets(tmp_path):
    def write(name, lines):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))

    for name, part in (("dev", SENTENCES[:20]), ("train", SENTENCES[20:])):
        write(f"sst2/{name}.tsv", ["sentence\tlabel", *(f"{s}\t{len(s) % 2}" for s in part)])
    abstracts = [{"_id": str(i), "title": "A", "text": s} for i, s in enumerate(SENTENCES)]
    write("scifact/corpus.jsonl", map(json.dumps, abstracts))
    write("scifact/queries.jsonl", (json.dumps({"_id": str(i), "text": "why"}) for i in range(12)))
    for name, ids in (("qrels", range(6)), ("qrels-train", range(4, 12))):
        write(f"scifact/{name}.tsv", ["query-id\tcorpus-id\tscore", *(f"{i}\t{i}\t1" for i in ids)])
    return tmp_path


@pytest.fixture
def bench(command, datasets, monkeypatch):
    def measure(runs, **_):
        return sampling.measure(runs, rounds=1, seconds=0)

    monkeypatch.setattr(texts.kernel_sampling, "measure", measure)
    monkeypatch.setenv("CI", "true")  # so that it is put back afterwards
    options = "--case", "texts", "--datasets", datasets, "--peer-files", datasets / "peers"
    return lambda *more: command("bench", "model", *options, *more)


def test_calibration_shares_no_text_with_what_is_timed(datasets):
    samples = text_samples.TextSamples(datasets)
    _, long, *corpora = samples.make_workloads(False, 30, lambda item: len(item[0].split()))
    assert len(long.items[0][0].split()) == 30
    batches = samples.make_calibration_batches(False)
    assert not {item for c in corpora for item in c.items} & {x for b in batches for x in b}


def test_a_folder_of_other_data_is_refused(datasets):
    (datasets / "scifact/corpus.jsonl").write_text('{"text": "no id"}\n')
    with pytest.raises(FormatError, match="does not hold SST-2 and SciFact"):
        text_samples.TextSamples(datasets)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--case", "texts"], "give both"),
        (["--datasets", "."], "give both"),
        (["--model", "name"], "apply only to --case texts"),
        (["--case", "texts", "--datasets", ".", "--activations", "int4"], "must be one of int8"),
    ],
)
def test_options_that_do_not_go_together(command, options, message):
    status, _, err = command("bench", "model", *options)
    assert status == 2
    assert message in err


@pytest.mark.slow
def test_an_embedder_is_timed_and_its_peers_are_reused(bench, tiny_model, datasets, monkeypatch):
    folder = tiny_model("BertModel")
    status, out, err = bench("--model", folder, "--activations", "int8", "--json")
    assert status == 0, err
    values = {r["name"]: r["samples"][0] for r in json.loads(out)["results"]}
    stem = f"model/texts/{folder.name}"

    def ratio(workload):
        name = f"{stem}/int8/{workload}"
        peer = min(values[f"{name}/{library} int8"] for library in ("OpenVINO", "ONNX Runtime"))
        return peer / values[f"{name}/ours"]

    corpus = geometric_mean([ratio("sentences"), ratio("abstracts")])
    cases = ratio("short text"), ratio("long text"), corpus
    assert values["model/texts/int8/geometric mean"] == pytest.approx(geometric_mean(cases), 1e-3)
    assert values["model/texts/int8/lowest"] == pytest.approx(min(cases), 1e-3)
    assert f"{stem}/{texts.PRUNED}/abstracts/ours dense" in values
    for contender in ("ours int8", "OpenVINO int8", "ONNX Runtime int8"):
        assert values[f"{stem}/mean cosine/{contender}"] > 0.99
    for switch in ("OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY"):
        assert os.environ[switch] == "1"
    (fused,) = datasets.glob("peers/*/model.fused.onnx")
    assert "Attention" in {node.op_type for node in onnx.load(fused).graph.node}

    monkeypatch.setattr(text_peers, "_write_files", None)
    monkeypatch.setattr(texts, "_run_program", lambda _, items: np.ones((len(items), 32)))
    status, _, err = bench("--model", folder, "--activations", "float32")
    assert status == 1
    assert "is off by" in err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "labels", "measure"),
    [("Bert", 1, "score correlation"), ("DistilBert", 2, "SST-2 accuracy")],
)
def test_a_reranker_and_a_classifier(bench, tiny_model, family, labels, measure):
    folder = tiny_model(f"{family}ForSequenceClassification", num_labels=labels)
    status, out, err = bench("--model", folder, "--activations", "int8")
    assert status == 0, err
    assert all(words in out for words in (measure, "Geometric mean of 3 cases", "OpenVINO int8"))
    assert "Real texts, float32" not in out


@pytest.mark.slow
def test_float32_is_compared_with_the_peers_defaults(bench, tiny_model):
    status, out, err = bench("--model", tiny_model("BertModel"), "--activations", "float32")
    assert status == 0, err
    assert all(words in out for words in ("ours float32", "OpenVINO float", "ONNX Runtime float"))
