"""ONNX's element types and stored tensors, in a program's terms."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from blockwright.core.errors import FormatError
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.graph import VALUE_TYPES

FindFile = Callable[[str], Path | None]
"""Finds a file by its path from the graph's folder."""

_WIDENED = {"float": "float32", "float16": "float32", "bfloat16": "float32"}
_STORED_AS = {"double": "float32", "int4": "int8", "uint4": "uint8"}


def type_name(element_type: int) -> str:
    known = element_type in TensorProto.DataType.values()
    return str(TensorProto.DataType.Name(element_type)).lower() if known else f"type {element_type}"


def dtype_of(element_type: int, *, is_stored: bool = False) -> str:
    """16-bit floats are widened. A stored tensor may have a few more types than a computed one."""
    name = type_name(element_type)
    dtype = (_WIDENED | _STORED_AS if is_stored else _WIDENED).get(name, name)
    if dtype not in VALUE_TYPES:
        raise UnsupportedError(f"it computes in {name}")
    return dtype


def _with_external_data(tensor: Any, find_file: FindFile) -> Any:
    """onnx's own reader refuses symbolic links, which the hub's cache is made of."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = PurePosixPath(fields.get("location", "").replace("\\", "/"))
    if location.is_absolute() or ".." in location.parts or ":" in str(location):
        raise ValueError(f"its data must be in or below the graph's folder, not at {location}")
    if (path := find_file(str(location))) is None:
        raise ValueError(f"its data is in {location}, which is missing")
    offset, size = int(fields.get("offset", 0)), path.stat().st_size
    length = int(fields.get("length", size - offset))
    if not 0 <= offset <= offset + length <= size:
        raise ValueError(f"{location} is truncated")
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read(length)
    return TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data)


def read_tensor(tensor: Any, find_file: FindFile) -> np.ndarray:
    dtype = dtype_of(tensor.data_type, is_stored=True)
    try:
        is_external = onnx.external_data_helper.uses_external_data(tensor)
        array = numpy_helper.to_array(
            _with_external_data(tensor, find_file) if is_external else tensor
        )
    except (ValueError, TypeError) as error:
        raise FormatError(f"the tensor {tensor.name!r} cannot be read: {error}") from None
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)
