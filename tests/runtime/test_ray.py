import pickle
from pathlib import Path

import isolation
import numpy as np
import pytest
from commands import command  # noqa: F401
from tiny_models import tiny_model  # noqa: F401

import blockwright as bw
from blockwright.runtime.ray_data import _size_pool
from blockwright.workflows.export import ExportSettings, run_export


@pytest.fixture(scope="module")
def file(tiny_model):  # noqa: F811
    folder = tiny_model("BertForSequenceClassification", initializer_range=0.5)
    run_export(ExportSettings(str(folder)), folder / "model.bwx", print)
    return folder / "model.bwx"


def test_a_pickled_program_needs_no_file(file, tmp_path):
    (moved := tmp_path / "moved.bwx").write_bytes(file.read_bytes())
    program = bw.runtime.load(moved, threads=1)
    data = pickle.dumps(program)
    moved.unlink()
    copy = pickle.loads(data)
    assert (copy.threads, copy.labels) == (1, program.labels)
    np.testing.assert_array_equal(copy("the story")["logits"], program("the story")["logits"])


@pytest.mark.parametrize(
    ("nodes", "threads", "workers", "least_most_and_cpus"),
    [
        ([8], 1, None, (1, None, 1)),
        ([8], 1, 7, (7, 7, 1)),
        ([8], 1, 8, (7, 8, 1)),
        ([0, 4, 4], 4, 2, (1, 2, 4)),
        ([5, 4], 4, 2, (2, 2, 4)),
        ([8], 8, None, (1, 1, 7)),
        ([1], 1, 1, (1, 1, 0)),
        ([0], 4, None, (1, None, 4)),  # a cluster that has yet to grow
    ],
)
def test_the_workers_that_ray_must_start_leave_a_cpu(nodes, threads, workers, least_most_and_cpus):
    assert _size_pool(nodes, threads, workers) == least_most_and_cpus


@pytest.mark.slow
@pytest.mark.parametrize("check", ["dataset", "files", "command", "serving", "serve_command"])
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
