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


def serialize(data: Any) -> Tensor:
    """Plain data as a tensor of bytes. What `weights_only` could not load is refused."""
    torch.save(data, buffer := io.BytesIO())
    tensor = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
    try:
        deserialize(tensor)
    except pickle.UnpicklingError as error:
        refused = re.search(r"GLOBAL (\S+)", str(error))
        raise TypeError(
            "a checkpoint holds only tensors, numbers, strings, and lists and dicts of them; "
            f"got {refused[1] if refused else 'something else'}"
        ) from None
    return tensor


def deserialize(tensor: Tensor) -> Any:
    return torch.load(io.BytesIO(tensor.numpy().tobytes()), "cpu", weights_only=True)


def _list_checkpoints(folder: Path) -> dict[int, Path]:
    """By number, in rising order."""
    paths = folder.iterdir() if folder.exists() else ()
    matches = ((_NAME.fullmatch(path.name), path) for path in paths)
    return dict(sorted((int(match[1]), path) for match, path in matches if match and path.is_dir()))


def _is_complete(path: Path) -> bool:
    return (path / _WRITTEN_LAST).is_file()


def find_latest(path: Path) -> Path | None:
    if _is_complete(path):
        return path
    if _NAME.fullmatch(path.name):
        raise FormatError(f"cannot load {path}: it is missing, or was never finished")
    return next(filter(_is_complete, reversed(_list_checkpoints(path).values())), None)


@contextmanager
def _translate_errors(path: Path, verb: str, failure: type[Exception]) -> Iterator[None]:
    """PyTorch's `CheckpointException` is no `Exception`. Its warning of one process is hidden."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            raise failure(f"rank {rank} cannot {verb} {path}: {cause!r}") from None


def write(tensors: dict[str, Tensor], folder: Path, keep: int | None, ranks: Ranks) -> Path:
    def make_folder() -> Path:
        path = folder / f"blockwright-{max(_list_checkpoints(folder), default=0) + 1}"
        path.mkdir(parents=True)
        (path / _WRITTEN_FIRST).touch()
        return path

    def delete_old() -> None:
        paths = _list_checkpoints(folder).values()
        ours = [path for path in paths if (path / _WRITTEN_FIRST).exists()]
        kept = list(filter(_is_complete, ours))[-(keep or len(ours)) :]
        for old in set(ours) - set(kept):
            (old / _WRITTEN_LAST).unlink(missing_ok=True)  # so that half of one never looks whole
            shutil.rmtree(old, ignore_errors=True)

    path = ranks.on_first(make_folder)
    if False in (is_visible := ranks.from_each(path.is_dir())):
        raise OSError(
            f"rank {is_visible.index(False)} cannot see {path}; all ranks must share the folder"
        )
    with _translate_errors(path, "write", OSError):
        save(tensors, checkpoint_id=path, process_group=ranks.group, no_dist=ranks.group is None)
    ranks.on_first(delete_old)
    return path


class CheckpointReader:
    """`stored` has a meta tensor with the shape and dtype of each tensor in the checkpoint."""

    def __init__(self, path: Path, ranks: Ranks) -> None:
        self.path, self._group = path, ranks.group
        try:
            metadata: Any = FileSystemReader(path).read_metadata().state_dict_metadata
            self.stored = {
                name: torch.empty(info.size, dtype=info.properties.dtype, device="meta")
                for name, info in metadata.items()
                if hasattr(info, "size")
            }
        except Exception as error:  # a damaged pickle can raise anything
            raise FormatError(f"cannot load {path}: its metadata is damaged ({error!r})") from None

    def fill(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        with _translate_errors(self.path, "load", FormatError):
            group = self._group
            load(tensors, checkpoint_id=self.path, process_group=group, no_dist=group is None)
        return tensors

    def read(self, keys: list[str]) -> dict[str, Tensor]:
        return self.fill({key: torch.empty_like(self.stored[key], device="cpu") for key in keys})
