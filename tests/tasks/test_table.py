import ast
import json
from pathlib import Path

import numpy as np
import pytest
import transformers

import blockwright as bw
from blockwright.nn.hf.loading import find_task
from blockwright.tasks import TASKS


def identity_program(task, labels, shape):
    """Its one output is its input."""
    notes = f"note task {json.dumps(task)}\nnote labels {json.dumps(labels)}"
    body = f"main(%x: float32{list(shape)})\nreturn %x"
    return bw.runtime.assemble(f'inputs ["x"]\noutputs ["y"]\n{notes}\n{body}')


@pytest.mark.parametrize(
    ("task", "labels", "output", "answer"),
    [
        ("label", ["a", "b"], [0, np.log(3)], {"label": "b", "score": pytest.approx(0.75)}),
        ("label", ["a", "b"], [0, 1, 2], {}),
        ("labels", ["a", "b", "c"], [1, 0, 2], {"labels": ["a", "c"]}),
        ("score", [], [-2], {"score": -2}),
        ("score", [], [1, 2], {}),
        ("tokens", ["a", "b"], [[0, 1], [1, 0], [1, 0]], {"labels": ["b", "a", "a"]}),
        ("tokens", ["a", "b"], [0, 1], {}),
        ("next_token", [], [[0, 1]], {}),  # it has no tokenizer
        ("embedding", [], [0, 1], {}),
        ("other", [], [0, 1], {}),
    ],
)
def test_each_tasks_answer(task, labels, output, answer):
    batch = np.float32([output])
    program = identity_program(task, labels, batch.shape)
    assert program.answer(program(batch)) == program.answer({"y": batch[0]}) == answer


def test_an_answer_is_for_one_item_unless_the_task_is_unknown():
    outputs = {"y": np.ones((2, 1), np.float32)}
    with pytest.raises(ValueError, match="outputs of 2 items"):
        identity_program("score", [], (2, 1)).answer(outputs)
    assert identity_program("other", [], (2, 1)).answer(outputs) == {}


@pytest.mark.parametrize("task", ["follows", ["label"], None])
def test_a_program_with_a_task_that_is_not_in_the_table_is_refused(task):
    with pytest.raises(bw.FormatError, match=r"line 3 .* the note 'task' makes no sense"):
        identity_program(task, [], (1, 2))


@pytest.mark.parametrize(
    ("architecture", "settings", "name"),
    [
        ("BertForSequenceClassification", {}, "label"),
        ("ViTForImageClassification", {}, "label"),
        ("BertForSequenceClassification", {"num_labels": 1}, "score"),
        ("BertForSequenceClassification", {"problem_type": "regression"}, "score"),
        (
            "BertForSequenceClassification",
            {"num_labels": 1, "problem_type": "multi_label_classification"},
            "labels",
        ),
        ("BertForTokenClassification", {"num_labels": 1}, "tokens"),
        ("GPT2LMHeadModel", {}, "next_token"),
        ("BertForMaskedLM", {}, None),
        ("", {}, None),
    ],
)
def test_a_config_is_recognised(architecture, settings, name):
    assert find_task(architecture, transformers.BertConfig(**settings)) is TASKS.get(name)


def test_nothing_outside_the_package_compares_a_task_with_a_name():
    root = Path(bw.__file__).parent
    for file in set(root.rglob("*.py")) - set((root / "tasks").glob("*.py")):
        source = file.read_text("utf-8")
        for node in ast.walk(ast.parse(source)) if "task" in source else ():
            if isinstance(node, ast.Compare) and "task" in ast.unparse(node.left):
                assert not any(repr(name) in ast.unparse(node) for name in TASKS), file
