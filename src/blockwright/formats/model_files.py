"""The files of a Hugging Face model, in a folder or on the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from blockwright.formats.hub_files import HubFiles, describe_hub_error

PROCESSOR_SETTINGS = "preprocessor_config.json"
PYTORCH_WEIGHTS = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
"""transformers uses the first that is there."""
ONNX_FILES = "onnx/model.onnx", "model.onnx"


class _LoadError(ValueError):
    """Already names the model and the cause."""


class ModelFiles:
    """Of the model that the user calls `name`. Failures raise `ValueError`."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, folder = name, Path(name).expanduser()
        self.folder = folder if folder.is_dir() else None
        if folder.is_file():
            raise self.error("it is a file, and not a folder")
        if not self.folder and (folder.is_absolute() or name[:1] in ("", ".")):
            raise self.error("there is no such folder")
        if self.folder and revision is not None:
            raise self.error("it is a folder, and --revision is for a model on the hub")
        with self.explain_errors():
            self._hub = None if self.folder else HubFiles(name, revision)
        self.commit = self._hub.commit if self._hub else None
        """The commit on the hub from which every file comes."""

    def error(self, cause: str) -> ValueError:
        return _LoadError(f"cannot load model {self.name!r}: {cause}")

    @property
    def short_name(self) -> str:
        return self.folder.resolve().name if self.folder else self.name

    @contextmanager
    def explain_errors(self, advice: str = "") -> Iterator[None]:
        """Turn a library's many kinds of failure into one short message."""
        try:
            yield
        except _LoadError:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__
            if advice and "trust_remote_code" in str(error):
                cause, advice = "it comes with code of its own", "Blockwright never runs such code"
            elif advice and (hub_cause := describe_hub_error(error)):
                cause, advice = hub_cause, ""
            raise self.error(f"{cause}; {advice}" if advice else cause) from error

    def find_file(self, name: str) -> Path | None:
        """A file of the model's, on this machine. None means that the model surely has none."""
        if self._hub is None:
            return file if (file := Path(str(self.folder), name)).is_file() else None
        with self.explain_errors():
            return self._hub.find(name)

    def read_json(self, name: str) -> dict[str, Any]:
        """It is empty if there is no such file."""
        file = self.find_file(name)
        with self.explain_errors(f"its {name} must hold a JSON object"):
            return dict(json.loads(file.read_bytes()).items()) if file else {}

    def has_only_onnx(self) -> bool:
        is_saved = self.folder is not None and any(self.folder.glob("*.safetensors"))
        has_weights = is_saved or any(map(self.find_file, PYTORCH_WEIGHTS))
        return not has_weights and any(map(self.find_file, ONNX_FILES))
