"""The `.bwx` file: a safetensors file whose metadata holds the program's text."""

import hashlib
import json
import os
import zlib
from collections.abc import Mapping

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.core.files import PathLike
from blockwright.formats import mapped
from blockwright.program.definition import Definition
from blockwright.program.parsing import assemble
from blockwright.program.printing import print_program

FORMAT = "blockwright-program"
FORMAT_VERSION = 2


def version_of(definition: Definition) -> int:
    """Only entries need version 2, so any other file stays open to earlier releases."""
    return 2 if definition.entries else 1


def _crc(tensor: np.ndarray) -> int:
    return zlib.crc32(tensor.reshape(-1).view(np.uint8).data)


def _digest(text: str, crcs: str, tensors: Mapping[str, np.ndarray]) -> str:
    types = sorted((name, tensor.dtype.name, tensor.shape) for name, tensor in tensors.items())
    return hashlib.sha256(json.dumps([text, crcs, types]).encode()).hexdigest()


def write(definition: Definition, path: PathLike) -> None:
    text, tensors = print_program(definition)
    crcs = json.dumps({name: _crc(tensor) for name, tensor in tensors.items()})
    metadata = {
        "format": FORMAT,
        "format_version": str(version_of(definition)),
        "program": text,
        "crc32": crcs,
        "sha256": _digest(text, crcs, tensors),
    }
    mapped.write(path, tensors, metadata)


def _verify_text(tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> str:
    if metadata.get("format") != FORMAT:
        is_model = any("blockwright" in text for pair in metadata.items() for text in pair)
        reason = (
            "a saved model; export it with bw.export" if is_model else "not a Blockwright program"
        )
        raise FormatError(f"it is a safetensors file, but {reason}")
    version = metadata.get("format_version", "")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise FormatError(
            f"it has format version {version[:20]!r}, and this release reads up to "
            f"{FORMAT_VERSION}; a newer Blockwright may read it"
        )
    text, crcs = metadata.get("program", ""), metadata.get("crc32", "")
    if metadata.get("sha256") != _digest(text, crcs, tensors):
        raise FormatError("its program does not match its checksum, so the file was altered")
    try:
        stored_crcs = dict(json.loads(crcs))
    except (ValueError, TypeError, RecursionError):
        raise FormatError("its list of checksums is damaged") from None
    for name, tensor in tensors.items():
        if stored_crcs.get(name) != _crc(tensor):
            raise FormatError(
                f"the tensor {name!r} does not match its checksum, so the file was altered"
            )
    return text


def read_text(path: PathLike) -> tuple[str, dict[str, np.ndarray]]:
    """The program's text, and its tensors, which are mapped and not copied."""
    try:
        tensors, metadata = mapped.read(path)
        return _verify_text(tensors, metadata), tensors
    except FormatError as error:
        hint = "; a program's name ends in .bwx" * (not os.fspath(path).endswith(".bwx"))
        hint += ", and blockwright export converts ONNX" * os.fspath(path).endswith(".onnx")
        raise FormatError(f"cannot load {os.fspath(path)}: {error}{hint}") from None


def read(path: PathLike) -> Definition:
    text, tensors = read_text(path)
    try:
        return assemble(text, tensors)
    except FormatError as error:
        raise FormatError(f"cannot load {os.fspath(path)}: {error}") from None
