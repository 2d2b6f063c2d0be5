"""Files of whole tensors: npz, npy, safetensors and BTF."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.formats import btf, mapped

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


def write(path: Path, file_format: str, tensors: Mapping[str, np.ndarray], *, as_coo: bool) -> None:
    if file_format == "btf":
        path.write_bytes(btf.encode(list(tensors.values()), as_coo=as_coo))
    elif file_format == "safetensors":
        mapped.write(path, tensors, {}, is_aligned=False)
    else:
        # Not numpy.savez, whose own keywords could be outputs' names.
        with zipfile.ZipFile(path, "w") as archive:
            for name, tensor in tensors.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, tensor, allow_pickle=False)
