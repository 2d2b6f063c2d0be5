import sys

import pytest

from blockwright.cli import main


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        """The exit status, standard output and standard error."""
        monkeypatch.setattr(sys, "argv", ["blockwright", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run
