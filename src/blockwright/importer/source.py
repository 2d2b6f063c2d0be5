"""Finding an ONNX graph, and the Hugging Face model that it belongs to, if any."""

import os
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from blockwright.core.errors import FormatError
from blockwright.formats.model_files import ONNX_FILES, ModelFiles
from blockwright.importer.tensors import FindFile


class OnnxSource(NamedTuple):
    model: Any
    name: str
    find_file: FindFile
    files: ModelFiles | None = None


def _parse(data: bytes, name: str) -> Any:
    if data.startswith(b"version https://git-lfs"):
        raise FormatError(f"{name} is a Git LFS pointer, and not the graph; run git lfs pull")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        raise FormatError(f"{name} is not an ONNX file, or it is truncated") from None
    if not model.graph.output:
        raise FormatError(f"{name} is not an ONNX file, or its graph has no outputs")
    return model


def _open_file(path: Path) -> OnnxSource:
    """A config.json beside it, or beside its `onnx` folder, makes it a Hugging Face model's."""
    folder = path.absolute().parent
    homes = [folder, *[folder.parent] * (folder.name == "onnx")]
    home = next((home for home in homes if (home / "config.json").is_file()), None)

    def find_file(name: str) -> Path | None:
        return folder / name if (folder / name).is_file() else None

    model = _parse(path.read_bytes(), str(path))
    return OnnxSource(model, str(path), find_file, ModelFiles(str(home)) if home else None)


def _open_model(files: ModelFiles, chosen: str | None) -> OnnxSource:
    names = [chosen] if chosen else ONNX_FILES
    name = next((name for name in names if files.find_file(name)), None)
    if name is None:
        raise files.error(f"it has no {' or '.join(names)}")
    title, folder = f"{files.name}/{name}", PurePosixPath(name).parent
    model = _parse(Path(str(files.find_file(name))).read_bytes(), title)
    has_settings = files.find_file("config.json") is not None
    return OnnxSource(
        model,
        title,
        lambda data: files.find_file(str(folder / data)),
        files if has_settings else None,
    )


def open_source(source: Any, file: str | None = None, revision: str | None = None) -> OnnxSource:
    """From a `ModelProto`, its bytes, a file, a folder or a name on the hub."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not (path.is_file() or (path.suffix.lower() == ".onnx" and not path.is_dir())):
            return _open_model(ModelFiles(os.fspath(source), revision), file)
    if file or revision:
        raise ValueError("a file and a revision can be chosen only in a folder or on the hub")
    if isinstance(source, str | os.PathLike):
        return _open_file(path)
    if not isinstance(source, bytes | onnx.ModelProto):
        raise TypeError(
            f"source must be a path, a name, bytes or a ModelProto, got {type(source).__name__}"
        )
    model = _parse(source, "the source") if isinstance(source, bytes) else source
    return OnnxSource(model, "the graph", lambda name: None)
