import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_bytes.py"


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["train_bytes.py", *map(str, arguments)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_both_models_learn_a_repeating_text(tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text("to be or not to be, " * 200)
    run(monkeypatch, tmp_path / "text", "--length", 256, "--steps", 80, "--width", 32)
    sparse, dense = (line.split() for line in capsys.readouterr().out.splitlines()[1:])
    assert (sparse[0], dense[0]) == ("sparse", "dense")
    # Knowing only each byte's frequency would cost 2.7 bits.
    assert max(float(sparse[1]), float(dense[1])) < 2


def test_a_short_or_missing_file_is_refused(tmp_path, monkeypatch, capsys):
    (tmp_path / "short").write_text("abc")
    for name, message in (("short", "has 3 bytes"), ("missing", "No such file")):
        with pytest.raises(SystemExit, match="2"):
            run(monkeypatch, tmp_path / name)
        assert message in capsys.readouterr().err
