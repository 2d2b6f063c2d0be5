import codecs

import pytest

from blockwright import FormatError
from blockwright.formats import labels, tables
from blockwright.formats.texts import Columns, TextFile, read_texts

FIRST, SECOND = 'a "fine", warm film; café', "dull and far too long"
CSV = f'text,label\n"a ""fine"", warm film; café",1\n{SECOND},0\n'
TSV = f"sentence\tlabel\n{FIRST}\t1\n{SECOND}\t0\n"
JSONL = (
    '{"text": "a \\"fine\\", warm film; café", "label": 1}\n{"label": 0, "text": "'
    + SECOND
    + '"}\n'
)


@pytest.fixture
def read(tmp_path):
    def run(name, content, *, wants_labels=True, **columns):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_texts(tmp_path / name, Columns(**columns), wants_labels=wants_labels)

    return run


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", codecs.BOM_UTF8 + CSV.replace("\n", "\r\n").encode()),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", f'Text;LABEL\n"a ""fine"", warm film; café";1,0\n{SECOND};0,0'),
        ("a.csv", f'sep=|\ntext|label\n"a ""fine"", warm film; café"|1\n{SECOND}|0'),
        ("a.csv", "Reviews of 2024,\n\n,\n" + CSV.replace("1\n", "1\n\n,\n,1\ntext,label\n")),
        ("a.csv", "Review\n" + CSV.replace("\n", ",,\n")),
        ("a.csv", f',text,label\n0,"a ""fine"", warm film; café",1\n1,{SECOND},0\n'),
        ("a.csv", CSV.replace(",1", " , 1").replace("text,label", " Text , Label ")),
        ("a.csv", CSV.partition("\n")[2]),
        ("a.csv", "Exported reviews\n" + CSV.replace("text,label", "Review Text,mood")),
        ("a.csv", CSV.replace("text,label", "words,mood")),
        ("a.csv", CSV.replace(",1", ",Positive").replace(",0", ",negative")),
        ("a.csv", TSV),
        ("a.tsv", TSV),
        ("a.tsv", TSV.replace(FIRST, '"a ""fine"", warm film; café"')),
        ("a.txt", TSV.encode("utf-16")),
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.json", "[" + JSONL.replace("}\n{", "},\n{") + "]"),
        ("a.txt", JSONL),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, name, content):
    found = read(name, content)
    assert found.texts == [(FIRST,), (SECOND,)]
    assert labels.read_classes(found, ["NEGATIVE", "POSITIVE"]) == [1, 0]


def test_stray_quotes_in_tsv_swallow_no_rows(read):
    texts = ['"it opens', "plain", 'and closes"', '"whole" at first']
    lines = ["text\tlabel\n", *(f"{text}\t1\n" for text in texts)]
    assert [text for (text,) in read("a.tsv", "".join(lines)).texts] == texts
    # Without the last line, it is also what a CSV writer makes of one text.
    with pytest.raises(FormatError, match="--quotes or --no-quotes"):
        read("a.tsv", "".join(lines[:4]))
    assert [text for (text,) in read("a.tsv", "".join(lines[:4]), quotes=False).texts] == texts[:3]


@pytest.mark.parametrize(
    ("content", "flag"),
    [
        ("id,document,abstract\n0,Annual Report 2020 final.pdf,a fine film", "--text-column"),
        ("id,sentence,utterance\n0,1,a fine film", "--text-column"),
        ("id,review,Kommentar\n0,5,toll", "--text-column"),
        ("id,author,post\n0,José,great", "--text-column"),
        ("id,author,post\n0,Ann Lee,great", "--text-column"),
        ("a fine film\nI loved it\nplot, score, content\ngood, bad, ugly", "--delimiter"),
        ("Loved it,unrated\nHated it,3\nSo so,4", "--no-header"),
        ("abc,Loved it\n123,Hated it\n456,So so", "--no-header"),
    ],
)
def test_a_likely_but_wrong_reading_is_not_taken(read, content, flag):
    with pytest.raises(ValueError, match=flag):
        read("a.csv", content, wants_labels=False)


def test_plain_text_single_columns_pairs_and_flags(read):
    assert read("a.txt", "text\n\nb, c\td\u2028e\n").texts == [("text",), ("b, c\td\u2028e",)]
    assert read("a.csv", 'text\none, two\nthree\n"four\nfive"\n', quotes=True).texts == [
        ("one, two",),
        ("three",),
        ("four\nfive",),
    ]
    assert read("a.csv", "idx,Hypothesis,Premise\n0,b,a\n").texts == [("a", "b")]
    found = read("a.csv", "Title\nx,y,z\na,b,1\n", texts=["Y", "1"], labels=["z"])
    assert (found.texts, found.labels) == ([("b", "a")], [["1"]])
    assert read("a.csv", "text\ncafé\n".encode("cp1252"), encoding="cp1252").texts == [("café",)]
    assert read("a.csv", "text,score,rating\na,1,2\n", wants_labels=False).labels is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,review\na,b\n", "'text', 'review'; choose with --text-column"),
        ("a.csv", "query,document,label\na,b,1\n", "'label'; choose with --text-column"),
        ("a.csv", "id,x,y\n1,a b c,one two three four\n", "'x', 'y'; choose with --text-column"),
        ("a.csv", "file,label\na.png,cat\n", "'label'; choose with --text-column"),
        ("a.csv", "text,score,rating\na,1,2\n", "'rating'; choose with --label-column"),
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "is empty"),
        ("a.csv", "text,label\n,1\n", "holds no text"),
        ("a.txt", " \n\n", "is empty"),
        ("a.csv", "text,label\na,1\nb, c,0\nd,1\n", "line 3 has 3 cells"),
        ("a.csv", 'text,label\na,1\n"b,0\nd,1\n', "line 3: a quotation"),
        ("a.csv", "text\nb\ncafé\n".encode("cp1252"), "line 3, is not utf-8.*--encoding"),
        ("a.csv", b"PK\x03\x04...", "spreadsheet"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 3, is not JSON"),
        ("a.jsonl", '{"text": "a"}\n[1]\n', "line 2: expected an object"),
        ("a.jsonl", '{"text": ["a"]}\n', "must be a string"),
    ],
)
def test_what_is_unclear_or_damaged_is_named(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("Review Text\nLoved it\ndull\n", ["Loved it", "dull"]),
        ("Comments\nLoved it\ndull\n", ["Loved it", "dull"]),
        ("r0,Loved it\nr1,Not for me\n", ["Loved it", "Not for me"]),
        (
            "a fine film\ndull\ngreat plot, score, and cast\nslow\n",
            ["a fine film", "dull", "great plot, score, and cast", "slow"],
        ),
        ('text\n"Alien" is a great film\ndull\n', ['"Alien" is a great film', "dull"]),
        ('text\n"Alien" is great\nit is 12"\n', ['"Alien" is great', 'it is 12"']),
        ('text\ndull\nit is 12"\nslow\n', ["dull", 'it is 12"', "slow"]),
        ('id\ttext\tlabel\n0\t"two\nlines"\t1\n', ["two\nlines"]),
    ],
)
def test_an_awkward_table_is_read_as_it_was_meant(read, content, texts):
    assert read("a.csv", content, wants_labels=False).texts == [(text,) for text in texts]


@pytest.mark.parametrize(
    ("content", "question", "answer", "texts"),
    [
        (
            "Kommentar\ngood, but too long\nfine, I suppose\n",
            "line 1, 'Kommentar'.*--header or --no-header",
            {"header": True},
            ["good, but too long", "fine, I suppose"],
        ),
        ("Our survey\n\nComments\nDull\n", "--header takes line 3", {"header": True}, ["Dull"]),
        ("Loved it\nDull\n", "--no-header", {"header": False}, ["Loved it", "Dull"]),
        (
            "a fine film, I say\nslow, and dull\n",
            "--delimiter ',', or --delimiter none",
            {"delimiter": "none"},
            ["a fine film, I say", "slow, and dull"],
        ),
        (
            "id,document,body\n0,doc0.pdf,a fine film\n",
            "--text-column",
            {"texts": ["body"]},
            ["a fine film"],
        ),
        (
            'text\n"Alien is great\nit is 12"\n',
            "line 2 .*--quotes or --no-quotes",
            {"quotes": False},
            ['"Alien is great', 'it is 12"'],
        ),
        ('text\n"Bravo"\ndull\n', "--no-quotes", {"quotes": False}, ['"Bravo"', "dull"]),
        (
            'id,text\n0,"Alien" is great\n',
            "line 2.*--no-quotes",
            {"quotes": False},
            ['"Alien" is great'],
        ),
    ],
)
def test_a_question_names_the_flag_that_settles_it(read, content, question, answer, texts):
    with pytest.raises(ValueError, match=question):
        read("a.csv", content, wants_labels=False)
    assert read("a.csv", content, wants_labels=False, **answer).texts == [(t,) for t in texts]


def test_the_summary_says_how_a_file_was_read(read, tmp_path):
    found = read("a.csv", "Reviews\nid;text;label\na;fine;1\n\nb;;0\nc;dull;0\n\n")
    assert found.summary == (
        f"Read {tmp_path / 'a.csv'}: delimiter ';', header on line 2, text in column 'text', "
        "labels in column 'label', 3 records (1 without text), 2 lines skipped (1, 4)"
    )


def test_a_label_that_is_a_usual_name_makes_no_header(read):
    rows = "how do i reset it,howto\nit crashes,bug\nnice work you all did,comment\nslow,bug\n"
    assert len(read("a.csv", rows, texts=["1"], labels=["2"]).texts) == 4


def test_labels_can_be_declined_and_a_second_file_may_name_its_text_otherwise(read, tmp_path):
    assert read("a.csv", "text,url,date\na,b,c\n", labels=["none"]).labels is None
    second = TextFile(tmp_path / "a.csv", Columns(["body"]), may_differ=True)
    assert second.extract_texts(wants_labels=False).texts == [("a",)]


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(tables, "LARGEST_FILE", 10)
    with pytest.raises(FormatError, match="over 10 bytes"):
        read("a.csv", CSV)


def test_scores_numeric_names_and_unknown_labels(read):
    assert labels.read_scores(read("a.csv", "text;score\na;2,5\nb;-1e-1\n")) == [2.5, -0.1]
    found = read("a.csv", "text,label\na,1\nb,2.0\n")
    assert labels.read_classes(found, ["1", "2", "3"]) == [0, 1]
    with pytest.raises(FormatError, match=r"line 3: the label '2\.0' is none of .*'no', 'yes'"):
        labels.read_classes(found, ["no", "yes"])
    with pytest.raises(FormatError, match="line 2: '1,234' is not a plain number"):
        labels.read_scores(read("a.tsv", "text\tscore\na\t1,234\n"))


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", 'text,labels\na,"joy, Fear"\nb,\n', []),
        ("a.csv", 'text,labels\na,"[0, 2]"\nb,[]\n', []),
        ("a.jsonl", '{"text": "a", "labels": [1, 0, 1]}\n{"text": "b", "labels": [0, 0, 0]}', []),
        ("a.csv", "text,anger,Joy,fear\na,0,1,TRUE\nb,0,0,\n", ["anger", "joy", "fear"]),
    ],
)
def test_several_labels(read, name, content, columns):
    found = labels.read_class_sets(read(name, content, labels=columns), ["joy", "anger", "fear"])
    assert found == [[True, False, True], [False] * 3]
