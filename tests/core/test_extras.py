import json

import pytest

from blockwright.core.errors import MissingExtraError
from blockwright.core.extras import require


def test_an_installed_module_is_returned():
    assert require("json", extra="text", purpose="reading") is json


def test_a_missing_package_names_its_extra():
    with pytest.raises(MissingExtraError, match=r"drawing needs absent_package, .* \[report\]"):
        require("absent_package.plots", extra="report", purpose="drawing")


def test_a_broken_package_is_not_called_missing(tmp_path, monkeypatch):
    (tmp_path / "broken_package.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        require("broken_package", extra="report", purpose="drawing")
