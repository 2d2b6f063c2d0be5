import json
from unittest import mock

import numpy as np
import processes
import pytest
import torch
import transformers
from programs import exported
from torch import nn

import blockwright as bw
from blockwright.bench.models import builtin as benchmark
from blockwright.formats import records, tensors
from blockwright.workflows.demo import read_sentences
from blockwright.workflows.export import ExportSettings, run_export

TEXTS = read_sentences("calibration.txt")[:12]
LARGE = {"initializer_range": 0.5}
X = np.random.default_rng(0).normal(size=(70, 2, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def classifier(tiny_model):
    """Its file, and what a pipeline makes of the texts."""
    folder = tiny_model("BertForSequenceClassification", id2label={0: "[bad]", 1: "good"}, **LARGE)
    run_export(ExportSettings(str(folder)), folder / "model.bwx", print)
    pipeline = transformers.pipeline("text-classification", str(folder))
    return folder / "model.bwx", pipeline(TEXTS, truncation=True, max_length=24)


@pytest.fixture(scope="module")
def doubler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doubler")
    exported(
        folder,
        lambda x: (x * 2).relu(),
        torch.ones(4, 2, 3),
        dynamic_shapes=[{0: torch.export.Dim.AUTO}],
    )
    return folder / "model.bwx"


def test_answers_may_come_without_their_logits(command, classifier, tmp_path):
    run = "run", classifier[0], "--text", "a film", "--answers-only", "-o"
    assert command(*run, tmp_path / "out.jsonl")[0] == 0
    assert list(json.loads((tmp_path / "out.jsonl").read_text())) == ["label", "score"]
    assert "is for a .jsonl or .csv" in command(*run, tmp_path / "out.npz")[2]


def test_text_gives_the_label_with_no_pytorch(classifier):
    file, wanted = classifier
    arguments = [
        "blockwright",
        "run",
        str(file),
        *(word for text in TEXTS for word in ("--text", text)),
    ]
    out, _ = processes.run(f"""
        import sys
        sys.modules.update(torch=None, transformers=None)
        sys.argv = {arguments!r}
        from blockwright.cli import main
        main()
    """)
    assert out.splitlines() == [answer["label"] for answer in wanted]


def test_strings_from_python_are_cut_and_padded(classifier):
    program = bw.runtime.load(classifier[0])
    logits = program([*TEXTS, "the " * 99])["logits"]
    scores = torch.tensor(logits).softmax(1).amax(1)[:-1]
    assert scores.tolist() == pytest.approx([answer["score"] for answer in classifier[1]], abs=1e-4)
    assert program.answer(program(TEXTS[0])) == pytest.approx(classifier[1][0], abs=1e-4)
    assert not np.allclose(program(TEXTS[0], TEXTS[1])["logits"], logits[:1])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.txt", "\n".join(TEXTS)),
        ("in.tsv", "id\tSentence\n" + "\n".join(f"{i}\t{text}" for i, text in enumerate(TEXTS))),
        (
            "in.jsonl",
            "\ufeff" + "\r\n\r\n".join(json.dumps({"id": "a", "text": text}) for text in TEXTS),
        ),
        ("in.json", json.dumps(TEXTS, indent=2)),
    ],
)
def test_files_of_text(command, classifier, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    status, out, _ = command("run", classifier[0], tmp_path / name)
    found = list(map(json.loads, out.splitlines()))
    assert status == 0
    assert [record["score"] for record in found] == pytest.approx(
        [answer["score"] for answer in classifier[1]], abs=1e-4
    )


@pytest.mark.parametrize(
    "ending", ["npz", "safetensors", "btf", "jsonl", "tfrecord", "tfrecord.gz"]
)
def test_each_format_is_written_and_read(command, doubler, tmp_path, ending):
    np.savez(tmp_path / "in.npz", X.astype(float))
    options = ["--coo"] * (ending == "btf")
    assert (
        command("run", doubler, tmp_path / "in.npz", "-o", tmp_path / f"mid.{ending}", *options)[0]
        == 0
    )
    status, _, err = command("run", doubler, tmp_path / f"mid.{ending}", "-o", tmp_path / "out.npz")
    assert status == 0, err
    assert np.array_equal(np.load(tmp_path / "out.npz")["output_0"], 4 * X.clip(0))


@pytest.mark.parametrize(
    ("name", "content", "where"),
    [
        ("in.txt", b"good\nbad\nx\xff y\nmore", "line 3"),
        ("in.csv", b'id,text\n1,good\n2,bad\n3,"open\n4,more', "line 4"),
        ("in.npz", [[2, 3], [2, 3], [1.5, 3]], "record 3"),
        ("in.npz", [[2, 3], [2, 3], [9999, 3]], "record 3"),
    ],
)
def test_results_are_kept_from_tables_and_tensors_too(
    command, classifier, tmp_path, name, content, where
):
    if name == "in.npz":
        np.savez(tmp_path / name, content, np.ones((3, 2)), np.zeros((3, 2)))
    else:
        (tmp_path / name).write_bytes(content)
    status, out, err = command("run", classifier[0], tmp_path / name)
    assert (status, len(out.splitlines()), where in err) == (2, 2, True)


def test_flat_features_take_the_inputs_shape(command, doubler, tmp_path):
    (tmp_path / "in.tfrecord").write_bytes(
        records.encode_example({"input_0": X[0].ravel(), "id": "a"})
    )
    assert (
        json.loads(command("run", doubler, tmp_path / "in.tfrecord")[1])["output_0"]
        == (2 * X[0].clip(0)).tolist()
    )


@pytest.mark.parametrize(
    "bad", ["{", '{"input_0": [1]}', json.dumps({"other": X[0].tolist()}), "[[1, 2, 3], [4]]"]
)
def test_a_bad_record_is_numbered_and_those_before_it_are_kept(command, doubler, tmp_path, bad):
    lines = [json.dumps({"input_0": row.tolist()}) for row in X]
    (tmp_path / "in.jsonl").write_text("\n".join([*lines[:50], bad, *lines[50:]]))
    for kept in ("out.npz", "partial-out.npz"):
        status, _, err = command("run", doubler, tmp_path / "in.jsonl", "-o", tmp_path / "out.npz")
        assert (status, "record 51" in err, err.rstrip().endswith(f"/{kept}")) == (2, True, True)
        assert np.array_equal(np.load(tmp_path / kept)["output_0"], 2 * X[:50].clip(0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give an INPUT"),
        (["--text", "a"], "takes no text"),
        (["empty.jsonl", "-o", "out.npz"], "is empty"),
        (["empty.jsonl", "-o", "out.xlsx"], "must end in"),
        (["missing.npz"], "No such file"),
    ],
)
def test_bad_arguments(command, doubler, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    status, _, err = command("run", doubler, *arguments)
    assert (status, message in err) == (2, True)
    assert [file.name for file in tmp_path.iterdir()] == ["empty.jsonl"]


def test_a_pruned_sentence_model_keeps_its_pooling_normalisation_and_limit(
    command, tiny_model, tmp_path
):
    folder = tiny_model("BertModel", **LARGE)
    (folder / "1_Pooling").mkdir()
    modules = [
        {"type": f"sentence_transformers.models.{name}", "path": path}
        for name, path in (("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2"))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_max_tokens": true}')
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    (tmp_path / "data.txt").write_text("\n".join(TEXTS))
    assert (
        command("prune", folder, "--data", tmp_path / "data.txt", "-o", tmp_path / "pruned")[0] == 0
    )
    assert command("export", tmp_path / "pruned", "-o", tmp_path / "m.bwx")[0] == 0
    assert "already pruned" in command("prune", tmp_path / "pruned", "--dry-run")[2]
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        TEXTS[0], truncation=True, max_length=8, return_tensors="pt"
    )
    wanted = nn.functional.normalize(bw.load(tmp_path / "pruned")(**tokens)[0].amax(1))[0]
    assert json.loads(command("run", tmp_path / "m.bwx", "--text", TEXTS[0])[1]) == pytest.approx(
        wanted.tolist(), abs=1e-5
    )
    found = json.loads(command("inspect", tmp_path / "m.bwx", "--json")[1])
    assert found["sparsity"] == pytest.approx(0.5, abs=0.01)
    assert found["outputs"] == {"embedding": {"dtype": "float32", "shape": ["batch", 32]}}


def test_a_language_model_gives_its_next_token_and_ragged_results_keep_their_shapes(
    command, tiny_model, tmp_path
):
    folder, file = tiny_model("GPT2LMHeadModel", **LARGE), tmp_path / "m.bwx"
    assert command("export", folder, "-o", file)[0] == 0
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.GPT2LMHeadModel.from_pretrained(folder),
    )
    tokens = tokenizer("the film", return_tensors="pt")
    output, running = model(**tokens), tokens["input_ids"][:, :-1]  # running text has no [SEP]
    assert command("run", file, "--text", "the film")[1].strip() == tokenizer.decode(
        output.logits[0, -1].argmax()
    )
    command("run", file, "--text", "the film", "--text", "the", "-o", tmp_path / "out.safetensors")
    assert tensors.read(tmp_path / "out.safetensors", "safetensors")["logits.shape"][
        :, 0
    ].tolist() == [4, 3]
    (tmp_path / "data.txt").write_text("the film")
    out = command(
        "bench", "model", file, "--data", tmp_path / "data.txt", "--seconds", 0, "--json"
    )[1]
    assert json.loads(out)["results"][0]["value"] == pytest.approx(
        model(running, token_type_ids=0 * running, labels=running).loss.exp().item(), rel=1e-3
    )


def test_inspect_and_profile(command, classifier, tmp_path):
    table = command("inspect", classifier[0])[1]
    assert all(
        word in table for word in ("input_ids: int64[batch, length]", "[bad], good", "key+value")
    )
    assert (
        command("inspect", classifier[0], "--disassemble")[1]
        == bw.runtime.load(classifier[0]).disassemble()[0]
    )
    assert (
        "attention"
        in command("run", classifier[0], "--text", "a", "--trace", tmp_path / "t.json")[1]
    )
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]


def test_benchmarking_a_users_program(command, classifier, tmp_path):
    rows = [
        f"{text}\t{answer['label'] if i else 1 - (answer['label'] == 'good')}"
        for i, (text, answer) in enumerate(zip(TEXTS, classifier[1], strict=True))
    ]
    (tmp_path / "dev.tsv").write_text("\n".join(["text\tlabel", *rows]))
    arguments = (
        "bench",
        "model",
        classifier[0],
        "--data",
        tmp_path / "dev.tsv",
        "--seconds",
        0,
        "--threads",
        1,
        "--threads",
        2,
    )
    quality, *timings = json.loads(command(*arguments, "--json")[1])["results"]
    assert (quality["name"], quality["value"]) == ("program/accuracy", 11 / 12)
    assert [(int(timing["variant"][0]), timing["size"]) for timing in timings] == [
        (t, b) for t in (1, 2) for b in (1, 8, 32)
    ]
    assert "99th percentile" in command(*arguments)[1]


def test_quality_is_not_measured_on_outputs_that_are_not_finite(command, tiny_model, tmp_path):
    folder = tiny_model("BertForSequenceClassification", num_labels=1)
    run_export(ExportSettings(str(folder)), file := tmp_path / "model.bwx", print)
    (tmp_path / "dev.tsv").write_text("text\tlabel\na fine film\t1\ndull\t0.5")
    with mock.patch.object(
        bw.runtime.Program, "map", return_value=[{"logits": np.float32([np.nan])}] * 2
    ):
        status, _, err = command("bench", "model", file, "--data", tmp_path / "dev.tsv", "--json")
    assert status == 2
    assert "outputs are not finite" in " ".join(err.split())


@pytest.mark.slow
def test_the_model_benchmark_at_a_small_size(command, monkeypatch):
    monkeypatch.setattr(
        benchmark,
        "DISTILBERT",
        {"vocab_size": 99, "dim": 32, "n_heads": 2, "n_layers": 1, "hidden_dim": 64},
    )
    monkeypatch.setattr(
        benchmark, "RESNET_18", {"depths": [1], "hidden_sizes": [8], "embedding_size": 8}
    )
    monkeypatch.setattr(benchmark, "CHAIN", 16)
    timed = benchmark.kernel_sampling.measure
    monkeypatch.setattr(
        benchmark.kernel_sampling, "measure", lambda runs, **_: timed(runs, rounds=1, seconds=0)
    )
    status, out, err = command("bench", "model", "--rounds", 1, "--requests", 20)
    assert status == 0, err
    assert all(
        word in out
        for word in ("ONNX Runtime int8", "ResNet", "16 tiny kernels", "cache cold", "Peak memory")
    )
