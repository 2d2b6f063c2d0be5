"""Finding a user's pictures or recordings: in a folder, or by a table of their paths."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from blockwright.core.errors import FormatError
from blockwright.formats.texts import Columns, TextFile, Texts, count_of

_FILE_COLUMNS = "file", "filename", "path", "filepath", "image", "imagepath", "picture", "audio"


class FileKind(NamedTuple):
    noun: str
    endings: tuple[str, ...]
    labels_file: str
    """The table that gives a folder's files their labels."""


def _is_hidden(name: str) -> bool:
    """As are the resource forks that macOS leaves beside files, and in archives."""
    return name.startswith(".") or name == "__MACOSX"


def _fail(error: OSError) -> None:
    raise error


def find_files(folder: Path, kind: FileKind) -> tuple[list[Path], str]:
    """Those in and below it, sorted, and a line for the user that counts the other files too."""
    found, others, seen = [], 0, {os.path.realpath(folder)}
    for parent, folders, names in os.walk(folder, onerror=_fail, followlinks=True):
        real = {name: os.path.realpath(Path(parent, name)) for name in sorted(folders)}
        folders[:] = [name for name in real if not _is_hidden(name) and real[name] not in seen]
        seen.update(real.values())
        shown = [name for name in names if not _is_hidden(name)]
        chosen = [Path(parent, name) for name in shown if name.lower().endswith(kind.endings)]
        found += chosen
        others += len(shown) - len(chosen)
    if not found:
        raise FormatError(
            f"{folder} holds no {kind.noun}s: no name ends in {', '.join(kind.endings)}"
        )
    left = f", and left out {count_of(others, 'other file')}" * bool(others)
    return sorted(found), f"Read {folder}: {count_of(len(found), kind.noun)}{left}"


def open_listing(path: Path, columns: Columns) -> TextFile:
    """A table whose text is the path of a file, from the table's own folder."""
    return TextFile(path, columns, usual_names=_FILE_COLUMNS)


def read_listed_files(
    path: Path, kind: FileKind, columns: Columns, label_columns: Sequence[str] | None
) -> tuple[list[Path], Texts | None, str]:
    """The files, the table that listed them if one did, and a line for the user.

    Labels are read from the columns of these names, or with None from the usual ones.
    """
    wants_labels = label_columns is None or bool(label_columns)
    if path.is_dir() and not (wants_labels and (path / kind.labels_file).is_file()):
        paths, summary = find_files(path, kind)
        return paths, None, summary
    if path.name.lower().endswith(kind.endings):
        return [path], None, f"Read {path}: 1 {kind.noun}"
    table = path / kind.labels_file if path.is_dir() else path
    names = {"label_names": label_columns} if label_columns else {}
    listed = open_listing(table, columns).extract_texts(wants_labels=wants_labels, **names)
    paths = [table.parent / name for name, *_ in listed.texts]
    for line, file in zip(listed.lines, paths, strict=True):
        if not file.is_file():
            raise FormatError(f"{table}, line {line}: there is no {kind.noun} {file}")
    return paths, listed, listed.summary
