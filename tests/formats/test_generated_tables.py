"""Whoever wrote a table, it gives the right texts or a question, and never other texts."""

import csv
import io
import random
import re
from dataclasses import dataclass

import pytest

from blockwright.formats.texts import Columns, TextFile

ORDINARY = [
    "a fine film",
    "Loved it",
    "dull and far too long",
    "The best thing I have seen this year.",
    "Sehr schön",
    "not for me",
    "Would watch again!",
]
AWKWARD = [
    "",
    "good, but too long for me",
    "great plot, score, and cast",
    "slow,dull,long",
    "text, label and rating",
    "warm; witty; wise",
    "this | that",
    "one\ttab",
    "it cost 1,000 dollars",
    '"Alien" is a great film',
    'they call it "art"',
    'the screen is 12"',
    '"never closed',
    '"Bravo", she said',
    'a "fine", warm film',
    "it's 'fine'",
    "=1+1",
    "# 1 in my list",
    "10/10",
    "OK",
    "my comment",
    "很好看",
    "two\nlines",
    "my mark is\n10",
    "first, this\n\nthen, that",
]
TEXT_NAMES = ["text", "Sentence", "Review Text", "Comments", "body", "Kommentar"]
TEXT_NAMES += ["What went well?", "Reason for leaving the company", "Likes, dislikes"]
OTHER_COLUMNS = [
    (["id", "ID", "key"], str),
    (["id", "ref"], lambda row: f"r{row}"),
    (["id", "user"], lambda row: ["ann", "bob", "cy", "dee", "eve", "flo", "gus", "hal"][row]),
    (["document", "file"], lambda row: f"doc{row}.pdf"),
    (["label", "Sterne"], lambda row: str(row % 2)),
    (["label", "mood"], lambda row: ["positive", "negative", "neutral"][row % 3]),
    (["date"], lambda row: f"2024-03-0{row + 1}"),
]
QUOTING = {"minimal": csv.QUOTE_MINIMAL, "all": csv.QUOTE_ALL}


@dataclass
class Table:
    name: str
    content: str
    texts: list[str]
    flags: Columns | None
    """What reads it without a question. None if joining its cells has damaged it."""


def generate_table(rng, writer):
    awkward = [text for text in AWKWARD if writer in QUOTING or "\n" not in text]
    pool = ORDINARY + rng.sample(awkward, rng.choice([0, 2, 6, len(awkward)]))
    # Blank lines at the end of a file are no records, so the last has text.
    texts = [*rng.choices(pool, k=rng.randint(1, 7)), rng.choice([text for text in pool if text])]
    columns = [
        [rng.choice(names), *map(make_cell, range(len(texts)))]
        for names, make_cell in rng.sample(OTHER_COLUMNS, rng.choice([0, 0, 1, 1, 2, 3]))
    ]
    columns.insert(place := rng.randint(0, len(columns)), [rng.choice(TEXT_NAMES), *texts])
    has_header = rng.random() < 0.7
    rows = list(zip(*columns, strict=True))[not has_header :]
    delimiter, ending = rng.choice(",,;\t\t|"), rng.choice(["\n", "\r\n"])
    if writer in QUOTING:
        options = {"delimiter": delimiter, "lineterminator": ending, "quoting": QUOTING[writer]}
        csv.writer(file := io.StringIO(), **options).writerows(rows)
        content = file.getvalue()
    else:
        content = "".join(delimiter.join(row) + ending for row in rows)
    flags = Columns(
        [str(place + 1)],
        header=has_header,
        delimiter=delimiter if len(columns) > 1 else "none",
        quotes=writer in QUOTING,
    )
    is_damaged = writer not in QUOTING and len(columns) > 1 and delimiter in "".join(columns[place])
    name = "a.tsv" if delimiter == "\t" else "a.csv"
    return Table(name, content, texts, None if is_damaged else flags)


def read_table(folder, table, columns):
    (folder / table.name).write_bytes(table.content.encode())
    file = TextFile(folder / table.name, columns)
    return [file.texts_in(cells)[0] for _, cells in file.table.rows]


@pytest.mark.parametrize("writer", [*QUOTING, "joined"])
def test_the_right_texts_or_a_question(tmp_path, writer):
    rng, right = random.Random(0), 0
    for _ in range(500):
        table = generate_table(rng, writer)
        try:
            outcome = read_table(tmp_path, table, Columns())
        except ValueError as error:
            outcome = str(error)
        if isinstance(outcome, str):
            assert re.search(r"--\w+|line \d+ has \d+ cell", outcome), table.content
        else:
            assert outcome == table.texts, table.content
            right += 1
        if table.flags:
            assert read_table(tmp_path, table, table.flags) == table.texts, table.content
    assert right > 250  # a reader that always asked would pass the rest
