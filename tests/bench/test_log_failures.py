"""A log in which a tool or its launcher tells of a failure never passes a check."""

import json

import pytest
import synthetic_logs as synthetic

LOGS = synthetic.ALL | {"rocshmem": synthetic.rocshmem(4)}
FAILURES = [
    ("rocshmem", "Data validation error at idx 3\nGot 1, Expected 0", "wrong"),
    ("rocshmem", "data validation error\ngot 4, expected 5", "wrong"),
    ("rocshmem", "error = 719 ", "failed"),
    ("rocshmem", "Error allocating memory from symmetric heap", "failed"),
    ("rocshmem", "The user-provided time limit for job execution has been reached:", "failed"),
    ("nccl", "node-a: Test NCCL failure common.cu:1 'unhandled system error'", "failed"),
    ("nccl", "node-a: Test timeout (60s) common.cu:1", "failed"),
    ("nccl", "srun: error: node-b: task 3: Killed", "failed"),
    ("nccl", "mpirun noticed that process rank 1 on node b exited on signal 9 (Killed).", "failed"),
    ("nvbandwidth", " Invalid value when checking the pattern at <0x7f00>", "wrong"),
    ("nvbandwidth", "[CUDA_ERROR_UNKNOWN] unknown error in expression cuInit(0)", "failed"),
    ("nvbandwidth", "ERROR: Testcase copy not found!", "failed"),
    ("babelstream", "Validation failed on sum. Error 0.3", "wrong"),
    ("stream", "Failed Validation on array a[]", "wrong"),
    ("stream", "Segmentation fault (core dumped)", "failed"),
    ("fio", "fio: terminating on signal 2", "failed"),
]


@pytest.mark.parametrize(("tool", "message", "kind"), FAILURES)
def test_a_failure_fails_every_check(command, tmp_path, tool, message, kind):
    (fleet := tmp_path / "fleet").mkdir()
    for name in "abc":
        (fleet / f"{name}.log").write_text(LOGS[tool])
    lines, bad = LOGS[tool].splitlines(), fleet / "d.log"
    # A tool that dies leaves its log cut short. fio still writes its report.
    for end in (len(lines), 3, 1) if tool != "fio" else (len(lines),):
        bad.write_text("\n".join([*lines[:end], message, ""]))
        for paths in ([fleet / "a.log", bad], [fleet]):
            status, out, err = command("compare", *paths, "--json")
            assert status == 1, err
            (fault,) = (
                fault for fault in json.loads(out)[0]["faults"] if "line" in fault["reason"]
            )
            first_line = message.splitlines()[0].strip()
            assert (fault["kind"], fault["reason"]) == (
                kind,
                f"{bad}, line {end + 1}: {first_line}",
            )
        (tmp_path / "a.toml").write_text('[[require]]\nname = "*"')
        assert command("compare", bad, "--require", tmp_path / "a.toml")[0] == 1


@pytest.mark.parametrize(("verdict", "status"), [("OK", 0), ("FAILED", 1)])
def test_nccl_below_its_own_minimum(command, tmp_path, verdict, status):
    (tmp_path / "a.log").write_text(synthetic.nccl())
    (tmp_path / "b.log").write_text(synthetic.nccl().replace(": 9.5", f": 9.5 {verdict}"))
    actual_status, out, _ = command("compare", tmp_path / "a.log", tmp_path / "b.log")
    assert (actual_status, "9.5 FAILED" in out, "10 same" in out) == (status, bool(status), True)


def test_a_rocshmem_test_that_died_before_its_title(command, tmp_path):
    first_line = synthetic.rocshmem_command("put_n2_w1_z1")
    (tmp_path / "a.log").write_text(first_line + synthetic.rocshmem(4))
    (tmp_path / "b.log").write_text(first_line + "processes exited with non-zero status\n")
    assert command("compare", tmp_path / "a.log", tmp_path / "b.log")[0] == 1
