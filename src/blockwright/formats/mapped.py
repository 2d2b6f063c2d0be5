"""safetensors files whose tensors are 64-byte aligned, and are mapped rather than read.

The official writer aligns to 8 bytes and its reader allows no gaps, so zeros fill them as tensors.
"""

import json
import math
import mmap
import os
import stat
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from blockwright.core.dtypes import numpy_type
from blockwright.core.errors import FormatError
from blockwright.core.files import PathLike, atomic_path
from blockwright.formats.spools import Tensor, write_bytes

ALIGNMENT = 64
LONGEST_HEADER = 100_000_000  # as the official reader's
_FILLER = "padding."
_MOST_AXES = 32
_CODES = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
}
_NAMES = {code: name for name, code in _CODES.items()}


def write(
    path: PathLike,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    *,
    is_aligned: bool = True,
) -> None:
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    stored: dict[str, Tensor] = {}
    end = 0
    for name, tensor in tensors.items():
        parts = {name: tensor}
        if is_aligned and end % ALIGNMENT:
            parts = {f"{_FILLER}{len(stored)}": np.zeros(-end % ALIGNMENT, np.uint8), **parts}
        for key, part in parts.items():
            dtype, offsets = _CODES[part.dtype.name], [end, end + part.nbytes]
            header[key] = {"dtype": dtype, "shape": part.shape, "data_offsets": offsets}
            stored[key], end = part, offsets[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    if len(text) > LONGEST_HEADER:
        raise ValueError(f"the header needs {len(text):,} bytes; the limit is {LONGEST_HEADER:,}")
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for part in stored.values():
            write_bytes(file, part)


def _are_counts(numbers: Any) -> bool:
    return isinstance(numbers, list) and all(type(n) is int and 0 <= n < 2**62 for n in numbers)


def _parse_entry(name: str, entry: Any) -> tuple[int, int, np.dtype[Any], list[int]]:
    keys = "dtype", "shape", "data_offsets"
    fields: Any = map(entry.get, keys) if isinstance(entry, dict) else [None] * 3
    dtype, shape, offsets = fields
    if not (_are_counts(shape) and _are_counts(offsets) and len(offsets) == 2):
        raise FormatError(f"the header's entry for {name[:80]!r} is damaged")
    if not isinstance(dtype, str) or dtype not in _NAMES:
        raise FormatError(
            f"{name[:80]!r} has the dtype {str(dtype)[:20]!r}, which is not supported"
        )
    fits = len(shape) <= _MOST_AXES and math.prod(filter(None, shape)) < 2**56
    if not fits or math.prod(shape) * numpy_type(_NAMES[dtype]).itemsize != offsets[1] - offsets[0]:
        raise FormatError(f"the shape of {name[:80]!r} does not match its bytes")
    return offsets[0], offsets[1], numpy_type(_NAMES[dtype]), shape


def _parse_header(data: mmap.mmap) -> tuple[dict[str, Any], int]:
    (length,) = struct.unpack("<Q", data[:8])
    if data[8:9] != b"{" or length > LONGEST_HEADER:
        raise FormatError("it is not a safetensors file")
    if 8 + length > len(data):
        raise FormatError("it is truncated: it ends within its header")
    try:
        return json.loads(data[8 : 8 + length].decode()), 8 + length
    except (ValueError, RecursionError):
        raise FormatError("its header is damaged: it is not JSON") from None


def read(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors, read-only and without the fillers, and the metadata."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise FormatError(
            "it is a folder" if stat.S_ISDIR(status.st_mode) else "it is not a regular file"
        )
    if status.st_size < 10:
        raise FormatError(f"it is truncated or empty: it has {status.st_size} bytes")
    with open(path, "rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    header, start = _parse_header(data)
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not set(map(type, metadata.values())) <= {str}:
        raise FormatError("its metadata is damaged")
    entries = {name: _parse_entry(name, entry) for name, entry in header.items()}
    tensors, reached = {}, 0
    for name, (first, end, dtype, shape) in sorted(entries.items(), key=lambda kv: kv[1][:2]):
        if first != reached:
            raise FormatError(f"the tensor {name[:80]!r} overlaps another, or leaves a gap")
        if start + end > len(data):
            raise FormatError(f"it is truncated: it ends within the tensor {name[:80]!r}")
        tensor, reached = np.frombuffer(data, np.uint8, end - first, start + first), end
        if not (name.startswith(_FILLER) and len(tensor) < ALIGNMENT and not tensor.any()):
            tensors[name] = tensor.view(dtype).reshape(shape)
    if start + reached != len(data):
        raise FormatError(f"it has {len(data) - start - reached} bytes after its last tensor")
    return {name: tensors[name] for name in header if name in tensors}, metadata
