import pytest
from commands import command
from generating_models import generator_file
from tiny_models import tiny_model

from blockwright.workflows.export import ExportSettings, run_export

__all__ = ["command", "generator_file", "tiny_model"]


@pytest.fixture(scope="session")
def export():
    def write(folder, **settings):
        run_export(ExportSettings(str(folder), **settings), folder / "model.bwx", print)
        return folder / "model.bwx"

    return write


@pytest.fixture
def succeed(command):
    def run(*arguments):
        status, out, err = command(*arguments)
        assert status == 0, err
        return out

    return run


@pytest.fixture
def fail(command):
    def run(*arguments):
        status, _, err = command(*arguments)
        assert status == 2, err
        return err

    return run
