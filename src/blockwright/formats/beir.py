"""A search set in BEIR's folder: documents, queries, and judgements of relevance."""

import re
from pathlib import Path
from typing import NamedTuple

from blockwright.core.errors import FormatError
from blockwright.formats import records, tables
from blockwright.formats.texts import count_of

_CORPUS, _QUERIES = "corpus.jsonl", "queries.jsonl"
_USUAL_SPLIT = "test"


class SearchSet(NamedTuple):
    documents: dict[str, str]
    queries: dict[str, str]
    """By their ids. With judgements, these are only the queries that have some."""
    grades: dict[str, dict[str, int]] | None
    """By query and document."""
    summary: str


def _read_texts(path: Path, encoding: str | None) -> dict[str, str]:
    texts: dict[str, str] = {}
    try:
        for number, record in enumerate(records.read_json_records(path, encoding), 1):
            fields = record if isinstance(record, dict) else {}
            name, title = fields.get("_id", fields.get("id")), fields.get("title") or ""
            if not isinstance(name, str | int) or not isinstance(fields.get("text"), str):
                raise FormatError(f"record {number} needs an '_id' and a 'text'")
            if str(name) in texts:
                raise FormatError(f"record {number} repeats the id {name!r}")
            texts[str(name)] = f"{title} {fields['text']}".strip()
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
    if not texts:
        raise FormatError(f"{path} is empty: it holds no records")
    return texts


def _find_judgements(folder: Path, split: str | None) -> Path | None:
    named = {file.stem: file for file in sorted(folder.glob("qrels/*.tsv"))}
    named |= {file.stem[6:] or _USUAL_SPLIT: file for file in sorted(folder.glob("qrels*.tsv"))}
    if (split or _USUAL_SPLIT) not in named and (named or split):
        known = ", ".join(map(repr, named)) or "none"
        raise FormatError(
            f"{folder} has no judgements for the split {split or _USUAL_SPLIT!r}; it has {known}; "
            "choose with --split"
        )
    return named.get(split or _USUAL_SPLIT)


def _read_grades(path: Path, encoding: str | None) -> dict[str, dict[str, int]]:
    """Three columns, or TREC's four, whose second means nothing."""
    grades: dict[str, dict[str, int]] = {}
    for number, line in enumerate(tables.read_text(path, encoding).split("\n"), 1):
        cells = [cell.strip(' "') for cell in line.strip().split("\t" if "\t" in line else None)]
        if len(cells) in (3, 4) and re.fullmatch(r"-?\d+(\.0*)?", cells[-1]):
            grades.setdefault(cells[0], {})[cells[-2]] = int(float(cells[-1]))
        elif cells and number > 1:
            raise FormatError(
                f"{path}, line {number}: it needs a query's id, a document's id and a whole number"
            )
    if not grades:
        raise FormatError(f"{path} is empty: it holds no judgements")
    return grades


def read_documents(folder: Path, encoding: str | None) -> dict[str, str]:
    if not (folder / _CORPUS).is_file():
        raise FormatError(f"{folder} is a folder, but not a search set: it has no {_CORPUS}")
    return _read_texts(folder / _CORPUS, encoding)


def read_search_set(
    folder: Path, split: str | None, encoding: str | None, *, wants_grades: bool
) -> SearchSet:
    if missing := [name for name in (_CORPUS, _QUERIES) if not (folder / name).is_file()]:
        raise FormatError(f"{folder} is a folder, but not a search set: it has no {missing[0]}")
    documents, queries = (_read_texts(folder / name, encoding) for name in (_CORPUS, _QUERIES))
    file = _find_judgements(folder, split) if wants_grades else None
    grades, notes = None, ""
    if file is not None:
        grades = _read_grades(file, encoding)
        if unknown := grades.keys() - queries.keys():
            raise FormatError(f"{file} judges the query {min(unknown)!r}, which {_QUERIES} lacks")
        queries = {name: text for name, text in queries.items() if name in grades}
        judged = {name for row in grades.values() for name in row}
        if not judged & documents.keys():
            raise FormatError(f"{file} judges none of the documents in {_CORPUS}")
        notes = f", judged in {file.relative_to(folder)}"
        if absent := len(judged - documents.keys()):
            notes += f", which names {count_of(absent, 'document')} that the corpus lacks"
    counts = f"{count_of(len(documents), 'document')} and {len(queries):,} queries"
    return SearchSet(documents, queries, grades, f"Read {folder}: {counts}{notes}")
