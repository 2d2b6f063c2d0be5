import json

import numpy as np
import pytest

import blockwright as bw
from blockwright.workflows.demo import read_sentences

TEXTS = read_sentences("calibration.txt")[:12]


@pytest.fixture
def export(command, tiny_model, tmp_path):
    def run(content, *options, model=None):
        if content is not None:
            (data := tmp_path / "texts.tsv").write_text(content, encoding="utf-8")
            options = "--data", data, *options
        model = model or tiny_model("BertForSequenceClassification")
        return command("export", model, "-o", tmp_path / "m.bwx", *options)

    return run


def test_it_calibrates_on_a_column_and_says_what_it_chose(export, tmp_path):
    table = "first\tsecond\n" + "".join(f"{text}\t{text * 9}\n" for text in TEXTS)
    status, out, error = export(table, "--activations", "int8", "--text-column", "second")
    assert status == 0
    assert "text in column 'second', 12 records" in error
    assert "Calibrated on 12 items. Layers smoothed: " in out
    assert np.isfinite(bw.runtime.load(tmp_path / "m.bwx")(TEXTS)["logits"]).all()


def test_it_calibrates_on_pairs(export):
    table = "sentence1\tsentence2\n" + "".join(f"{text}\t{TEXTS[0]}\n" for text in TEXTS)
    report = json.loads(export(table, "--activations", "int8", "--json")[1])
    assert (report["calibration_items"], report["float_layers"]) == (12, [])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("A film.\n", "", "needs --activations int8"),
        ("A film.\n", "--storage int8", "needs --activations int8"),
        ("", "--activations int8", "is empty"),
        ("a\tb\n1\t2\n", "--activations int8", "which column holds the text"),
        (None, "--activations int8 --data absent.txt", "absent.txt"),
        (None, "--activations int8 --text-column 1", "need --data"),
    ],
)
def test_unsuitable_data_is_refused_before_the_model_is_traced(export, content, options, message):
    status, _, error = export(content, *options.split())
    assert (status, "Tracing" in error) == (2, False)
    assert message in " ".join(error.split())
