"""Ordinary mistakes end in one line that names the cause, and never in a traceback."""

import os
import subprocess
import sys
from pathlib import Path

import processes
import pytest
import typer

import blockwright as bw
from blockwright.cli.app import app


def _commands(parser, *words):
    yield pytest.param(words, parser, id=" ".join(words) or "blockwright")
    for name, child in getattr(parser, "commands", {}).items():
        yield from _commands(child, *words, name)


@pytest.fixture
def refusal(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("folder").mkdir()
    Path("empty.bwx").touch()
    Path("a.csv").write_text("text,label\nA fine film,1\n")
    Path("a.jsonl").write_text('{"text": "A fine film"}\n')

    def run(line):
        status, printed, message = command(*line.split())
        assert (status, printed, message.count("\n")) == (2, "", 1)
        return message

    return run


@pytest.mark.parametrize(("words", "parser"), list(_commands(typer.main.get_command(app))))
def test_every_command_and_option_has_help(command, words, parser):
    assert parser.help
    assert [option.name for option in parser.params if not option.help] == []
    # The reference is generated from these, so each is a sentence.
    assert [option.name for option in parser.params if not option.help.endswith(".")] == []
    for flag in ("--help", "-h"):
        status, printed, _ = command(*words, flag)
        assert status == 0
        assert "Usage" in printed


def test_version(command):
    assert command("--version") == (0, f"blockwright {bw.__version__}\n", "")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run no.bwx --text a", "error: no.bwx: No such file"),
        ("run empty.bwx --text a", "truncated or empty"),
        ("run a.csv empty.bwx", "give the program first"),
        ("run empty.bwx a.jsonl -o folder/../a.jsonl", "it is also an input"),
        ("run empty.bwx a.csv --trace empty.bwx", "it is also an input"),
        ("run empty.bwx a.csv --trace no/t.json", "no/t.json: No such file"),
        ("run empty.bwx a.csv --profile -o b.jsonl", "take no --output"),
        ("run empty.bwx --text a --text-column 2", "are for an INPUT file"),
        ("run empty.bwx --text a --trace a.csv", "a.csv must end in .json"),
        ("run empty.bwx dull", "give it as --text"),
        ("run empty.bwx", "give an INPUT file or --text\n"),
        ("export folder -o folder/model.safetensors", "must end in .bwx"),
        ("demo -o a.csv", "a.csv must end in .bwx"),
        ("inspect folder", "it is a folder"),
        ("inspect empty.bwx --disassemble --json", "not both"),
        ("inspect kernel forward --schedule folder", "error: folder: Is a directory"),
        ("compile forward --block 0 -o kernel", "--block takes a size"),
        ("demo -o no/demo.bwx", "no/demo.bwx: No such file"),
        ("prune folder --sparsity 80", "such as 0.5 or 50%"),
        ("compare folder", "holds no results"),
        ("bench nothing", "is not a benchmark"),
        ("bench compute --timeout 0s", "above zero"),
        ("bench model empty.bwx --data a.csv -o a.csv", "it is also an input"),
        ("bench model empty.bwx --data a.csv --case start", "only without a FILE"),
        ("bench model --text-column 1", "only to --data"),
    ],
)
def test_a_mistake_names_its_cause(refusal, line, cause):
    assert cause in refusal(line)


@pytest.mark.parametrize(
    ("package", "line", "extra"),
    [
        ("torch", "export folder -o new.bwx", "hf"),
        ("torch", "prune folder --dry-run", "hf"),
        ("torch", "bench gemm", "torch"),
        ("torch", "tune --device cuda", "gpu"),
        ("matplotlib", "report folder", "report"),
    ],
)
def test_a_missing_extra_is_named(refusal, monkeypatch, package, line, extra):
    monkeypatch.setitem(sys.modules, package, None)
    assert f'{sys.executable} -m pip install "blockwright[{extra}]"' in refusal(line)


def test_a_bad_variable_is_not_blamed_on_the_input(refusal, monkeypatch):
    monkeypatch.setenv("BLOCKWRIGHT_DEBUG", "yes")
    assert refusal("run empty.bwx a.csv").startswith("error: BLOCKWRIGHT_DEBUG must be")


def test_an_interruption_is_quiet(command, monkeypatch):
    def interrupted():
        raise KeyboardInterrupt

    monkeypatch.setattr("blockwright.bench.machine.environment.describe", interrupted)
    assert command("doctor") == (130, "", "")


@pytest.mark.parametrize(
    ("flag", "unbuffered"), [("--version", ""), ("--version", "1"), ("-h", "")]
)
def test_a_closed_pipe_is_quiet_and_is_no_failed_check(flag, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        ended = subprocess.run(
            [sys.executable, "-m", "blockwright", flag],
            stdout=pipe,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            check=False,
        )
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_an_interruption_while_it_starts_is_quiet():
    out, err = processes.run(
        """
        import sys

        class Interrupt:
            def find_spec(self, name, *_):
                if name in ("numpy", "typer"):
                    raise KeyboardInterrupt

        sys.meta_path.insert(0, Interrupt())
        from blockwright.cli import main

        try:
            main()
        except SystemExit as ended:
            print(ended.code)
        """
    )
    assert (out, err) == ("130\n", "")


def test_doctor_names_a_bad_setting(command, monkeypatch):
    monkeypatch.setenv("BLOCKWRIGHT_AUTOTUNE", "yes")
    status, _, err = command("doctor")
    assert status == 2
    assert "BLOCKWRIGHT_AUTOTUNE must be 0 or 1" in err
