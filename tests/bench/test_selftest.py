"""`blockwright selftest`, on the CPU. A GPU runs the same code."""

import json
import subprocess
import sys

import pytest
import torch
from commands import command

from blockwright.bench import result_files
from blockwright.bench.selftest import cases, checks, runner
from blockwright.core.errors import WrongResultError
from blockwright.ops import functional

__all__ = ["command"]


@pytest.mark.slow
def test_every_case_passes_and_is_saved(command, tmp_path):
    status, out, err = command("selftest", "--minutes", 30, "-o", tmp_path / "found.json")
    found, listed = result_files.read(tmp_path / "found.json"), cases.list_checks(is_gpu=False)
    assert (status, found.problems) == (0, []), out + err
    assert all(f"{case.name}: right" in out for case in listed)
    assert f"{len(listed)} of {len(listed)} checks passed and 12 of 12 timings ran" in out
    names = [result.name.rpartition("/")[2] for result in found.results]
    assert names.count("ours") >= 12 <= names.count("dense") + names.count("vendor")
    assert found.machine["versions"]["torch"]


def test_a_wrong_value_or_gradient_is_caught(monkeypatch):
    linear, like = functional.linear, torch.empty(0)
    assert checks.linear(like, (16, 16), 8, 64) < 1e-6
    for spoil, what in (
        (lambda y: y * 1.001, "the value"),
        (lambda y: y + (y - y.detach()) / 999, "gradient 1"),
    ):
        monkeypatch.setattr(
            functional, "linear", lambda *a, spoil=spoil, **k: spoil(linear(*a, **k))
        )
        with pytest.raises(WrongResultError, match=f"{what} is off"):
            checks.linear(like, (16, 16), 8, 64)


@pytest.mark.slow
def test_it_goes_on_after_an_error_a_crash_and_a_wrong_result(command, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, types\n"
        "from blockwright.core.errors import WrongResultError\n"
        "def wrong(like): raise WrongResultError('it is off')\n"
        "sys.modules['blockwright.bench.selftest.faulty'] = types.SimpleNamespace(\n"
        "    error=lambda like: 1 / 0, crash=lambda like: os.abort(), wrong=wrong,\n"
        "    missing=lambda like: __import__('no_such_library'), right=lambda like: 0.0)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    names = "error", "crash", "wrong", "missing", "right"
    faulty = [cases.Case(name, f"faulty:{name}", "float32", {}, {}) for name in names]
    monkeypatch.setattr(runner, "list_checks", lambda is_gpu: faulty)
    monkeypatch.setattr(runner, "list_timings", lambda is_gpu: [])
    monkeypatch.chdir(tmp_path)
    status, out, _ = command("selftest")
    found = result_files.read(tmp_path / "blockwright-selftest.json")
    kinds = {problem.name: problem.kind for problem in found.problems}
    assert kinds == {"error": "failed", "crash": "failed", "wrong": "wrong", "missing": "skipped"}
    assert (status, "1 of 5 checks passed" in out, "by signal 6" in out) == (1, True, True)


@pytest.mark.slow
def test_a_hang_at_the_deadline_fails_and_holds_up_no_other_case(command, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time, types\n"
        "sys.modules['blockwright.bench.selftest.faulty'] = types.SimpleNamespace(\n"
        "    hang=lambda like: time.sleep(1e6), right=lambda like: 0.0)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    names = ["hang", *["right"] * 4]
    faulty = [cases.Case(f"{n} {i}", f"faulty:{n}", "float32", {}, {}) for i, n in enumerate(names)]
    monkeypatch.setattr(runner, "list_checks", lambda is_gpu: faulty)
    monkeypatch.setattr(runner, "list_timings", lambda is_gpu: [])
    monkeypatch.setattr(runner, "count_workers", lambda device: 2)
    monkeypatch.setattr(runner, "_SUSPECT_SECONDS", 0)
    status, out, _ = command("selftest", "--minutes", 1, "-o", tmp_path / "a.json")
    assert (status, "4 of 5 checks passed" in out, "had not ended" in out) == (1, True, True), out


def test_it_keeps_to_its_time_and_says_what_it_left_out(command, tmp_path):
    status, out, err = command("selftest", "--minutes", 0.001, "--json", "-o", tmp_path / "a.json")
    assert (status, "no check had time" in err) == (1, True)
    assert {problem["reason"] for problem in json.loads(out)["problems"]} == {"the time ran out"}
    for bad in (("--minutes", 0), ("--device", "cuda:99"), ("-o", tmp_path / "a.bwx")):
        assert command("selftest", *bad)[0] == 2


@pytest.mark.slow
def test_the_gpus_cases_need_only_what_a_pytorch_image_has(tmp_path):
    code = """if True:
        import sys, types
        sys.modules.update(dict.fromkeys(["platformdirs", "llvmlite", "ml_dtypes", "safetensors"]))
        import filelock, torch
        del filelock.lock_descriptor
        from blockwright.bench.selftest import behaviour, checks, job, timings
        from blockwright.cli import main
        from blockwright.ops import devices
        devices.is_on_gpu = lambda tensor: True
        assert checks.linear(torch.empty(0), (16, 16), 3, 64) < 1e-6
        from blockwright.exporter import on_device
        on_device.require_gpu = lambda *_: torch.device("cpu")
        on_device._LayerTimer = lambda: None
        like = types.SimpleNamespace(device="cuda", dtype=torch.float32)
        assert behaviour.program(like) < 1e-6
        sys.argv[1:] = "selftest", "--minutes", "0.001"
        main()
    """
    environment = {"TRITON_INTERPRET": "1", "PYTHONPATH": ":".join(sys.path)}
    environment["BLOCKWRIGHT_AUTOTUNE"] = "0"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert "no check had time" in done.stderr, done.stderr
    assert result_files.read(tmp_path / "blockwright-selftest.json").machine["versions"]["triton"]
