"""The table of weight formats, and the ways to look one up."""

from blockwright.core.dtypes import parse_dtype_name
from blockwright.weights.base import WeightFormat
from blockwright.weights.floats import FloatFormat
from blockwright.weights.int4_dot import Int4DotFormat
from blockwright.weights.int8 import Int8Format
from blockwright.weights.int8_dot import Int8DotFormat

INT8_DOT = Int8DotFormat("int8", dtype="int8", activations="int8")
FORMATS: tuple[WeightFormat, ...] = (
    FloatFormat("float32", dtype="float32"),
    FloatFormat("float16", dtype="float16"),
    FloatFormat("bfloat16", dtype="bfloat16"),
    Int8Format("int8", dtype="int8"),
    FloatFormat("bfloat16", dtype="bfloat16", activations="bfloat16"),
    INT8_DOT,
    Int4DotFormat("int4", dtype="uint8", activations="int8"),
)
"""Users choose a row by its name and its activations.

A file does not name the format. It shows the dtype of the values, and its operator implies the
activations. So rows that share both are read back as the first of them, and must differ only in how
they quantise.
"""


def formats_for(activations: str = "float32") -> dict[str, WeightFormat]:
    """The formats that take such activations, by name."""
    return {row.name: row for row in FORMATS if row.activations == activations}


def activation_types() -> list[str]:
    return list(dict.fromkeys(row.activations for row in FORMATS))


def storage_names() -> list[str]:
    return list(dict.fromkeys(row.name for row in FORMATS))


def is_weight_dtype(dtype: str) -> bool:
    return any(row.dtype == dtype for row in FORMATS)


def describe_storages(*, exclude: str = "") -> str:
    """Such as "float16, bfloat16 or int8", for help texts."""
    *names, last = (name for name in formats_for() if name != exclude)
    return f"{', '.join(names)} or {last}"


def parse_storage(storage: object, argument: str = "storage") -> WeightFormat:
    """The format with float32 activations that a user's name or dtype stands for."""
    formats = formats_for()
    return formats[parse_dtype_name(storage, formats, argument)]


def stored_format(dtype: str, activations: str = "float32") -> WeightFormat:
    """The format of a file's values. Raises ValueError if none has their dtype."""
    for row in formats_for(activations).values():
        if row.dtype == dtype:
            return row
    raise ValueError(f"no weight for {activations} activations is stored as {dtype}")
