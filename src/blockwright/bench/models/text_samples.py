"""The real texts that `bench model --case texts` times, and those that calibrate its peers."""

import bisect
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from blockwright.core.errors import FormatError
from blockwright.formats.records import read_json_records
from blockwright.formats.tables import Dialect, read_table

Item = tuple[str, ...]
"""A text, or a query and a text."""

# Each sample has about 10,000 tokens, which is a second or two of DistilBERT in int8 on two cores.
_SENTENCES, _ABSTRACTS = 384, 32
_CALIBRATION_SENTENCES, _CALIBRATION_ABSTRACTS = 192, 12
_SHORT_WORDS = 12
_FILM_QUERY = "is the film worth seeing?"


class Workload(NamedTuple):
    name: str
    items: Sequence[Item]
    batch_sizes: Sequence[int] = (1,)
    """Those that the peers try."""
    labels: Sequence[int] = ()

    @property
    def is_corpus(self) -> bool:
        return len(self.items) > 1


def _read_rows(path: Path) -> list[list[str]]:
    table = read_table(path, Dialect(header=True, delimiter="\t", quotes=False))
    return [list(cells) for _, cells in table.rows]


def _sample(population: Sequence[Item], count: int) -> list[Item]:
    if len(population) < 2:
        raise ValueError("too few texts")
    return random.Random(0).sample(population, min(count, len(population)))


class TextSamples:
    """Seeded samples of SST-2 in GLUE's layout, and of SciFact in BEIR's.

    What is timed comes from the test splits, and what calibrates from the training splits.
    """

    def __init__(self, folder: Path) -> None:
        try:
            self._read_sst2(folder / "sst2")
            self._read_scifact(folder / "scifact")
        except FormatError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise FormatError(f"{folder} does not hold SST-2 and SciFact: {error!r}") from None

    def _read_sst2(self, folder: Path) -> None:
        def read(name: str, count: int) -> list[Item]:
            return _sample([(text, label) for text, label in _read_rows(folder / name)], count)

        timed, training = read("dev.tsv", _SENTENCES), read("train.tsv", _CALIBRATION_SENTENCES)
        self._labels = [int(label) for _, label in timed]
        self._sentences: list[Item] = [(_FILM_QUERY, text) for text, _ in timed]
        self._training_sentences: list[Item] = [(_FILM_QUERY, text) for text, _ in training]

    def _read_scifact(self, folder: Path) -> None:
        queries, abstracts = (
            {
                str(record["_id"]): f"{record.get('title', '')} {record['text']}".strip()
                for record in read_json_records(folder / name, None)
            }
            for name in ("queries.jsonl", "corpus.jsonl")
        )

        def read(name: str, count: int, excluded: Sequence[Item] = ()) -> list[Item]:
            query_of = {abstracts[row[1]]: queries[row[0]] for row in _read_rows(folder / name)}
            seen = {text for _, text in excluded}
            pairs = _sample([(query_of[t], t) for t in query_of if t not in seen], count)
            # Every other abstract gets its neighbour's query, so that a reranker's scores vary.
            return [(pairs[i - i % 2][0], text) for i, (_, text) in enumerate(pairs)]

        self._abstracts = read("qrels.tsv", _ABSTRACTS)
        self._training_abstracts = read("qrels-train.tsv", _CALIBRATION_ABSTRACTS, self._abstracts)

    def _make_long_item(self, tokens: int, count_tokens: Callable[[Item], int]) -> Item:
        """Abstracts end to end, up to the word that fills the model."""
        query, words = self._abstracts[0][0], " ".join(t for _, t in self._abstracts).split()
        enough = bisect.bisect_left(
            range(len(words)), tokens, key=lambda n: count_tokens((query, " ".join(words[:n])))
        )
        return query, " ".join(words[: max(enough, 1)])

    def make_workloads(
        self, as_pairs: bool, max_tokens: int, count_tokens: Callable[[Item], int]
    ) -> list[Workload]:
        first = 0 if as_pairs else 1
        short = min(self._sentences, key=lambda item: abs(len(item[1].split()) - _SHORT_WORDS))
        long = self._make_long_item(max_tokens, lambda item: count_tokens(item[first:]))
        return [
            Workload("short text", [short[first:]]),
            Workload("long text", [long[first:]]),
            Workload("sentences", [x[first:] for x in self._sentences], (1, 8, 32), self._labels),
            Workload("abstracts", [x[first:] for x in self._abstracts], (1, 2, 8)),
        ]

    def make_calibration_batches(self, as_pairs: bool) -> list[list[Item]]:
        first = 0 if as_pairs else 1
        sentences = sorted(self._training_sentences, key=lambda item: len(item[1]))
        batches = [sentences[at : at + 8] for at in range(0, len(sentences), 8)]
        batches += [[item] for item in self._training_abstracts]
        return [[item[first:] for item in batch] for batch in batches]
