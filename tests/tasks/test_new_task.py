"""Adding a task takes one class and one line in the table."""

import json

import numpy as np
import pytest

from blockwright.core import timing
from blockwright.formats.labels import read_classes
from blockwright.tasks import TASKS, Task
from blockwright.tasks.measures import Measure, are_equal
from blockwright.workflows.demo import read_sentences
from blockwright.workflows.quality import QualityScore


class NextSentenceTask(Task):
    """A made-up task: does the second text follow the first?"""

    name = "follows"
    text_heads = ("ForNextSentencePrediction",)
    auto_class = "AutoModelForNextSentencePrediction"
    has_label_columns = True
    quality = (Measure("error rate", np.not_equal, is_share=True, lower_is_better=True),)
    agreement = (Measure("same verdict", are_equal),)
    demo_agreement = Measure("same_verdict", are_equal, wording="{sentences} verdicts compared")

    def answer(self, output, notes, decode_token):
        return {"verdict": ["yes", "no"][output.argmax()]}

    def read_labels(self, texts, label_names):
        return np.array(read_classes(texts, ["yes", "no"]))

    def predict(self, output):
        return output.argmax(1)


def test_one_class_and_one_line_add_a_task_to_every_command(
    command, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setitem(TASKS, NextSentenceTask.name, NextSentenceTask())

    timed = timing.interleave
    monkeypatch.setattr(timing, "interleave", lambda runs, **_: timed(runs, rounds=1, seconds=0))
    dense = tiny_model("BertForNextSentencePrediction", initializer_range=0.5)
    data, pruned, file = tmp_path / "dev.tsv", tmp_path / "pruned", tmp_path / "model.bwx"
    texts = read_sentences("calibration.txt")[:21]
    labels = ["yes", "no"] * 10
    rows = map("\t".join, zip(texts, texts[1:], labels, strict=False))
    data.write_text("\n".join(["text1\ttext2\tlabel", *rows]))

    def output_of(*arguments):
        status, out, err = command(*arguments)
        assert status == 0, err
        return out

    prune = "prune", dense, "--data", data, "--eval", data, "-o", pruned
    quality, agreement = json.loads(output_of(*prune, "--json"))["quality"]
    assert (quality["measure"], agreement["measure"]) == ("error rate", "same verdict")
    assert f"{quality['sparse']:.1%}" in output_of(*prune)
    assert QualityScore("error rate", 0.2, 0.3).drop == pytest.approx(0.5)

    output_of("export", pruned, "-o", file)
    assert json.loads(output_of("inspect", file, "--json"))["task"] == "follows"
    verdicts = [json.loads(line)["verdict"] for line in output_of("run", file, data).splitlines()]
    assert np.mean(np.array(verdicts) != labels) == pytest.approx(quality["sparse"])

    bench = "bench", "model", file, "--data", data, "--seconds", 0, "--batch-size", 1, "--json"
    result = json.loads(output_of(*bench))["results"][0]
    assert (result["name"], result["value"]) == ("program/error rate", quality["sparse"])
    (row,) = json.loads(output_of("evaluate", file, "--data", data, "--json"))["quality"]
    assert row["value"] == quality["sparse"]
    assert "verdicts compared" in output_of("demo", "--model", dense)
