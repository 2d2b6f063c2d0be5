import re
import shlex
import shutil
import subprocess
from pathlib import Path

import public_api
import pytest
import typer

from blockwright import masks, patterns
from blockwright.cli.app import app
from blockwright.cpu import c_interface
from blockwright.cpu.catalog import KernelRequest
from blockwright.jit import target

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


def code_blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL))


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
@pytest.mark.parametrize("page", [page for page in sorted(PAGES) if code_blocks(page, "python")])
def test_the_examples_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code_blocks(page, "python"), {"__name__": "page"})
    assert capsys.readouterr().out == code_blocks(page, "text")


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_c_example_runs(tmp_path):
    c_interface.write(
        KernelRequest("gemm", target.host(), shape=(16, 4096, 4096, "NT")), tmp_path / "small_gemm"
    )
    (tmp_path / "program.c").write_text(code_blocks("kernels.md", "c"))
    subprocess.run(["cc", "program.c", "small_gemm.o"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"]).returncode == 0


def _command_lines():
    for name, text in PAGES.items():
        lines = re.findall(r"^blockwright (.*)", code_blocks(name, "sh"), re.MULTILINE)
        yield from lines + re.findall(r"`blockwright ([^`]*)`", text)


def _flags(command):
    own = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    return own.union(*map(_flags, getattr(command, "commands", {}).values()))


def test_every_command_line_uses_flags_that_exist():
    commands, lines = typer.main.get_command(app).commands, list(_command_lines())
    assert len(lines) > 50
    for line in lines:
        name, *words = shlex.split(line, comments=True)
        assert {word for word in words if word.startswith("-")} <= _flags(commands[name]), line


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"docs/{page}" not in PAGES["README.md"]] == ["README.md"]


def test_every_pattern_and_mask_is_on_its_page():
    assert [name for name in patterns.__all__ if f"`{name}" not in PAGES["layouts.md"]] == []
    assert [name for name in masks.__all__ if f"`{name}(" not in PAGES["masks.md"]] == []


def test_the_public_names_and_their_arguments_are_those_of_the_reference():
    assert public_api.page() == PAGES["api.md"]
