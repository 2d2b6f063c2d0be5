"""The folder beside the output, from which an interrupted run goes on."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from blockwright.core.errors import FormatError
from blockwright.core.files import lock_output, write_bytes
from blockwright.workflows.optimizing.report import Candidate, candidate_from_dict

_FORMAT_VERSION = 1
_RECORD, _LOCK = "optimize.json", "lock"


def work_folder_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.unfinished")


@dataclass
class WorkFolder:
    path: Path
    job: dict[str, Any]
    """What tells one job from another."""
    seconds: float = 0.0
    """Spent until the last candidate was stored."""
    held_out: int = 0
    candidates: list[Candidate] = field(default_factory=list)

    def program_file(self, number: int) -> Path:
        return self.path / f"{number}.bwx"

    def model_file(self, number: int) -> Path:
        return self.path / f"{number}.safetensors"

    def store(self) -> None:
        record = {key: value for key, value in asdict(self).items() if key != "path"}
        text = json.dumps({"format_version": _FORMAT_VERSION} | record, indent=2)
        write_bytes(self.path / _RECORD, text.encode())

    def restore(self) -> None:
        try:
            record = json.loads((self.path / _RECORD).read_bytes())
            changed = [key for key, value in self.job.items() if record["job"][key] != value]
            self.seconds, self.held_out = float(record["seconds"]), int(record["held_out"])
            self.candidates = list(map(candidate_from_dict, record["candidates"]))
        except (ValueError, KeyError, TypeError) as error:
            raise FormatError(f"{self.path} is damaged ({error!r}); delete it") from None
        if changed:
            raise ValueError(
                f"{self.path} holds an interrupted run with another {' and '.join(changed)}; "
                "repeat that command to resume it, or delete that folder"
            )


@contextmanager
def open_work_folder(output: Path, job: dict[str, Any]) -> Iterator[WorkFolder]:
    """It keeps other runs out. It stays only if the block fails after a candidate was stored."""
    folder = WorkFolder(work_folder_of(output), json.loads(json.dumps(job)))
    names = {*os.listdir(folder.path)} - {_LOCK} if folder.path.is_dir() else set()
    if folder.path.is_file() or (names and _RECORD not in names):
        raise ValueError(f"optimize needs the name {folder.path}, which holds something else")
    folder.path.mkdir(exist_ok=True)
    is_ours = is_finished = False
    try:
        with lock_output(folder.path / _LOCK, output):
            folder.restore() if (folder.path / _RECORD).exists() else folder.store()
            is_ours = True
            yield folder
            is_finished = True
    finally:
        if is_finished or (is_ours and not folder.candidates):
            shutil.rmtree(folder.path, ignore_errors=True)
