"""Files of whole tensors: npz, npy, safetensors and BTF."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.formats import btf, columns, mapped, spools
from blockwright.formats.spools import ColumnSpool, Tensor

LARGEST_ARCHIVE = 1 << 35
"""In bytes, once it is unpacked."""


def _read_numpy(path: Path) -> dict[str, np.ndarray] | list[np.ndarray]:
    with path.open("rb") as file:
        if file.peek(6)[:2] not in (b"PK", b"\x93N"):
            raise FormatError("it is not an npz or npy file")
        try:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return [loaded]
            if sum(member.file_size for member in loaded.zip.infolist()) > LARGEST_ARCHIVE:
                raise ValueError(f"the limit is {LARGEST_ARCHIVE:,} bytes")
            arrays = {name: data for name, data in loaded.items() if isinstance(data, np.ndarray)}
        except Exception as error:  # zipfile and NumPy's header parser have a dozen kinds
            cause = "it holds Python objects" if "pickle" in str(error) else str(error)[:200]
            raise FormatError(f"it cannot be read: {cause or type(error).__name__}") from None
    is_unnamed = arrays and list(arrays) == [f"arr_{number}" for number in range(len(arrays))]
    return list(arrays.values()) if is_unnamed else arrays


def read(path: Path, file_format: str) -> dict[str, np.ndarray] | list[np.ndarray]:
    """A list, if they have no names."""
    if file_format == "btf":
        return btf.decode(path.read_bytes())
    return mapped.read(path)[0] if file_format == "safetensors" else _read_numpy(path)


def split_columns(
    stored: dict[str, np.ndarray] | list[np.ndarray], names: Sequence[str]
) -> tuple[dict[str, np.ndarray] | list[np.ndarray], dict[str, list[Any]]]:
    """The tensors, and the values in those of these `names`. It undoes what `write` does."""
    if isinstance(stored, list):
        found = columns.from_json_bytes(stored[-1]) if len(stored) > 1 else None
        if not isinstance(found, dict) or not all(isinstance(v, list) for v in found.values()):
            return stored, {}
        return stored[:-1], found
    return stored, {
        name: listed
        if isinstance(listed := columns.from_json_bytes(stored[name]), list)
        else _list_values(stored[name])
        for name in names
        if name in stored
    }


def _list_values(tensor: np.ndarray) -> list[Any]:
    if tensor.dtype.kind == "S":
        tensor = np.char.decode(tensor, errors="backslashreplace")
    is_plain = tensor.dtype.kind in "biufU"
    return list(np.atleast_1d(tensor if is_plain else tensor.astype(str)).tolist())


def _store_columns(file_format: str, kept: Mapping[str, ColumnSpool]) -> dict[str, Tensor]:
    """Only npz has a type for text, and BTF has no names. So the others hold the bytes of JSON."""
    if file_format == "btf":
        return {min(kept): spools.join_as_json_bytes(kept)} if kept else {}
    return {
        name: column.as_numbers()
        or (column.as_strings() if file_format == "npz" else column.as_json_bytes())
        for name, column in kept.items()
    }


def write(
    path: Path,
    file_format: str,
    tensors: Mapping[str, Tensor],
    kept: Mapping[str, ColumnSpool] | None = None,
    *,
    as_coo: bool,
) -> None:
    """The `kept` columns follow the tensors."""
    tensors = {**tensors, **_store_columns(file_format, kept or {})}
    if file_format == "btf":
        with path.open("wb") as file:
            file.writelines(btf.encode_in_parts(list(tensors.values()), as_coo=as_coo))
    elif file_format == "safetensors":
        mapped.write(path, tensors, {}, is_aligned=False)
    else:
        with zipfile.ZipFile(path, "w") as archive:
            for name, tensor in tensors.items():
                header = {"descr": tensor.dtype.str, "fortran_order": False, "shape": tensor.shape}
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array_header_1_0(member, header)
                    spools.write_bytes(member, tensor)
