"""From a call's arguments to the arrays that a program takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from blockwright.core.dtypes import numpy_type
from blockwright.program.definition import Definition


def signature_error(kind: type[Exception], cause: object, definition: Definition) -> Exception:
    return kind(f"{cause}; the program takes {definition.signature}")


def order_arguments(
    definition: Definition, given: Sequence[Any], named: Mapping[str, Any]
) -> list[Any]:
    names = definition.input_names
    rest = names[len(given) :]
    if len(given) <= len(names) and len(named) == len(rest) and all(own in named for own in rest):
        return [*given, *(named[own] for own in rest)]
    causes = [f"{len(given)} inputs were given"] * (len(given) > len(names))
    causes += [f"there is no input called {own!r}" for own in named if own not in names]
    causes += [f"{own} was given twice" for own in named if own in names[: len(given)]]
    causes += [f"{own} is missing" for own in rest if own not in named]
    raise signature_error(TypeError, ", and ".join(causes), definition)


def as_array(given: Any, name: str, dtype: str, *, is_lenient: bool = False) -> np.ndarray:
    """Nothing is lost in converting it, except that a list's real numbers are rounded.

    `is_lenient` treats an array as a list is treated.
    """
    wanted = numpy_type(dtype)
    if type(given) is np.ndarray and given.dtype == wanted:
        return given if given.flags.c_contiguous and given.flags.aligned else given.copy()
    if isinstance(given, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; fill it first")
    is_lenient = is_lenient or not hasattr(given, "dtype")
    try:
        array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except (ValueError, TypeError, RuntimeError) as error:
        cause = "its rows differ in length" if "inhomogeneous" in str(error) else error
        raise ValueError(f"{name} is not an array: {cause}") from None
    kind = "f" if array.dtype.name == "bfloat16" else array.dtype.kind
    if wanted.kind == "f":
        fits = kind in "fiu" if is_lenient else kind == "f" and array.itemsize <= 4
    else:
        fits = kind in ("biuf" if is_lenient else "biu")
    if not fits:
        raise TypeError(f"{name} has dtype {array.dtype}, but needs {dtype}")
    with np.errstate(all="ignore"):
        converted = np.array(array, wanted, order="C")
    is_kept = np.isinf(converted) == np.isinf(array) if wanted.kind == "f" else converted == array
    if not np.all(is_kept):
        raise ValueError(f"{name} holds {array[~is_kept].flat[0]}, which is no {dtype}")
    return converted


def as_arrays(definition: Definition, given: Sequence[Any]) -> list[np.ndarray]:
    try:
        inputs = zip(given, definition.input_names, definition.graph.inputs, strict=True)
        return [as_array(own, name, value.dtype) for own, name, value in inputs]
    except (TypeError, ValueError) as error:
        raise signature_error(type(error), error, definition) from None
