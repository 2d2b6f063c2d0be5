"""What all pipelines share: the model, and taking one input or several."""

from collections.abc import Iterable, Iterator, Mapping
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


def as_list(given: Any, what: str) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"{what} must be a list or other iterable, got {type(given).__name__}")
    return list(given)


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
    if not pictures.is_picture(given):
        raise TypeError(
            f"picture {number} must be a path, bytes, a PIL image or an array of pixels, "
            f"got {type(given).__name__}"
        )
    if isinstance(given, str) and "://" in given:
        raise ValueError(f"{given[:80]} is a URL; fetch it, and give its bytes")
    if not (isinstance(given, str) or hasattr(given, "__fspath__")):
        yield Picture(f"number {number}", given)
    elif (path := Path(given)).is_dir():
        yield from map(from_path, find_files(path, PICTURES)[0])
    else:
        yield from_path(path)


def check_pictures(given: Any) -> GivenPictures:
    """From a picture, a folder, or an iterable of those."""
    is_single = pictures.is_picture(given)
    sources = [given] if is_single else as_list(given, "pictures")
    found = [one for number, source in enumerate(sources, 1) for one in _expand(source, number)]
    paths = (s for s in sources if isinstance(s, str) or hasattr(s, "__fspath__"))
    has_folder = any(Path(path).is_dir() for path in paths)
    return GivenPictures(found, is_single and not has_folder, has_folder)
