"""Finding pictures and their labels: in a folder, a table of file names or a TFRecord file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from blockwright.core.errors import FormatError
from blockwright.formats import records
from blockwright.formats.headers import fold_name
from blockwright.formats.labels import parse_class, read_classes
from blockwright.formats.pictures import ENDINGS, Picture
from blockwright.formats.texts import Columns, TextFile, count_of

LABELS_FILE = "labels.csv"
_FILE_COLUMNS = "file", "filename", "path", "filepath", "image", "imagepath", "picture"
_IMAGENET_CLASSES = 1000


class PictureSet(NamedTuple):
    pictures: list[Picture]
    classes: list[int] | None
    summary: str


def _is_hidden(name: str) -> bool:
    """As are the resource forks that macOS leaves beside pictures, and in archives."""
    return name.startswith(".") or name == "__MACOSX"


def _fail(error: OSError) -> None:
    raise error


def find_pictures(folder: Path) -> tuple[list[Path], str]:
    """Those in and below it, sorted, and a line for the user that counts the other files too."""
    found, others, seen = [], 0, {os.path.realpath(folder)}
    for parent, folders, names in os.walk(folder, onerror=_fail, followlinks=True):
        real = {name: os.path.realpath(Path(parent, name)) for name in sorted(folders)}
        folders[:] = [name for name in real if not _is_hidden(name) and real[name] not in seen]
        seen.update(real.values())
        shown = [name for name in names if not _is_hidden(name)]
        chosen = [Path(parent, name) for name in shown if name.lower().endswith(ENDINGS)]
        found += chosen
        others += len(shown) - len(chosen)
    if not found:
        raise FormatError(f"{folder} holds no pictures: no name ends in {', '.join(ENDINGS)}")
    left = f", and left out {count_of(others, 'other file')}" * bool(others)
    return sorted(found), f"Read {folder}: {count_of(len(found), 'picture')}{left}"


def from_path(path: Path) -> Picture:
    return Picture(str(path), path)


def open_listing(path: Path, columns: Columns) -> TextFile:
    """A table whose text is the path of a picture, from the table's own folder."""
    return TextFile(path, columns, usual_names=_FILE_COLUMNS)


def find_feature(record: Mapping[str, Any], columns: Columns) -> str | None:
    """The name of the feature of a tf.Example that holds its picture."""
    names = [name for name, feature in record.items() if isinstance(feature, bytes)]
    if columns.texts:
        return columns.texts[0]
    if len(names) > 1:
        listed = " and ".join(map(repr, names))
        raise ValueError(f"{listed} hold pictures; choose one with --text-column")
    return next(iter(names), None)


def from_feature(record: Mapping[str, Any], key: str, name: str) -> Picture:
    if not isinstance(record.get(key), bytes):
        raise FormatError(f"its feature {key!r} holds no picture")
    return Picture(name, record[key])


def _read_examples(path: Path, columns: Columns, names: Sequence[str]) -> PictureSet:
    """Labels are read only if asked for, since ImageNet's own records count them from 1."""
    found, classes, key = [], [], None
    label = next((name for name in columns.labels if names and name != "none"), None)
    for number, record in enumerate(records.read_example_records(path), 1):
        try:
            key = key or find_feature(record, columns) or "image"
            found.append(from_feature(record, key, f"in record {number} of {path}"))
            if label is not None:
                if (cell := record.get(label)) is None:
                    raise ValueError(f"it has no {label!r}")
                classes.append(parse_class(cell if isinstance(cell, str) else cell[0], names))
        except (ValueError, IndexError) as error:
            raise FormatError(f"{path}, record {number}: {error}") from None
    if not found:
        raise FormatError(f"{path} is empty: it holds no records")
    summary = f"Read {path}: TFRecord, {count_of(len(found), 'picture')} under {key!r}"
    return PictureSet(found, classes or None, summary)


def _classes_of_folders(root: Path, folders: Sequence[str], names: Sequence[str]) -> list[int]:
    """It is empty if no folder is named after a class."""
    distinct, known, faults = sorted(set(folders)), {}, []
    is_wordnet = all(name[:1] == "n" and name[1:].isdecimal() for name in distinct)
    if is_wordnet and len(names) == _IMAGENET_CLASSES:
        if len(distinct) != len(names):
            raise FormatError(
                f"{root}: WordNet ids give the classes only if all {len(names):,} are there; "
                f"list the labels in {LABELS_FILE}"
            )
        known = {name: number for number, name in enumerate(distinct)}
    for name in [name for name in distinct if name not in known]:
        try:
            known[name] = parse_class(name, names)
        except ValueError as error:
            faults.append(error if name else "some pictures are in no class's folder")
    if known and faults:
        raise FormatError(f"{root}: {faults[0]}; give --label-column none to ignore the folders")
    return [known[name] for name in folders] if known else []


def read_pictures(path: Path, columns: Columns, label_names: Sequence[str] = ()) -> PictureSet:
    """With `label_names`, their classes too, if there are any."""
    names = () if [*map(fold_name, columns.labels)] == ["none"] else label_names
    if path.is_dir() and not (names and (path / LABELS_FILE).is_file()):
        paths, summary = find_pictures(path)
        parts = (file.relative_to(path).parts for file in paths)
        folders = [first if below else "" for first, *below in parts]
        classes = _classes_of_folders(path, folders, names) if names else []
        summary += ", labelled by their folders" * bool(classes)
        return PictureSet(list(map(from_path, paths)), classes or None, summary)
    if ".tfrec" in path.name.lower():
        return _read_examples(path, columns, names)
    if path.name.lower().endswith(ENDINGS):
        return PictureSet([from_path(path)], None, f"Read {path}: 1 picture")
    table = path / LABELS_FILE if path.is_dir() else path
    listed = open_listing(table, columns).extract_texts(wants_labels=bool(names))
    paths = [table.parent / name for name, *_ in listed.texts]
    for line, file in zip(listed.lines, paths, strict=True):
        if not file.is_file():
            raise FormatError(f"{table}, line {line}: there is no picture {file}")
    listed_classes = read_classes(listed, names) if listed.labels else None
    return PictureSet(list(map(from_path, paths)), listed_classes, listed.summary)
