"""Token classification: a label for each token, which named entities are made of."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.core.errors import FormatError
from blockwright.formats.conll import TaggedSentence, read_tagged
from blockwright.formats.texts import count_of
from blockwright.program.notes import Notes
from blockwright.runtime.text import as_texts, is_text
from blockwright.runtime.windows import WindowedText
from blockwright.tasks.base import Answer, RunOptions, Task, TokenDecoder
from blockwright.tasks.classification import SAME_LABEL
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.tasks.measures import Measure, calibrate_logits, count_expected_f1, ratio, softmax
from blockwright.tasks.model import Model, Outputs, first_output
from blockwright.tasks.pipeline import Pipeline, check_texts

AGGREGATIONS = "simple", "first", "average", "max", "none"
_OUTSIDE = "O"
_OVERLAP = 128


class Span(NamedTuple):
    kind: str
    start: int
    end: int


class _Sentence(tuple[str]):
    """An item that keeps the words which its labels count."""

    words: Sequence[str]

    @classmethod
    def of(cls, words: Sequence[str]) -> "_Sentence":
        sentence = cls([" ".join(words)])
        sentence.words = words
        return sentence


def _split_tag(tag: str) -> tuple[str, str]:
    """Its prefix and its kind. A tag with no prefix continues its kind."""
    return (tag[0], tag[2:]) if tag[1:2] == "-" and tag[0] in "BIESLU" else ("I", tag)


def group_tags(tags: Sequence[str]) -> list[Span]:
    """The runs of one kind, with those of "O". It reads IOB1, IOB2, IOBES and BILOU."""
    spans: list[Span] = []
    is_open = False
    for index, (prefix, kind) in enumerate(map(_split_tag, tags)):
        if is_open and prefix in "IEL" and kind == spans[-1].kind:
            spans[-1] = spans[-1]._replace(end=index + 1)
        else:
            spans.append(Span(kind, index, index + 1))
        is_open = prefix in "BI"
    return spans


def _split(model: Model, text: str, overlap: int = _OVERLAP) -> WindowedText:
    return model.tokenizer.split([text], 0, model.max_tokens, overlap)


def _merge_windows(text: WindowedText, results: Sequence[Outputs], labels: int) -> np.ndarray:
    """Each token's logits, from the window in which it is farthest from an edge."""
    logits, first = np.zeros((len(text.tokens), labels), np.float32), 0
    for number, (part, outputs) in enumerate(zip(text.ranges, results, strict=True)):
        if number:
            first = (part.start + text.ranges[number - 1].stop) // 2
        rows = first_output(outputs)[text.first_position :][: len(part)]
        logits[first : part.stop] = rows[first - part.start :]
    return logits


def _find_entities(
    model: Model, text: WindowedText, results: Sequence[Outputs], how: str, ignored: Sequence[str]
) -> list[dict[str, Any]]:
    names, join = model.notes.labels, model.tokenizer.join_tokens
    odds, pieces = softmax(_merge_windows(text, results, len(names))), text.tokens
    firsts = lasts = np.arange(len(odds))
    if how not in ("simple", "none") and len(odds):
        firsts = np.flatnonzero(np.diff(text.words, prepend=-1))
        lasts = np.append(firsts[1:], len(odds)) - 1
        words = np.split(odds, firsts[1:])
        pieces = [join(pieces[first : last + 1]) for first, last in zip(firsts, lasts, strict=True)]
        odds = np.array(
            [
                rows.mean(0) if how == "average" else rows[rows.max(1).argmax() * (how == "max")]
                for rows in words
            ]
        )
    tags, scores = [names[index] for index in odds.argmax(1)], odds.max(1)
    starts, ends = text.offsets[firsts, 0].tolist(), text.offsets[lasts, 1].tolist()
    if how == "none":
        return [
            {"entity": tag, "score": float(scores[i]), "index": text.first_position + i}
            | {"word": pieces[i], "start": starts[i], "end": ends[i]}
            for i, tag in enumerate(tags)
            if tag not in ignored
        ]
    return [
        {"entity_group": kind, "score": float(scores[start:end].mean())}
        | {"word": join(pieces[start:end]), "start": starts[start], "end": ends[end - 1]}
        for kind, start, end in group_tags(tags)
        if kind not in ignored
    ]


def _check_aggregation(how: object, name: str) -> str:
    if how not in AGGREGATIONS:
        raise ValueError(f"{name} must be one of {', '.join(AGGREGATIONS)}, got {how!r}")
    return str(how)


class EntityRecognizer(Pipeline):
    """A token classifier. Call it as transformers' `ner` pipeline."""

    def __call__(
        self,
        texts: str | Iterable[str],
        *,
        aggregation_strategy: str | None = "simple",
        ignore_labels: Iterable[str] = (_OUTSIDE,),
        stride: int = _OVERLAP,
        batch_size: int | None = None,
    ) -> Any:
        """Find the entities in texts.

        A text that is past the length limit is read in overlapping windows, and each token's label
        comes from the window in which it has the most context.

        Args:
            texts: A text of up to two million characters, or an iterable of them.
            aggregation_strategy: "simple" joins neighbouring tokens by their labels, and so may
                split a word. "first", "max" and "average" give a whole word the label of its first
                token, of its surest, or of their mean. "none" joins nothing.
            ignore_labels: The kinds of entity to leave out.
            stride: How many tokens neighbouring windows share.
            batch_size: The most windows in one request. The default is 32.

        Returns:
            For one text, a list of `{"entity_group", "score", "word", "start", "end"}`. Otherwise
            there is such a list for each. `text[start:end]` is the entity as it was written, and
            `word` as the tokenizer spells it. With "none", each has `entity` and `index` in place
            of `entity_group`.

        Raises:
            TypeError: If an item is not a text.
            ValueError: If a text is too long.
        """
        model, how = (
            self._model,
            _check_aggregation(str(aggregation_strategy).lower(), "aggregation_strategy"),
        )
        ignored, overlap = check_texts(ignore_labels, "ignore_labels"), as_int(stride, "stride", 0)
        split = (_split(model, text, overlap) for text in check_texts(texts, "texts"))
        entities = [
            _find_entities(model, text, results, how, ignored)
            for text, results in model.map_groups(((one, one.windows) for one in split), batch_size)
        ]
        return entities[0] if isinstance(texts, str) else entities


def _entities_of(tags: Sequence[str]) -> set[Span]:
    return {span for span in group_tags(tags) if span.kind != _OUTSIDE}


def _score_words(model: Model, sentences: Sequence[Sequence[str]]) -> list[np.ndarray]:
    """A word has its first token's logits, as such models are trained. With no token, it is "O"."""
    names, found = model.notes.labels, []
    outside = np.where(np.array(names) == _OUTSIDE, 0, -1e4)
    split = (_split(model, " ".join(words)) for words in sentences)
    groups = model.map_groups((text, text.windows) for text in split)
    for words, (text, results) in zip(sentences, groups, strict=True):
        ends = np.cumsum([len(word) + 1 for word in words])
        owners, firsts = np.unique(np.searchsorted(ends, text.offsets[:, 1] - 1, "right"), True)
        logits, is_word = np.tile(outside, (len(words), 1)), owners < len(words)
        logits[owners[is_word]] = _merge_windows(text, results, len(names))[firsts[is_word]]
        found.append(logits)
    return found


def _likeliest_entities(logits: np.ndarray, names: Sequence[str]) -> set[Span]:
    return _entities_of([names[index] for index in logits.argmax(1)])


def _chance_of(entity: Span, chances: np.ndarray, names: Sequence[str]) -> float:
    """That of its least likely word or edge, since a model's doubts about them go together."""
    is_kind = np.array([_split_tag(name)[1] == entity.kind for name in names])
    goes_on = is_kind & [_split_tag(name)[0] in "IEL" for name in names]
    before, (first, *rest), after = np.split(chances, entity[1:])
    joins_before = min(before[-1] @ is_kind, first @ goes_on) if len(before) else 0
    joins_after = after[0] @ goes_on if len(after) else 0
    inside = (row @ goes_on for row in rest)
    return float(min(first @ is_kind, 1 - joins_before, 1 - joins_after, *inside))


class _ScoredWords(NamedTuple):
    logits: Sequence[np.ndarray]
    """For each sentence."""
    names: Sequence[str]


def _count_expected_f1(ours: _ScoredWords, original: _ScoredWords) -> np.ndarray:
    ends, rows = np.cumsum(list(map(len, original.logits))), []
    by_sentence = np.split(calibrate_logits(np.concatenate(original.logits)), ends[:-1])
    for logits, chances in zip(ours.logits, by_sentence, strict=True):
        found, wanted = (_likeliest_entities(side, ours.names) for side in (logits, chances))
        hits = sum(_chance_of(entity, chances, ours.names) for entity in found)
        rows.append((hits, len(found), len(wanted)))
    return count_expected_f1(*np.array(rows).T)


def _counting(name: str, ours: int, theirs: int) -> Measure:
    """The shared entities, as a share of the two sides' with these weights."""

    def count(found: Sequence[set[Span]], wanted: Sequence[set[Span]]) -> np.ndarray:
        return np.array(
            [
                ((ours + theirs) * len(a & b), ours * len(a) + theirs * len(b), len(a | b))
                for a, b in zip(found, wanted, strict=True)
            ]
        )

    def total(counts: np.ndarray) -> float:
        """Where only one side has entities, none is right, whichever side is counted."""
        return ratio(counts[:, :2]) if counts[:, 1].any() else float(not counts[:, 2].any())

    return Measure(name, count, total, is_share=True)


def _check_kinds(path: Path, sentences: Sequence[TaggedSentence], names: Sequence[str]) -> str:
    """A remark on the kinds that the model lacks. It is an error if it has none of them."""
    given = {_split_tag(tag)[1] for sentence in sentences for tag in sentence.tags} - {_OUTSIDE}
    known = {_split_tag(name)[1] for name in names} - {_OUTSIDE}
    unknown = ", ".join(map(repr, sorted(given - known)[:10]))
    if given and not given & known:
        raise FormatError(
            f"{path}: its tags, such as {unknown}, must be named as the model's are: "
            f"{', '.join(map(repr, names[:20]))}"
        )
    return f"; the model cannot find {unknown}" * bool(unknown)


class TokenClassificationTask(Task):
    name = "tokens"
    has_expected_quality = True
    text_heads = ("ForTokenClassification",)
    auto_class = "AutoModelForTokenClassification"
    has_label_names = has_exclusive_labels = True
    run_options = ("aggregation",)
    quality = _counting("entity F1", 1, 1), _counting("precision", 1, 0), _counting("recall", 0, 1)
    agreement = quality[:1]
    demo_agreement = replace(
        SAME_LABEL,
        name="same_tag",
        wording="same tag for {value:.1%} of the tokens in {sentences} other sentences",
    )

    def answer(
        self, output: np.ndarray, notes: Notes, decode_token: TokenDecoder | None
    ) -> dict[str, Any]:
        if output.shape[1:] != (len(notes.labels),):
            return {}
        return {"labels": [notes.labels[index] for index in output.argmax(1)]}

    def answer_items(
        self, model: Model, items: Iterable[Any], options: RunOptions
    ) -> Iterator[Answer]:
        """The entities are of the whole text, and the outputs of its first window."""
        how = _check_aggregation(options.aggregation or "simple", "--aggregation")

        def expand(item: Any) -> tuple[WindowedText | None, Sequence[Any]]:
            if not is_text(item) or len(as_texts(item)) != 1:
                return None, [item]
            return (text := _split(model, as_texts(item)[0])), text.windows

        def answer(text: WindowedText | None, results: list[Outputs]) -> Answer:
            fields = model.answer(results[0])
            if text is not None:
                fields["entities"] = _find_entities(model, text, results, how, [_OUTSIDE])
            return Answer(fields, results[0])

        return (answer(*group) for group in model.map_groups(map(expand, items)))

    def summarize(self, answer: Answer) -> Any:
        return answer.fields.get("entities", super().summarize(answer))

    def make_pipeline(self, model: Model) -> Pipeline:
        return EntityRecognizer(model)

    def predict(self, output: np.ndarray) -> np.ndarray:
        return np.asarray(output.argmax(1))

    def _of_sentences(self, sentences: Sequence[Sequence[str]], labels: Any) -> Dataset:
        def predict(model: Model) -> list[set[Span]]:
            scored = _score_words(model, sentences)
            return [_likeliest_entities(logits, model.notes.labels) for logits in scored]

        items, quality = list(map(_Sentence.of, sentences)), self.quality * bool(labels)
        return Dataset(items, predict, quality, self.agreement, labels, noun="sentences")

    def make_proxy(self, items: Sequence[Any], others: Sequence[Any]) -> Dataset:
        sentences = [re.findall(r"\w{1,32}|\S", " ".join(item)) or ["."] for item in items]

        def predict(model: Model) -> _ScoredWords:
            return _ScoredWords(_score_words(model, sentences), model.notes.labels)

        measure = Measure("expected entity F1", _count_expected_f1, ratio, is_share=True)
        return Dataset(items, predict, (), (measure,), noun="texts")

    def make_dataset(self, items: Sequence[Any], labels: Any = None) -> Dataset:
        if labels is not None:
            return self._of_sentences([item.words for item in items], labels)

        def predict(model: Model) -> list[set[Span]]:
            found = EntityRecognizer(model)(map(" ".join, items), aggregation_strategy="first")
            return [{Span(e["entity_group"], e["start"], e["end"]) for e in row} for row in found]

        return Dataset(items, predict, (), self.agreement, noun="texts")

    def read_dataset(self, path: Path, notes: Notes, options: DataOptions) -> Dataset:
        if (sentences := read_tagged(path, options.columns.encoding)) is None:
            return super().read_dataset(path, notes, options)
        summary = f"Read {path}: {count_of(len(sentences), 'sentence')}"
        sentences, labels = options.choose(sentences), None
        if options.wants_labels and all(sentence.tags for sentence in sentences):
            summary += " with tags" + _check_kinds(path, sentences, notes.labels)
            labels = [_entities_of(sentence.tags) for sentence in sentences]
        dataset = self._of_sentences([sentence.words for sentence in sentences], labels)
        return replace(dataset, summary=summary)
