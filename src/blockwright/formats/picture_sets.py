"""Finding pictures and their labels: in a folder, a table of file names or a TFRecord file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from blockwright.core.errors import FormatError
from blockwright.formats import records
from blockwright.formats.headers import fold_name
from blockwright.formats.labels import parse_class, read_classes
from blockwright.formats.listings import FileKind, read_listed_files
from blockwright.formats.pictures import ENDINGS, Picture
from blockwright.formats.texts import Columns, count_of

PICTURES = FileKind("picture", ENDINGS, "labels.csv")
_IMAGENET_CLASSES = 1000


class PictureSet(NamedTuple):
    pictures: list[Picture]
    classes: list[int] | None
    summary: str


def from_path(path: Path) -> Picture:
    return Picture(str(path), path)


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
                f"list the labels in {PICTURES.labels_file}"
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
    if ".tfrec" in path.name.lower() and not path.is_dir():
        return _read_examples(path, columns, names)
    paths, table, summary = read_listed_files(path, PICTURES, columns, None if names else ())
    classes = read_classes(table, names) if table and table.labels else None
    if names and table is None and path.is_dir():
        parts = (file.relative_to(path).parts for file in paths)
        classes = _classes_of_folders(
            path, [first if below else "" for first, *below in parts], names
        )
        summary += ", labelled by their folders" * bool(classes)
    return PictureSet(list(map(from_path, paths)), classes or None, summary)
