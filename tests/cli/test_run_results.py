"""`blockwright run` gives one result for each record, and keeps them when it is interrupted."""

import csv
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from blockwright.formats import btf, records, tensors
from blockwright.runtime.batching import BatchMapper
from blockwright.workflows.export import ExportSettings, run_export

TEXTS = ["the film", "", "the the end"]
TABLE = "id,text,note\n007,the film,é\nb,,\nc,the the end,2.50\n"
KEPT = {"id": ["007", "b", "c"], "note": ["é", "", "2.50"]}
ENDINGS = ["jsonl", "csv", "npz", "safetensors", "btf", "tfrecord"]


@pytest.fixture(scope="module")
def folder(tiny_model):
    folder = tiny_model("BertForSequenceClassification", initializer_range=0.5)
    run_export(ExportSettings(str(folder)), folder / "model.bwx", print)
    return folder


@pytest.fixture(scope="module")
def logits(folder):
    """What transformers makes of `TEXTS`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.BertForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        return model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.numpy()


@pytest.fixture
def run(command, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_on(name, content, *flags):
        Path(name).write_bytes(content.encode())
        return command("run", folder / "model.bwx", name, *flags)

    return run_on


def read_columns(name):
    """As the manual says to read each format."""
    path, ending = Path(name), name.rpartition(".")[2]
    if ending == "npz":
        with np.load(path) as archive:
            return {key: tensor.tolist() for key, tensor in archive.items()}
    if ending == "safetensors":
        return {
            key: json.loads(tensor.tobytes()) if tensor.dtype == np.uint8 else tensor.tolist()
            for key, tensor in safetensors.numpy.load_file(path).items()
        }
    if ending == "btf":
        first, last = btf.decode(path.read_bytes())
        return {"logits": first, **json.loads(last.tobytes())}
    if ending == "csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        rows = [{**row, "logits": [float(row[f"logits_{i}"]) for i in (0, 1)]} for row in rows]
    elif ending == "jsonl":
        rows = list(map(json.loads, path.read_text().splitlines()))
    else:
        rows = list(records.read_example_records(path))
    return {key: [row[key] for row in rows] for key in rows[0]}


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_record_has_a_result_with_its_id_and_kept_columns(run, logits, ending):
    status, _, err = run("in.csv", TABLE, "--keep", "note", "-o", f"out.{ending}")
    assert status == 0, err
    assert err.splitlines()[0] == (
        "Read in.csv: delimiter ',', header on line 1, text in column 'text', "
        "3 records (1 without text), 0 lines skipped"
    )
    found = read_columns(f"out.{ending}")
    assert {name: found[name] for name in KEPT} == KEPT
    np.testing.assert_allclose(found["logits"], logits, atol=1e-4)


@pytest.mark.parametrize("ending", ["jsonl", "npz", "safetensors", "btf"])
@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
def test_a_null_text_is_an_empty_cell_and_a_numeric_id_stays_exact(run, logits, name, ending):
    ids = [2**62 + 1, 0, -3]
    lines = [json.dumps({"_id": i, "text": t or None}) for i, t in zip(ids, TEXTS, strict=True)]
    content = "\n".join(lines) if name == "in.jsonl" else f"[{','.join(lines)}]"
    status, _, err = run(name, content, "-o", f"out.{ending}")
    assert (status, "3 records (1 without text)" in err) == (0, True)
    found = read_columns(f"out.{ending}")
    assert found["_id"] == ids
    np.testing.assert_allclose(found["logits"], logits, atol=1e-4)


def test_a_blank_line_is_a_record_in_one_column_and_is_marked_among_several(run, logits):
    run("in.txt", "\n".join(TEXTS) + "\n\n", "-o", "out.npz")
    np.testing.assert_allclose(read_columns("out.npz")["logits"], logits, atol=1e-4)
    run("in.csv", "text,label\n,\nthe film,1\n", "-o", "out.npz")
    assert read_columns("out.npz")["line"] == [3]


def test_a_text_that_makes_no_tokens_keeps_its_place(command, tiny_model, tmp_path):
    folder = tiny_model("GPT2ForSequenceClassification", pad_token_id=0)
    tokenizer = json.loads((folder / "tokenizer.json").read_text()) | {"post_processor": None}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    run_export(ExportSettings(str(folder)), file := tmp_path / "model.bwx", lambda *_: None)
    (tmp_path / "in.csv").write_text(TABLE, encoding="utf-8")
    status, out, err = command("run", file, tmp_path / "in.csv")
    first, blank, last = map(json.loads, out.splitlines())
    assert (status, "1 of the results" in err) == (0, True)
    assert (blank["id"], blank["label"], blank["logits"]) == ("b", None, ["NaN", "NaN"])
    assert np.isfinite([first["logits"], last["logits"]]).all()


def test_the_texts_that_were_cut_are_counted(run, command, folder):
    assert "1 text was cut at the length limit" in run("in.txt", "the film\n" + "the " * 99)[2]
    quick = "--seconds", 0, "--batch-size", 1, "--threads", 1
    _, _, err = command("bench", "model", folder / "model.bwx", "--data", "in.txt", *quick)
    assert "1 text was cut at the length limit" in err


@pytest.mark.parametrize("first", ["the", None])
def test_the_key_of_the_text_is_chosen_from_many_records(run, first):
    posts = [{"author": "Ann Lee", "post": post} for post in (first, "the old story " * 4)]
    content = "".join(json.dumps(post) + "\n" for post in posts)
    status, out, err = run("in.jsonl", content)
    assert (status, "text under 'post'" in err) == (0, True)
    assert run("in.jsonl", content + "{broken\n" + content)[:2] == (2, out)


def test_a_kept_column_is_not_overwritten_by_a_result(run):
    out = run("in.csv", "text,label,line\nthe,gold,x\n", "--keep", "label", "--keep", "line")[1]
    found = json.loads(out)
    assert (found["label"], found["line"], found["input_line"]) == ("gold", "x", 2)
    assert found["predicted_label"].startswith("LABEL_")


def test_users_text_stays_text_in_csv(run):
    formulas, plain = ["=1+1", "+1", "-a", "@a", "\t=a", " =a"], ["-2.5", 'a;=b,"c"\nd']
    lines = [json.dumps({"text": "the", "=note": note}) for note in formulas + plain]
    assert run("in.jsonl", "\n".join(lines), "--keep", "=note", "-o", "out.csv")[0] == 0
    assert read_columns("out.csv")["'=note"] == [f"'{text}" for text in formulas] + plain


def test_the_flags_answer_a_question(run, command, folder):
    content = "Satz:Nr\nthe film:1\n"
    status, out, err = run("in.csv", content)
    assert (status, out, "--header or --no-header" in err) == (2, "", True)
    flags = "--header", "--delimiter", ":"
    assert json.loads(run("in.csv", content, *flags, "--keep", "Nr")[1])["Nr"] == "1"
    assert len(run("in.csv", content, "--no-header")[1].splitlines()) == 2
    quick = "--seconds", 0, "--batch-size", 1, "--threads", 1
    status, _, err = command(
        "bench", "model", folder / "model.bwx", "--data", "in.csv", *flags, *quick
    )
    assert (status, err.count("Read in.csv: delimiter ':', header on line 1")) == (0, 1)


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("in.csv", TABLE, ["--keep", "nope"], "no column 'nope'"),
        ("in.csv", TABLE, ["--delimiter", "ab"], "one character, tab or none"),
        ("in.jsonl", '{"text": "a"}', ["--keep", "nope"], "no 'nope' to --keep"),
        ("in.jsonl", '{"text": "a"}', ["--header"], "are for CSV"),
    ],
)
def test_a_bad_flag_writes_nothing(run, name, content, flags, message):
    status, _, err = run(name, content, *flags, "-o", "out.csv")
    assert (status, message in err) == (2, True)
    assert [path.name for path in Path().iterdir()] == [name]


def signal_at_call(monkeypatch, owner, name, number, call=1):
    """Send a real signal to this process, just before that call of the function."""
    function, calls = getattr(owner, name), []

    def signalling(*arguments, **options):
        calls.append(arguments)
        if len(calls) == call:
            signal.raise_signal(number)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, signalling)


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def number(request):
    # If a shell started the tests in the background, they would ignore SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield request.param
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_signal_while_it_computes_keeps_what_is_finished(
    run, logits, monkeypatch, number, ending
):
    signal_at_call(monkeypatch, BatchMapper, "_take_result", number, call=3)
    status, _, err = run("in.csv", TABLE, "-o", name := f"out.{ending}")
    assert (status, f"the first 2 are in {name}" in err) == (128 + number, True)
    assert read_columns(name)["id"] == KEPT["id"][:2]
    np.testing.assert_allclose(read_columns(name)["logits"], logits[:2], atol=1e-4)
    assert {path.name for path in Path().iterdir()} == {"in.csv", name}


@pytest.mark.parametrize(
    ("owner", "function", "name", "kept", "count"),
    [
        (tensors, "write", "out.npz", "out.npz", 3),
        (records, "encode_json", "out.jsonl", "partial-out.jsonl", 1),
    ],
)
def test_a_signal_while_it_writes_loses_nothing(
    run, monkeypatch, number, owner, function, name, kept, count
):
    Path(name).write_text("old")
    signal_at_call(monkeypatch, owner, function, number)
    assert run("in.csv", TABLE, "-o", name)[0] == 128 + number
    assert read_columns(kept)["id"] == KEPT["id"][:count]
    assert kept == name or Path(name).read_text() == "old"


def test_sigterm_leaves_no_temporary_in_other_commands(command, tmp_path, monkeypatch):
    signal_at_call(monkeypatch, Path, "write_bytes", signal.SIGTERM)
    assert command("compile", "forward", "-o", tmp_path / "kernel")[0] == 143
    assert not list(tmp_path.iterdir())


def test_sigterm_from_outside_ends_a_run_that_waits_for_input(folder, tmp_path):
    (source := tmp_path / "in.jsonl").symlink_to("/dev/stdin")
    output = tmp_path / "out.tfrecord.gz"
    arguments = ["run", str(folder / "model.bwx"), str(source), "-o", str(output)]
    with subprocess.Popen(
        [sys.executable, "-m", "blockwright", *arguments, "--batch-size", "1"],
        stdin=subprocess.PIPE,
    ) as process:
        # A pipe holds less than this, so the run has read nearly all of it when this returns.
        process.stdin.write((json.dumps("the film".ljust(10_000)) + "\n").encode() * 200)
        process.stdin.flush()
        process.terminate()
        assert process.wait(60) == 143
    assert 0 < len(list(records.read_example_records(output))) <= 200
    assert set(tmp_path.iterdir()) == {source, output}
