"""A table that is read in pages gives what it gives when it is read whole."""

import csv
import io
import random

import numpy as np
import pytest

from blockwright.core.errors import FormatError
from blockwright.formats import btf, spools, tables, tensors


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(tables, "_PAGE_BYTES", 301)
    monkeypatch.setattr(tables, "_LONGEST_PAGE", 2000)
    monkeypatch.setattr(spools, "_CHUNK_BYTES", 200)


def make_table(seed, delimiter):
    rng, text = random.Random(seed), io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    odd = ['a 5" disk', "two\nlines", "", "café, or\ttea", "東京"]
    writer.writerow(["id", "text"])
    for number in range(200):
        writer.writerow([number, rng.choice(odd) if number > 50 else "a plain text"])
        if rng.random() < 0.05:
            writer.writerows([[], ["id", "text"]])
    return text.getvalue() + "\r\n" * 400


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", make_table(0, ",")),
        ("a.tsv", make_table(1, "\t")),
        ("a.txt", 'one " mark\n' + "a text\n\n\n" * 900),
    ],
    ids=["csv", "tsv", "txt"],
)
def test_pages_add_up_to_the_whole(tmp_path, name, text, encoding):
    (path := tmp_path / name).write_bytes(text.encode(encoding))
    whole, pages = (
        tables.read_table(path, tables.Dialect()),
        [*tables.read_pages(path, tables.Dialect())],
    )
    assert len(pages) > 4
    assert [row for page in pages for row in page.rows] == whole.rows
    assert [line for page in pages for line in page.skipped] == whole.skipped


@pytest.mark.parametrize(
    ("line", "message"), [(b"1,2,3", "has 3 cells"), (b"1,\xe9", "is not utf-8")]
)
def test_the_rows_before_a_late_fault_come_first(tmp_path, line, message):
    (path := tmp_path / "a.csv").write_bytes(
        b"id,text\n" + b"1,a film\n" * 150 + line + b"\n2,more"
    )
    rows = []
    with pytest.raises(FormatError, match=f"line 152,? {message}"):
        rows.extend(row for page in tables.read_pages(path, tables.Dialect()) for row in page.rows)
    assert len(rows) == 150


@pytest.mark.parametrize("kind", ["npz", "safetensors", "btf", "coo"])
def test_spooled_rows_are_written_in_chunks(tmp_path, kind):
    rows, wanted = spools.ArraySpool(io.BytesIO()), np.zeros((50, 4, 3), np.float32)
    for number in range(50):
        wanted[number, : number % 5] = number
        rows.append(wanted[number, : number % 5])
    file_format = kind.replace("coo", "btf")
    tensors.write(path := tmp_path / "t", file_format, {"y": rows.stack()}, as_coo=kind == "coo")
    found = (
        btf.decode(path.read_bytes())[0] if file_format == "btf" else tensors.read(path, kind)["y"]
    )
    np.testing.assert_array_equal(found, wanted, strict=True)
