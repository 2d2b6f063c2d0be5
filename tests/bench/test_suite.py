"""`blockwright bench`, with real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import isolation
import pytest

from blockwright.bench import result_files
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.machine import disk
from blockwright.bench.suite import plan, runner

pytestmark = pytest.mark.slow

BENCH = sys.executable, "-m", "blockwright", "bench"
needs_fio = pytest.mark.skipif(not shutil.which("fio"), reason="fio is not installed")


@pytest.fixture
def toml(tmp_path):
    def write(text):
        (tmp_path / "suite.toml").write_text(text)
        return tmp_path / "suite.toml"

    return write


@pytest.fixture
def fake_fio(tmp_path, monkeypatch):
    """Puts a shell script in fio's place, and gives the folder to measure."""

    def install(script):
        for name in ("bin", "disk"):
            (tmp_path / name).mkdir()
        (tmp_path / "bin/fio").write_text(f"#!/bin/sh\necho $$ > {tmp_path}/pid\n{script}\n")
        (tmp_path / "bin/fio").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
        return tmp_path / "disk"

    return install


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid_file):
    stat = Path(f"/proc/{pid_file.read_text().strip()}/stat")
    try:
        return ") Z " in stat.read_text()
    except OSError:
        return True


def test_a_file_chooses_benchmarks_and_every_output_is_written(command, toml, tmp_path):
    suite = toml('[memory]\nsizes = "64 KiB"\nthreads = 1\nrounds = 1\n[disk]')
    outputs = [word for name in ("a.json", "a.csv", "a.md") for word in ("-o", tmp_path / name)]
    status, out, _ = command("bench", suite, "--binary", *outputs)
    stored = result_files.read(tmp_path / "a.json")
    assert (status, "GiB/s" in out, "GB/s" in out) == (0, True, False)
    assert "no disk was chosen. Give a folder on it as --path." in out
    assert [(result.size, len(result.processes) > 1) for result in stored.results] == [
        (2**16, True)
    ] * 5
    assert {"cpu", "numa_nodes", "memory_bytes", "gpus", "versions", "load"} <= set(stored.machine)
    assert all("triad" in (tmp_path / name).read_text() for name in ("a.csv", "a.md"))


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("exec sleep 999", "was stopped"),
        ("kill -SEGV $PPID", "signal 11"),
        ("echo no; exit 1", "no"),
    ],
)
def test_a_hung_or_failed_benchmark_does_not_lose_the_others(
    command, fake_fio, toml, script, reason
):
    folder, suite = fake_fio(script), toml("[disk]\n[compute]\nprocesses = 1\nrounds = 1")
    status, out, err = command("bench", suite, "--path", folder, "--timeout", "6s", "--json")
    data = json.loads(out)
    (failure,) = (problem for problem in data["problems"] if problem["kind"] == "failed")
    assert (status, failure["name"], err.count("disk on")) == (1, "disk", 1)
    assert reason in failure["reason"]
    assert data["results"][0]["name"] == "compute/float32"
    assert not list(folder.iterdir())
    wait_until(lambda: has_ended(folder.parent / "pid"))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interruption_keeps_what_has_finished_and_leaves_nothing(fake_fio, tmp_path, ending):
    folder, saved = fake_fio("touch data; exec sleep 999"), tmp_path / "a.json"
    # If a shell started the tests in the background, their children would ignore SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([*BENCH, "compute", "disk", "--path", folder, "-o", saved])
    signal.signal(signal.SIGINT, before)
    wait_until(lambda: list(folder.glob("*/data")))
    process.send_signal(ending)
    process.wait(60)
    wait_until(lambda: has_ended(tmp_path / "pid") and not list(folder.iterdir()))
    if ending != signal.SIGKILL:
        stored = result_files.read(saved)
        assert (process.returncode, stored.results[0].name) == (130, "compute/float32")
        assert any(
            problem.name == "disk" and "interrupted" in problem.reason
            for problem in stored.problems
        )


@needs_fio
def test_disk_uses_a_new_file(command, toml, tmp_path):
    (folder := tmp_path / "a:b c").mkdir()
    (folder / "data").write_text("mine")
    suite = toml('[disk]\nsize = "2 MiB"\nseconds = 0.05\nprocesses = 1')
    data = json.loads(command("bench", suite, "--path", folder, "--json")[1])
    assert [(file.name, file.read_text()) for file in folder.iterdir()] == [("data", "mine")]
    if "no direct I/O" not in str(data["problems"]):
        assert (len(data["results"]), data["problems"]) == (16, [])


@needs_fio
def test_disk_checks_free_space_first(tmp_path):
    job = BenchmarkJob(
        "disk", "", {"size": 2**60, "jobs": 1, "path": "here"}, scratch=str(tmp_path)
    )
    (problem,) = disk.run(job)
    assert (problem.kind, "is needed" in problem.reason, list(tmp_path.iterdir())) == (
        "skipped",
        True,
        [],
    )


def test_collectives_on_three_local_ranks(command, toml):
    suite = toml('[collectives]\nranks = 3\nsizes = [4, 12000]\nrounds = 1\nalgorithms = "Ring"')
    status, out, _ = command("bench", suite, "--device", "cpu", "--json")
    data = json.loads(out)
    assert (status, len(data["results"])) == (0, 12), data["problems"]
    assert {(result["variant"], result["wrong"]) for result in data["results"]} == {("3 ranks", 0)}
    assert [result["work"] for result in data["results"][1::2]] == pytest.approx(
        [16000, 8000, 8000, 12000, 8000, 12000]
    )
    assert "GLOO_SOCKET_IFNAME=lo" in " ".join(data["notes"])
    assert data["problems"][0]["name"] == "collectives/algorithms"


# A launcher's store listens on every interface, so it gets a network with loopback alone.
def test_collectives_join_torchrun(toml, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    suite = toml('[collectives]\nsizes = 64\nrounds = 1\nprocesses = 2\noperations = "all_reduce"')
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29500",
    )
    (result,) = json.loads(isolation.run_python(*launcher, *BENCH[1:], suite, "--json"))["results"]
    assert (result["variant"], len(result["processes"])) == ("2 ranks", 2)


def test_every_gpu_gets_its_jobs_and_some_jobs_get_all_the_gpus(toml):
    suite = toml('[transfer]\nprocesses = 1\n[sustained]\n[collectives]\nalgorithms = ["Tree"]')
    benchmarks = plan.choose_benchmarks([str(suite)], full=False, flags={})
    jobs, _ = plan.make_jobs(benchmarks, plan.choose_devices(["cuda"], ["cuda:0", "cuda:1"]))
    assert [(job.name, job.device, job.environment) for job in jobs] == [
        ("transfer", "cuda:0", {}),
        ("transfer", "cuda:1", {}),
        ("sustained", "gpus", {}),
        ("collectives", "gpus", {}),
        ("collectives", "gpus", {"NCCL_ALGO": "Tree"}),
    ]
    assert jobs[0]["siblings"] == ["cuda:1"]


def test_without_an_extra_its_benchmarks_are_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    jobs, skipped = plan.make_jobs(plan.choose_benchmarks([], full=True, flags={}), ["cpu"])
    assert {job.name for job in jobs} == {"compute", "memory", "latency", "transfer"}
    assert 'pip install "blockwright[torch]"' in str(skipped[0])


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        (["speed"], None, "'speed' is not a benchmark"),
        (["linear", "speed.toml"], None, "speed.toml"),
        (["--path", "/dev/null"], None, "must be a folder"),
        (["compute", "--path", "."], None, "--path applies to none of"),
        (["-o", "a.txt"], None, "must end in .json"),
        (["-o", "nowhere/a.json"], None, "nowhere/a.json: No such file"),
        (["--timeout", "9"], None, "with its unit"),
        (["--device", "cuda:99"], None, "is not one of cpu"),
        ([], "", "names no benchmark"),
        ([], "[memory", "is not TOML"),
        ([], "memory = 3", "must be a table"),
        ([], "[memory]\nsize = 3", "has no 'size'"),
        ([], '[memory]\nsizes = ["3 s"]', "memory.sizes must be a size"),
        ([], "[memory]\nrounds = true", "whole number"),
        ([], "[sustained]\nseconds = nan", "to a week"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(command, toml, arguments, text, message):
    status, out, err = command("bench", *arguments, *([] if text is None else [toml(text)]))
    assert (status, out, "[1/" in err) == (2, "", False)
    assert message in err


def test_an_interrupted_full_run_goes_on_where_it_stopped(command, toml, tmp_path, monkeypatch):
    suite, output = toml("[compute]\nprocesses = 1\n[transfer]\nprocesses = 2"), tmp_path / "a.json"
    started, collect = [], runner._collect

    def interrupt_the_second_transfer(job, *rest):
        started.append(job.name)
        if started.count("transfer") == 2 and job.name == "transfer":
            raise KeyboardInterrupt
        return collect(job, *rest)

    monkeypatch.setattr(runner, "_collect", interrupt_the_second_transfer)
    monkeypatch.setattr(runner, "_LONG_SECONDS", 0)
    status, _, err = command("bench", suite, "--full", "-o", output)
    assert (status, "should take about" in err, "Repeat the command" in err) == (130, True, True)
    status, _, err = command("bench", suite, "--full", "-o", output)
    assert (status, "2 of 3 jobs are from a run at" in err) == (0, True)
    assert started[4:] == ["survey", "transfer"]
    assert len(result_files.read(output).results[-1].processes) == 2
    assert not (tmp_path / "a.json.unfinished").exists()


@needs_fio
def test_several_disk_jobs_with_patterns_of_our_choice(command, toml, tmp_path):
    table = (
        '[disk]\nprocesses = 1\njobs = 2\nsize = "2 MiB"\nseconds = 0.1\npatterns = "read 8 KiB"'
    )
    stored = json.loads(command("bench", toml(table), "--path", tmp_path, "--json")[1])
    rates = [one for one in stored["results"] if one["name"].endswith("bandwidth")]
    if not stored["problems"]:  # the folder may have no direct I/O
        assert [(one["size"], one["facts"]["settings"]["numjobs"]) for one in rates] == [
            (2**20, "2"),
            (8192, "2"),
        ]
