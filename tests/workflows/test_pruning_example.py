"""The pruning example, the guide's code, and the accuracy that the guide promises."""

import os
import runpy
import sys
from pathlib import Path

import pytest

from blockwright.workflows.demo import read_sentences

ROOT = Path(__file__).parents[2]


def run_example(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["prune_model.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / "prune_model.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    return {name: float(percent.rstrip("%")) for name, percent in map(str.split, lines)}


def test_the_example_runs_on_a_tiny_model(tiny_model, tmp_path, monkeypatch, capsys):
    # Each sentence has both labels, so any model gets exactly half of them right.
    sentences = read_sentences("calibration.txt")[:8]
    rows = [f"{sentence}\t{label}" for sentence in sentences for label in (0, 1)]
    for name in ("train.tsv", "dev.tsv"):
        (tmp_path / name).write_text("\n".join(["sentence\tlabel", *rows]), encoding="utf-8")
    model = tiny_model("BertForSequenceClassification")
    accuracies = run_example(monkeypatch, capsys, tmp_path, "--model", model)
    assert accuracies == {"dense": 50, "magnitude": 50, "least_squares": 50}


@pytest.mark.slow
def test_distilbert_keeps_its_accuracy_at_half_its_weights(monkeypatch, capsys):
    data = os.environ.get("BLOCKWRIGHT_TEST_DATA")
    if not data or not Path(data, "sst2", "dev.tsv").is_file():
        pytest.skip("needs BLOCKWRIGHT_TEST_DATA to name a folder that holds sst2/dev.tsv")
    assert run_example(monkeypatch, capsys, Path(data, "sst2"))["least_squares"] >= 87.5


def test_the_example_skips_blank_lines_and_names_bad_ones(tmp_path):
    read_rows = runpy.run_path(str(ROOT / "examples" / "prune_model.py"))["read_rows"]
    path = tmp_path / "dev.tsv"
    path.write_bytes('sentence\tlabel\r\n"a"\u2028b \t1\r\n\r\nc\t0\t\r\n \r\n'.encode())
    assert read_rows(path) == [('"a"\u2028b ', 1), ("c", 0)]
    for rows, message in (("a\t1\nb,0\n", "line 3: .*'b,0'"), ("", "no rows")):
        path.write_text("sentence\tlabel\n" + rows)
        with pytest.raises(SystemExit, match=message):
            read_rows(path)
