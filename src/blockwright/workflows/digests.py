"""Telling whether a run that resumes has the model and the data that it began with.

Files count by what they hold, so that a moved one resumes and an edited one does not.
"""

import hashlib
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from blockwright.formats.model_files import ModelFiles
from blockwright.formats.pictures import Picture
from blockwright.tasks.datasets import Dataset


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]


def _describe_item(item: Any) -> object:
    data = item.source if isinstance(item, Picture) else item
    if isinstance(data, Path):
        return data.name, data.stat().st_size
    return zlib.crc32(data) if isinstance(item, Picture) else item


def digest_items(items: Iterable[Any], labels: Any) -> str:
    rows = () if labels is None else (sorted(x) if isinstance(x, set) else str(x) for x in labels)
    return digest(*map(_describe_item, items), *rows)


def digest_dataset(dataset: Dataset, *, with_labels: bool) -> str:
    """A table's digest is as the first release took it, so that its runs resume."""
    if table := dataset.table:
        return digest(table.cells if with_labels else table.texts)
    return digest_items(dataset.items, dataset.labels)


def digest_model(files: ModelFiles) -> str:
    """Of a folder's files, or else its name on the hub."""
    paths = sorted(files.folder.iterdir()) if files.folder else []
    stats = {path.name: path.stat() for path in paths if path.is_file()}
    stamps = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return digest(stamps) if stamps else files.name
