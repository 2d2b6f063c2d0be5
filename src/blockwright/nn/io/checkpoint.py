"""The file that `save` writes: safetensors, with a versioned manifest in its metadata."""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from blockwright.core.errors import FormatError
from blockwright.core.files import atomic_path

VERSION = 2
"""It adds `sizes`. A model that has none is written as version 1, which older releases read."""
_METADATA_KEY = "blockwright"
_MANIFEST_TYPES = {"layers": dict, "attention": list, "tied": dict, "checksums": dict}
_OTHER_FORMATS = {
    b"PK\x03\x04": "is a zip archive, as torch.save writes, and not a file from blockwright.save",
    b"version https://git-lfs": "is a Git LFS pointer; fetch the real file with `git lfs pull`",
}


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, Tensor]
    """The model's state_dict. Tied entries are the same object."""
    layers: dict[str, str | None]
    """The activation of each sparse layer, by module name."""
    attention: list[str]
    """The names of the modules that are our MultiheadAttention."""
    architecture: dict[str, Any] | None
    """How to rebuild the model, if it is one of transformers' own."""
    sizes: dict[str, dict[str, int]] = field(default_factory=dict)
    """By module, the attributes that changed when heads or neurons were removed."""


def tied_names(tensors: dict[str, Tensor]) -> dict[str, str]:
    """For each further name of a tensor, its first name."""
    first_names: dict[int, str] = {}
    pairs = ((name, first_names.setdefault(id(t), name)) for name, t in tensors.items())
    return {name: first for name, first in pairs if name != first}


def write(checkpoint: Checkpoint, path: Path) -> None:
    tied = tied_names(checkpoint.tensors)
    stored = _make_storable({name: t for name, t in checkpoint.tensors.items() if name not in tied})
    manifest = {
        "layers": {name: {"activation": fused} for name, fused in checkpoint.layers.items()},
        "attention": checkpoint.attention,
        "tied": tied,
        "checksums": {name: tensor_checksum(tensor) for name, tensor in stored.items()},
        "transformers": checkpoint.architecture,
    }
    manifest |= {"sizes": checkpoint.sizes} if checkpoint.sizes else {}
    version = VERSION if checkpoint.sizes else 1
    header = {"version": version, "checksum": _json_checksum(manifest), "manifest": manifest}
    with atomic_path(path) as temporary:
        try:
            # One key only: the writer orders several at random, and equal models should give
            # equal files.
            save_file(stored, temporary, {_METADATA_KEY: _to_json(header)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error


def read(path: Path) -> Checkpoint:
    """Read and verify a file. A FormatError's message does not yet name it."""
    with path.open("rb") as raw:
        start = raw.read(32)
    try:
        with safe_open(path, framework="pt") as file:
            manifest = _parse_manifest(file.metadata() or {})
            names = file.keys()
            # Copied, so that the model does not depend on a mapping of the file.
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (SafetensorError, RuntimeError) as error:
        for magic, explanation in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise FormatError(f"it {explanation}") from None
        raise FormatError(f"it is cut short, damaged or not safetensors ({error})") from None

    if odd := sorted(tensors.keys() ^ manifest["checksums"].keys()):
        raise FormatError(f"it is damaged: its tensors and its manifest disagree on {odd[0]!r}")
    for name, tensor in tensors.items():
        if tensor_checksum(tensor) != manifest["checksums"][name]:
            raise FormatError(f"it is damaged: tensor {name!r} fails its checksum")
    for name, first in manifest["tied"].items():
        if name in tensors or not isinstance(first, str) or first not in tensors:
            raise FormatError(
                f"its manifest ties {name!r} to {first!r}, but only one may be stored"
            )
        tensors[name] = tensors[first]
    layers = {name: layer.get("activation") for name, layer in manifest["layers"].items()}
    architecture, sizes = manifest.get("transformers"), manifest.get("sizes", {})
    return Checkpoint(tensors, layers, manifest["attention"], architecture, sizes)


def _parse_manifest(metadata: dict[str, str]) -> dict[str, Any]:
    if _METADATA_KEY not in metadata:
        raise FormatError("it is a safetensors file, but not one that blockwright.save wrote")
    try:
        header = json.loads(metadata[_METADATA_KEY])
        version = header["version"]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise FormatError(f"it is damaged: its manifest cannot be read ({error!r})") from None
    if version not in (1, VERSION):
        raise FormatError(
            f"it has format version {version!r}, and this release reads up to {VERSION}; "
            "a newer Blockwright may read it"
        )
    manifest = header.get("manifest")
    if not isinstance(manifest, dict) or header.get("checksum") != _json_checksum(manifest):
        raise FormatError("it is damaged: its manifest fails its checksum")
    for key, key_type in _MANIFEST_TYPES.items():
        if not isinstance(manifest.get(key), key_type):
            raise FormatError(f"its manifest needs a {key_type.__name__} under {key!r}")
    sizes = manifest.get("sizes", {})
    if not isinstance(sizes, dict) or not all(
        isinstance(row, dict) and all(type(size) is int and size >= 0 for size in row.values())
        for row in sizes.values()
    ):
        raise FormatError("its manifest needs whole numbers for each module under 'sizes'")
    if not all(isinstance(layer, dict) for layer in manifest["layers"].values()):
        raise FormatError("its manifest needs a dict for each of its 'layers'")
    if not all(isinstance(name, str) for name in manifest["attention"]):
        raise FormatError("its manifest needs module names under 'attention'")
    return manifest


def _make_storable(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Row-major CPU tensors that each have a storage to themselves, as the writer demands."""
    stored, storages = {}, set()
    for name, source in tensors.items():
        tensor = source.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        if storage.data_ptr() in storages or storage.nbytes() != tensor.nbytes:
            tensor = tensor.clone()
        storages.add(tensor.untyped_storage().data_ptr())
        stored[name] = tensor
    return stored


def tensor_checksum(tensor: Tensor) -> int:
    """The CRC-32 of its bytes in row-major order."""
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def _to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _json_checksum(value: object) -> int:
    return zlib.crc32(_to_json(value).encode())
