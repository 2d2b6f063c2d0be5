"""The folder that `blockwright prune` writes, and from which an interrupted run goes on."""

import hashlib
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from blockwright.core.errors import FormatError
from blockwright.core.files import atomic_path, write_bytes
from blockwright.interop.ranks import Ranks
from blockwright.nn.io.saving import load, save

RECORD = "blockwright-prune.json"
FORMAT_VERSION = 1
_PROGRESS = "unfinished"


def is_unfinished(folder: Path) -> bool:
    return (folder / RECORD).is_file() and (folder / _PROGRESS).is_dir()


class OutputFolder:
    """`settings` tell one job from another. The record holds them, and at last the result."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self._settings = path, json.loads(json.dumps(settings))
        self._progress = path / _PROGRESS
        self.result: dict[str, Any] | None = None
        self._check()

    def _check(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise ValueError(f"the output, {self.path}, is a file; it must be a folder")
        if not (self.path / RECORD).is_file():
            # A run may have been killed while it wrote the record.
            names = [p.name for p in self.path.iterdir() if not p.name.startswith(f".{RECORD}.")]
            if names:
                raise ValueError(
                    f"{self.path} already holds something else, such as {min(names)!r}; "
                    "give a new or empty folder"
                )
            return
        try:
            record = json.loads((self.path / RECORD).read_bytes())
            settings, self.result = dict(record["settings"]), record["result"]
        except (ValueError, KeyError, TypeError) as error:
            raise FormatError(f"{self.path / RECORD} is damaged ({error!r})") from None
        if changed := [key for key, own in self._settings.items() if settings.get(key) != own]:
            raise ValueError(
                f"{self.path} already holds a run with another {' and '.join(changed)}; "
                "repeat that command to resume it, or give a new folder"
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / RECORD).exists():
            self._write(None)
        self._progress.mkdir(exist_ok=True)
        with (self._progress / "lock").open("w") as lock:
            if sys.platform != "win32":
                import fcntl

                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise ValueError(f"another run is writing to {self.path}") from None
            yield

    def _file(self, name: str) -> Path:
        return self._progress / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.pt"

    def recall(self, name: str) -> Any:
        """What was stored, or None."""
        if not self._file(name).exists():
            return None
        try:
            return torch.load(self._file(name), weights_only=True)
        except Exception as error:  # a damaged archive can make the reader raise anything
            raise FormatError(
                f"the checkpoint {self._file(name)} is damaged ({type(error).__name__}); "
                "delete it, and that part of the work is done again"
            ) from error

    def store(self, name: str, data: Any) -> None:
        with atomic_path(self._file(name)) as temporary:
            torch.save(data, temporary)

    def model_file(self, name: str) -> Path:
        return self._file(name).with_suffix(".safetensors")

    def finish(self, result: dict[str, Any]) -> None:
        self._write(result)
        self.clear_progress()

    def clear_progress(self) -> None:
        shutil.rmtree(self._progress, ignore_errors=True)
        for unfinished in self.path.glob(".*.tmp"):  # from a run that was killed as it saved
            unfinished.unlink(missing_ok=True)

    def _write(self, result: dict[str, Any] | None) -> None:
        record = {"format_version": FORMAT_VERSION, "settings": self._settings, "result": result}
        write_bytes(self.path / RECORD, json.dumps(record, indent=2).encode())


class SharedProgress:
    """The first rank's folder, as all ranks see it. The others need no access to its disk."""

    def __init__(self, folder: OutputFolder | None, ranks: Ranks) -> None:
        self.ranks = ranks
        self._folder: Any = folder

    def recall(self, name: str) -> Any:
        return self.ranks.first(lambda: self._folder.recall(name))

    def store(self, name: str, data: Any) -> None:
        self.ranks.first(lambda: self._folder.store(name, data))

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        if (data := self.recall(name)) is None:
            self.store(name, data := compute())
        return data

    def recall_model(self, name: str) -> nn.Module | None:
        def read() -> nn.Module | None:
            return load(file) if (file := self._folder.model_file(name)).exists() else None

        return self.ranks.first(read)

    def store_model(self, name: str, module: nn.Module) -> None:
        self.ranks.first(lambda: save(module, self._folder.model_file(name)))
