import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["layers.md", "saving.md"])
def test_the_examples_run(name, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / name).read_text(encoding="utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert "assert" in code
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "page"})
