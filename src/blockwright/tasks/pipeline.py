"""What all pipelines share: the model, and taking one input or several."""

import io
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from blockwright.formats import pictures
from blockwright.formats.listings import find_files
from blockwright.formats.picture_sets import PICTURES, from_path
from blockwright.formats.pictures import Picture
from blockwright.tasks.model import Model


class Pipeline:
    """Any number of threads may use one pipeline at once.

    Attributes:
        program: The `bw.runtime.Program` that it runs.
    """

    def __init__(self, model: Model) -> None:
        self._model, self.program = model, model.program

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._model.notes.model!r})"


IN_NUMPY: dict[str, Any] = {
    "convert_to_numpy": (True, False),
    "convert_to_tensor": (False,),
    "show_progress_bar": (None, True, False),
    "device": (None, "cpu"),
}
"""The arguments of sentence-transformers that change nothing here."""


def as_list(given: Any, what: str) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"{what} must be a list or other iterable, got {type(given).__name__}")
    if hasattr(given, "columns"):  # iterating over a data frame gives only their names
        raise TypeError(f"{what} cannot be a data frame; give one column, or a list of its rows")
    return list(given)


def check_unchanged(options: Mapping[str, Any], **harmless: Container[Any]) -> None:
    """Another library's arguments are taken if they ask for what happens here anyway."""
    for name, value in options.items():
        if name not in harmless:
            raise TypeError(f"there is no argument {name!r}")
        if value not in harmless[name]:
            raise ValueError(f"{name} cannot be {value!r} here, but only one of {harmless[name]}")


def check_texts(given: Any, what: str) -> list[str]:
    """From a text or an iterable of them."""
    texts = [given] if isinstance(given, str) else as_list(given, what)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise TypeError(f"{what} must be texts, but number {number} is {text!r:.60}")
    return list(map(str, texts))


class GivenPictures(NamedTuple):
    pictures: list[Picture]
    is_one: bool
    has_folder: bool


def _expand(given: Any, number: int) -> Iterator[Picture]:
    given = given.read() if isinstance(given, io.IOBase) else given
    if not pictures.is_picture(given) or (isinstance(given, str) and not given):
        raise TypeError(
            f"picture {number} must be a path, bytes, a PIL image or an array of pixels, "
            f"got {given!r:.40}"
        )
    if isinstance(given, str) and "://" in given:
        raise ValueError(f"{given[:80]} is a URL; fetch it, and give its bytes")
    if not (isinstance(given, str) or hasattr(given, "__fspath__")):
        yield Picture(f"number {number}", given)
    elif (path := Path(given)).is_dir():
        paths, summary = find_files(path, PICTURES)
        if any(path.rglob("*.[hH][eE][iI][cCfF]")):
            warnings.warn(f"{summary}, since HEIC is not read", stacklevel=2)
        yield from map(from_path, paths)
    else:
        yield from_path(path)


def check_pictures(given: Any) -> GivenPictures:
    """From a picture, a folder, or an iterable of those."""
    is_single = pictures.is_picture(given) or isinstance(given, io.IOBase)
    sources = [given] if is_single else as_list(given, "pictures")
    found = [one for number, source in enumerate(sources, 1) for one in _expand(source, number)]
    paths = (s for s in sources if isinstance(s, str) or hasattr(s, "__fspath__"))
    has_folder = any(Path(path).is_dir() for path in paths)
    return GivenPictures(found, is_single and not has_folder, has_folder)
