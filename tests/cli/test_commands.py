import json
import sys

import processes
import pytest

from blockwright.cli import main

SMALL = ["bench", "linear", "--size", "96x64", "--density", "0.5", "--rounds", "1", "--rows", "8"]


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["blockwright", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


def test_doctor(command, monkeypatch, tmp_path):
    monkeypatch.setenv("BLOCKWRIGHT_CACHE_DIR", str(tmp_path / "[bold]"))
    status, out, _ = command("doctor")
    assert status == 0
    assert [line.split()[0] for line in out.splitlines()[:4]] == [
        "CPU",
        "Target",
        "Threads",
        "Kernel",
    ]
    assert str(tmp_path / "[bold]") in out
    facts = json.loads(command("doctor", "--json")[1])
    assert facts["versions"]["torch"] == sys.modules["torch"].__version__
    assert facts["kernel_cache"]["writable"]


def test_without_pytorch_doctor_works_and_bench_names_the_extra():
    out, err = processes.run(
        """
        import sys
        sys.modules["torch"] = None
        from blockwright.cli import main

        for sys.argv[1:] in (["doctor"], ["bench", "linear"]):
            try:
                main()
            except SystemExit as ended:
                print("status", ended.code)
        """
    )
    assert out.endswith("status 0\nstatus 2\n")
    assert "[torch] extra" in err


def test_bench_linear_counts_only_the_blocks_present(command):
    status, out, _ = command(*SMALL, "--rows", "1", "--json")
    result = json.loads(out)
    assert status == 0
    assert [cell["flops"] for cell in result["cells"]] == [8 * 96 * 64, 96 * 64] * 2
    assert len(result["geometric_means"]) == 4
    assert all(value > 0 for value in result["overheads"].values())


def test_bench_linear_prints_every_cell_and_the_means(command):
    status, out, _ = command(*SMALL, "--no-peers", "--no-overheads")
    assert status == 0
    assert sum(line.split()[:4] == ["96", "64", "50%", "8"] for line in out.splitlines()) == 2
    assert "Geometric means" in out


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--block", "16by1", "--block takes a size"),
        ("--block", "256", "block sides must be from 1 to 128"),
        ("--size", "0x8", "--size takes a size"),
        ("--size", "1000000", "the limit"),
        ("--density", "20", "at most 1, got 20"),
        ("--density", "1e-9", "nothing to time"),
        ("--rows", "0", "at least 1"),
    ],
)
def test_bad_input_exits_with_2(command, option, value, message):
    status, out, err = command("bench", "linear", option, value)
    assert (status, out) == (2, "")
    assert message in err
