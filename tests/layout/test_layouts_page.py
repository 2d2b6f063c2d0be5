import re
from pathlib import Path

import pytest

from blockwright import patterns

PAGE = (Path(__file__).parents[2] / "docs" / "layouts.md").read_text(encoding="utf-8")


def code_blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL))


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
def test_the_examples_run_and_print_what_the_page_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code_blocks("python"), {})
    assert capsys.readouterr().out == code_blocks("text")


def test_every_pattern_is_on_the_page():
    assert [name for name in patterns.__all__ if f"`{name}" not in PAGE] == []
