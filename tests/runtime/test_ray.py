import pickle
from pathlib import Path

import isolation
import numpy as np
import pytest
from commands import command  # noqa: F401
from tiny_models import tiny_model  # noqa: F401

import blockwright as bw
from blockwright.exporter.precision import Precision
from blockwright.workflows.export import run_export


@pytest.fixture(scope="module")
def file(tiny_model):  # noqa: F811
    folder = tiny_model("BertForSequenceClassification", initializer_range=0.5)
    run_export(str(folder), folder / "model.bwx", Precision(), None, print)
    return folder / "model.bwx"


def test_a_pickled_program_needs_no_file(file, tmp_path):
    (moved := tmp_path / "moved.bwx").write_bytes(file.read_bytes())
    program = bw.runtime.load(moved, threads=1)
    data = pickle.dumps(program)
    moved.unlink()
    copy = pickle.loads(data)
    assert (copy.threads, copy.labels) == (1, program.labels)
    np.testing.assert_array_equal(copy("the story")["logits"], program("the story")["logits"])


@pytest.mark.slow
@pytest.mark.parametrize("check", ["dataset", "command", "serving"])
def test_on_a_real_ray(check, file, tmp_path):
    pytest.importorskip("ray")
    isolation.run_python(Path(__file__).with_name("on_ray.py"), check, file, tmp_path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--text", "a", "--ray"], "--ray is for an INPUT file"),
        (["--ray", "ray://127.0.0.1:10001", __file__], "does not work through a client"),
    ],
)
def test_mistakes_are_refused_before_ray_starts(command, file, options, words):  # noqa: F811
    status, _, err = command("run", file, *options)
    assert status == 2
    assert words in err
