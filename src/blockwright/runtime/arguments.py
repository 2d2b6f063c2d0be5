"""From a call's arguments to the arrays that a program takes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from blockwright.core.dtypes import numpy_type
from blockwright.formats.preprocessing import PIXEL_VALUES
from blockwright.program.definition import Definition


def signature_error(
    error_class: type[Exception], cause: object, definition: Definition
) -> Exception:
    return error_class(f"{cause}; the program takes {definition.signature}")


def order_arguments(
    definition: Definition, given: Sequence[Any], named: Mapping[str, Any]
) -> list[Any]:
    """In the order of the program's inputs."""
    names = definition.input_names
    rest = names[len(given) :]
    if len(given) <= len(names) and len(named) == len(rest) and all(key in named for key in rest):
        return [*given, *(named[key] for key in rest)]
    causes = [f"{len(given)} inputs were given"] * (len(given) > len(names))
    causes += [f"there is no input called {key!r}" for key in named if key not in names]
    causes += [f"{key} was given twice" for key in named if key in names[: len(given)]]
    causes += [f"{key} is missing" for key in rest if key not in named]
    raise signature_error(TypeError, ", and ".join(causes), definition)


def order_record(definition: Definition, record: Mapping[str, Any]) -> list[Any]:
    """Other keys, such as a label, are ignored. If it has no input at all, they are the error."""
    named = {name: record[name] for name in definition.input_names if name in record}
    return order_arguments(definition, (), named or record)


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
    category = "f" if array.dtype.name == "bfloat16" else array.dtype.kind
    if wanted.kind == "f":
        fits = category in "fiu" if is_lenient else category == "f" and array.itemsize <= 4
    else:
        fits = category in ("biuf" if is_lenient else "biu")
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
        return [as_array(array, name, value.dtype) for array, name, value in inputs]
    except (TypeError, ValueError) as error:
        raise signature_error(type(error), error, definition) from None


def are_raw_pixels(definition: Definition, values: Sequence[Any]) -> bool:
    """Whether an image model from `blockwright export` is given integers, and so a picture."""
    if definition.input_names != (PIXEL_VALUES,) or not definition.notes.model:
        return False
    with suppress(ValueError):  # rows of different lengths
        return np.asarray(values[0]).dtype.kind in "iu" and bool(np.max(values[0], initial=0) > 1)
    return False


def _check_normalised(definition: Definition, values: Sequence[Any], pixels: np.ndarray) -> None:
    steps = definition.notes.preprocessing
    if steps is None:
        is_raw = are_raw_pixels(definition, values)
    else:
        is_raw = pixels.min(initial=0) >= 0 and pixels.max(initial=0) > 8 * steps.largest_value
    if is_raw:
        advice = "export the model again" if steps is None else "give pictures, or uint8 pixels"
        raise ValueError(
            f"{PIXEL_VALUES} holds raw pixels, up to {pixels.max():g}, but the model takes them "
            f"resized and normalised; to have that done, {advice}"
        )


def record_as_arrays(definition: Definition, values: Iterable[Any]) -> tuple[np.ndarray, ...]:
    """For numbers from a file or a table, whose types the user did not choose."""
    cells = list(values)
    inputs = zip(cells, definition.input_names, definition.graph.inputs, strict=True)
    arrays = tuple(
        as_array(cell, name, value.dtype, is_lenient=True) for cell, name, value in inputs
    )
    if definition.input_names == (PIXEL_VALUES,):
        _check_normalised(definition, cells, arrays[0])
    return arrays
