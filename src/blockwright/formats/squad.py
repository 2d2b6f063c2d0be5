"""Questions on passages: SQuAD's nested JSON, or a record for each question."""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from blockwright.core.errors import FormatError
from blockwright.formats import tables
from blockwright.formats.labels import convert_rows
from blockwright.formats.texts import Texts


class Question(NamedTuple):
    question: str
    context: str
    answers: list[str] | None
    """Each that counts as right. It is empty if the context holds none, and None if unknown."""


def _is_nested(value: Any) -> bool:
    articles = value.get("data") if isinstance(value, dict) else None
    return isinstance(articles, list) and any(
        isinstance(article, dict) and "paragraphs" in article for article in articles[:1]
    )


def flatten(values: Iterable[Any]) -> Iterator[Any]:
    """The same values, but for a whole SQuAD document, which gives a record for each question."""
    for value in values:
        if not _is_nested(value):
            yield value
            continue
        for number, article in enumerate(value["data"], 1):
            try:
                records = [
                    {**question, "context": paragraph["context"]}
                    for paragraph in article["paragraphs"]
                    for question in paragraph["qas"]
                ]
            except (KeyError, TypeError):
                raise FormatError(
                    f"article {number} needs 'paragraphs', each with a 'context' and 'qas'"
                ) from None
            yield from records


def _read_answers(record: dict[str, Any]) -> list[str] | None:
    given = record.get("answers", record.get("answer"))
    if isinstance(given, dict):  # as the datasets library writes them
        given = given.get("text")
    if given is None:
        return [] if record.get("is_impossible") else None
    answers = [
        answer.get("text") if isinstance(answer, dict) else answer
        for answer in (given if isinstance(given, list) else [given])
    ]
    if not all(isinstance(answer, str) for answer in answers):
        raise ValueError("each of its answers must be a text, or have one under 'text'")
    return [answer for answer in answers if answer]


def _as_question(record: Any) -> Question:
    texts = [isinstance(record, dict) and record.get(key) for key in ("question", "context")]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("it needs a text under 'question', and one under 'context'")
    return Question(record["question"], record["context"], _read_answers(record))


def read_questions(path: Path, encoding: str | None) -> list[Question]:
    values = [
        value for _, value in tables.parse_json_values(path, tables.read_text(path, encoding))
    ]
    questions: list[Question] = []
    try:
        for record in flatten(values):
            questions.append(_as_question(record))
    except ValueError as error:
        raise FormatError(f"{path}, question {len(questions) + 1}: {error}") from None
    if not questions:
        raise FormatError(f"{path} is empty: it holds no questions")
    known = [question.answers is not None for question in questions]
    if any(known) and not all(known):
        raise FormatError(f"{path}, question {known.index(False) + 1}: it alone has no 'answers'")
    return questions


def _parse_cell(cell: Any) -> list[str]:
    if not isinstance(cell, str):
        return (
            _read_answers({"answers": cell if isinstance(cell, list | dict | None) else str(cell)})
            or []
        )
    if not re.fullmatch(r"""\[\]|(\[?\{|\[)\s*["'].*[\]}]""", cell.strip(), re.DOTALL):
        return [cell] * bool(cell)
    try:  # JSON's lists and dicts of texts are Python's too, which is what pandas writes
        return _read_answers({"answers": ast.literal_eval(cell.strip())}) or []
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(
            f"its answers, {cell[:40]!r}, are no list of texts; give them as JSON"
        ) from None


def read_answer_cells(texts: Texts) -> list[list[str]]:
    """A table's cell is one answer, or a list or dict of them."""
    return convert_rows(texts, lambda cells: [text for cell in cells for text in _parse_cell(cell)])
