"""The folder that `blockwright prune` writes, and from which an interrupted run goes on."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from blockwright.core.errors import FormatError
from blockwright.core.files import atomic_path, lock_output, write_bytes
from blockwright.interop.ranks import Ranks
from blockwright.nn.hf.loading import PRUNE_CHECKPOINTS, PRUNE_RECORD
from blockwright.nn.io import saving

FORMAT_VERSION = 1
COMMIT, STRUCTURED = "commit", "--structured"


class OutputFolder:
    """`settings` tell one job from another. The record holds them, and at last the result."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self._settings = path, json.loads(json.dumps(settings))
        self._checkpoints = path / PRUNE_CHECKPOINTS
        self.result: dict[str, Any] | None = None
        self.unrecorded: set[str] = set()
        """The settings that the record lacks, because an earlier release wrote it."""
        self._read_record()

    def _read_record(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise ValueError(f"the output, {self.path}, is a file; it must be a folder")
        if not (self.path / PRUNE_RECORD).is_file():
            # A run may have been killed while it wrote the record.
            names = [
                name for name in os.listdir(self.path) if not name.startswith(f".{PRUNE_RECORD}.")
            ]
            if names:
                raise ValueError(
                    f"{self.path} already holds something else, such as {min(names)!r}; "
                    "give a new or empty folder"
                )
            return
        try:
            record = json.loads((self.path / PRUNE_RECORD).read_bytes())
            settings, self.result = dict(record["settings"]), record["result"]
        except (ValueError, KeyError, TypeError) as error:
            raise FormatError(f"{self.path / PRUNE_RECORD} is damaged ({error!r})") from None
        self.unrecorded = self._settings.keys() - settings.keys()
        settings.setdefault(STRUCTURED, False)  # the first release could only prune blocks
        changed = [
            key for key, value in self._settings.items() if settings.get(key, value) != value
        ]
        if COMMIT in changed and "model" not in changed:
            raise ValueError(
                f"{self.path} holds a run on the model's commit {settings[COMMIT]}, and this is "
                f"{self._settings[COMMIT]}; add --revision {settings[COMMIT]}, or give a new folder"
            )
        if changed:
            raise ValueError(
                f"{self.path} already holds a run with another {' and '.join(changed)}; "
                "repeat that command to resume it, or give a new folder"
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it."""
        self.path.mkdir(parents=True, exist_ok=True)
        if self.unrecorded or not (self.path / PRUNE_RECORD).exists():
            self._write_record(None)
        self._checkpoints.mkdir(exist_ok=True)
        with lock_output(self._checkpoints / "lock", self.path):
            yield
        if self.result is not None:  # only now, since Windows cannot delete an open lock file
            self.clear_checkpoints()

    def finish(self, result: dict[str, Any]) -> None:
        """To be called under `lock`, which then clears the checkpoints."""
        self._write_record(result)
        self.result = result

    def clear_checkpoints(self) -> None:
        shutil.rmtree(self._checkpoints, ignore_errors=True)
        for unfinished in self.path.glob(".*.tmp"):  # from a run that was killed as it saved
            shutil.rmtree(unfinished) if unfinished.is_dir() else unfinished.unlink(missing_ok=True)

    def _write_record(self, result: dict[str, Any] | None) -> None:
        record = {"format_version": FORMAT_VERSION, "settings": self._settings, "result": result}
        write_bytes(self.path / PRUNE_RECORD, json.dumps(record, indent=2).encode())


def _read_checkpoint(file: Path) -> Any:
    try:
        return torch.load(file, weights_only=True)
    except Exception as error:  # a damaged archive can make the reader raise anything
        raise FormatError(
            f"the checkpoint {file} is damaged ({type(error).__name__}); "
            "delete it, and that part of the work is done again"
        ) from error


def _write_checkpoint(file: Path, data: Any) -> None:
    with atomic_path(file) as temporary:
        torch.save(data, temporary)


class SharedCheckpoints:
    """The checkpoints in the first rank's output folder. The others need no access to its disk.

    Loading gives None for a name that was never stored.
    """

    def __init__(self, output: Path, ranks: Ranks) -> None:
        self.ranks, self._folder = ranks, output / PRUNE_CHECKPOINTS

    def _file(self, name: str, ending: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.{ending}"

    def load(self, name: str) -> Any:
        file = self._file(name, "pt")
        return self.ranks.on_first(lambda: _read_checkpoint(file) if file.exists() else None)

    def store(self, name: str, data: Any) -> None:
        self.ranks.on_first(lambda: _write_checkpoint(self._file(name, "pt"), data))

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        if (data := self.load(name)) is None:
            self.store(name, data := compute())
        return data

    def load_model(self, name: str) -> nn.Module | None:
        file = self._file(name, "safetensors")
        return self.ranks.on_first(lambda: saving.load(file) if file.exists() else None)

    def store_model(self, name: str, module: nn.Module) -> None:
        self.ranks.on_first(lambda: saving.save(module, self._file(name, "safetensors")))
