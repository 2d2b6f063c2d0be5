"""A folder of numbered checkpoints, each in torch.distributed.checkpoint's format."""

import io
import pickle
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from blockwright.core.errors import FormatError
from blockwright.interop.ranks import Ranks

# Not checkpoint-N, which transformers' Trainer takes for its own.
_NAME = re.compile(r"blockwright-(\d+)")
_WRITTEN_FIRST = ".blockwright"
_WRITTEN_LAST = ".metadata"


def as_tensor(data: Any) -> Tensor:
    torch.save(data, buffer := io.BytesIO())
    tensor = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
    try:
        from_tensor(tensor)
    except pickle.UnpicklingError as error:
        kind = re.search(r"GLOBAL (\S+)", str(error))
        raise TypeError(
            "a checkpoint holds only tensors, numbers, strings, and lists and dicts of them; "
            f"got {kind[1] if kind else 'something else'}"
        ) from None
    return tensor


def from_tensor(tensor: Tensor) -> Any:
    return torch.load(io.BytesIO(tensor.numpy().tobytes()), "cpu", weights_only=True)


def _numbered(folder: Path) -> dict[int, Path]:
    found = (
        ((_NAME.fullmatch(own.name), own) for own in folder.iterdir()) if folder.exists() else ()
    )
    return dict(sorted((int(match[1]), own) for match, own in found if match and own.is_dir()))


def _is_whole(path: Path) -> bool:
    return (path / _WRITTEN_LAST).is_file()


def last_whole(path: Path) -> Path | None:
    if _is_whole(path):
        return path
    if _NAME.fullmatch(path.name):
        raise FormatError(f"cannot load {path}: it is missing, or was never finished")
    return next(filter(_is_whole, reversed(_numbered(path).values())), None)


@contextmanager
def _quietly(path: Path, verb: str, failure: type[Exception]) -> Iterator[None]:
    """The library warns of a single process, and its error is no Exception."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            raise failure(f"rank {rank} cannot {verb} {path}: {cause!r}") from None


def write(tensors: dict[str, Tensor], folder: Path, keep: int | None, ranks: Ranks) -> Path:
    def make() -> Path:
        path = folder / f"blockwright-{max(_numbered(folder), default=0) + 1}"
        path.mkdir(parents=True)
        (path / _WRITTEN_FIRST).touch()
        return path

    def tidy() -> None:
        every = [own for own in _numbered(folder).values() if (own / _WRITTEN_FIRST).exists()]
        kept = list(filter(_is_whole, every))[-(keep or len(every)) :]
        for own in set(every) - set(kept):
            (own / _WRITTEN_LAST).unlink(missing_ok=True)  # so that half of one never looks whole
            shutil.rmtree(own, ignore_errors=True)

    path = ranks.first(make)
    if False in (seen := ranks.each(path.is_dir())):
        raise OSError(
            f"rank {seen.index(False)} cannot see {path}; all ranks must share the folder"
        )
    with _quietly(path, "write", OSError):
        save(tensors, checkpoint_id=path, process_group=ranks.group, no_dist=ranks.group is None)
    ranks.first(tidy)
    return path


class Reader:
    """`forms` has an empty tensor with the shape and dtype of each that is stored."""

    def __init__(self, path: Path, ranks: Ranks) -> None:
        self.path, self._group = path, ranks.group
        try:
            entries: Any = FileSystemReader(path).read_metadata().state_dict_metadata
            self.forms = {
                name: torch.empty(own.size, dtype=own.properties.dtype, device="meta")
                for name, own in entries.items()
                if hasattr(own, "size")
            }
        except Exception as error:  # a damaged pickle can raise anything
            raise FormatError(f"cannot load {path}: its metadata is damaged ({error!r})") from None

    def fill(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        with _quietly(self.path, "load", FormatError):
            load(
                tensors,
                checkpoint_id=self.path,
                process_group=self._group,
                no_dist=self._group is None,
            )
        return tensors

    def read(self, names: list[str]) -> dict[str, Tensor]:
        return self.fill({name: torch.empty_like(self.forms[name], device="cpu") for name in names})
