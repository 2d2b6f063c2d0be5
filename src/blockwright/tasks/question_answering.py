"""Extractive question answering: the span of a context that answers a question."""

import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.formats.squad import read_answer_cells, read_questions
from blockwright.formats.texts import count_of
from blockwright.program.notes import Notes
from blockwright.runtime.text import as_texts, is_text
from blockwright.runtime.windows import WindowedText
from blockwright.tasks.base import Answer, RunOptions, Task
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.tasks.measures import Measure, softmax
from blockwright.tasks.model import Model, Outputs
from blockwright.tasks.pipeline import Pipeline, as_list, check_texts

_ANSWER_COLUMNS = "answer", "answers", "answertext"
_NEEDS_PAIR = "this model needs two texts: a question, and then the context that holds its answer"
_FIELDS = "answer", "start", "end", "score"
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class _Search(NamedTuple):
    """The defaults are those of transformers' pipeline."""

    top_k: int = 1
    max_answer_len: int = 15
    max_seq_len: int = 384
    doc_stride: int = 128
    handle_impossible_answer: bool = False
    align_to_words: bool = True

    def split(self, model: Model, question: str, context: str) -> WindowedText:
        length = min(self.max_seq_len, model.max_tokens)
        return model.tokenizer.split(
            [question, context], 1, length, min(self.doc_stride, length // 2)
        )

    def _best_spans(self, starts: np.ndarray, ends: np.ndarray) -> Iterator[tuple[float, int, int]]:
        """Each one's probability, first token and last. Several may widen to the same words."""
        lasts = np.arange(len(starts))[:, None] + np.arange(min(self.max_answer_len, len(starts)))
        scores = np.where(lasts < len(ends), starts[:, None] * ends.take(lasts, mode="clip"), -1)
        count = 2 * self.top_k + 10 if self.align_to_words else self.top_k
        for index in np.argsort(-scores, axis=None, kind="stable")[:count]:
            if (score := scores.flat[index]) >= 0:
                yield float(score), int(index // lasts.shape[1]), int(lasts.flat[index])

    def find_answers(
        self, context: str, text: WindowedText, results: Sequence[Outputs]
    ) -> list[dict[str, Any]]:
        """The probabilities of spans that read alike add up."""
        found, unanswered = dict[str, dict[str, Any]](), 1.0
        for part, outputs in zip(text.ranges, results, strict=False):
            positions = [0, *range(text.first_position, text.first_position + len(part))]
            starts, ends = (softmax(logits[positions]) for logits in list(outputs.values())[:2])
            unanswered = min(unanswered, float(starts[0] * ends[0]))
            words, offsets = (side[part.start : part.stop] for side in (text.words, text.offsets))
            for score, first, last in self._best_spans(starts[1:], ends[1:]):
                if self.align_to_words:
                    first = int(np.searchsorted(words, words[first]))
                    last = int(np.searchsorted(words, words[last], "right")) - 1
                start, end = int(offsets[first, 0]), int(offsets[last, 1])
                span = {"score": 0.0, "start": start, "end": end, "answer": context[start:end]}
                found.setdefault(context[start:end].lower(), span)["score"] += score
        answers = list(found.values())
        if self.handle_impossible_answer or not answers:
            answers.append(
                {"score": unanswered if found else 0.0, "start": 0, "end": 0, "answer": ""}
            )
        return sorted(answers, key=lambda answer: -answer["score"])[: self.top_k]

    def run(
        self, model: Model, pairs: Iterable[Sequence[str]], batch_size: int | None = None
    ) -> Iterator[list[dict[str, Any]]]:
        split = ((context, self.split(model, question, context)) for question, context in pairs)
        for key, results in model.map_groups(((key, key[1].windows) for key in split), batch_size):
            yield self.find_answers(*key, results)


def _pair_up(question: Any, context: Any) -> list[tuple[str, str]]:
    if context is None:
        records = [question] if isinstance(question, Mapping) else question
        records = [] if isinstance(records, str | None) else as_list(records, "question")
        if not records or not all(isinstance(one, Mapping) for one in records):
            raise ValueError(_NEEDS_PAIR)
        question, context = ([one.get(key) for one in records] for key in ("question", "context"))
    questions, contexts = check_texts(question, "question"), check_texts(context, "context")
    contexts = contexts * len(questions) if isinstance(context, str) else contexts
    if len(questions) != len(contexts):
        raise ValueError(f"there are {len(questions)} questions, but {len(contexts)} contexts")
    if not all(map(str.strip, questions + contexts)):
        raise ValueError("a question or its context is empty")
    return list(zip(questions, contexts, strict=True))


class QuestionAnswerer(Pipeline):
    """An extractive reader. Call it as the `question-answering` pipeline of transformers 4."""

    def __call__(
        self,
        question: Any = None,
        context: str | Iterable[str] | None = None,
        *,
        top_k: int = 1,
        max_answer_len: int = 15,
        max_seq_len: int = 384,
        doc_stride: int = 128,
        handle_impossible_answer: bool = False,
        align_to_words: bool = True,
        batch_size: int | None = None,
    ) -> Any:
        """Find the part of a context that answers a question.

        A long context is read in overlapping windows. An answer's score is the sum of the
        probabilities of the likeliest spans that read the same, so it can pass 1 where two windows
        find it.

        Args:
            question: A text or a list of them. Without `context`, it is a dict with `question` and
                `context`, or a list of those.
            context: A text of up to two million characters, or one for each question.
            top_k: How many answers to give for each question.
            max_answer_len: The most tokens in an answer.
            max_seq_len: The most tokens in a window, with the question's.
            doc_stride: How many tokens neighbouring windows share.
            handle_impossible_answer: Whether the empty answer competes too, as for SQuAD 2.
            align_to_words: Whether answers are widened to whole words.
            batch_size: The most windows in one request. The default is 32.

        Returns:
            `{"score", "start", "end", "answer"}`, where `context[start:end]` is the answer. With a
            `top_k` above 1 it is a list of those, best first. Several questions give a list.

        Raises:
            TypeError: If a question or a context is not a text.
            ValueError: If one is empty or too long, or if their numbers differ.
        """
        search = _Search(
            as_int(top_k, "top_k", 1),
            as_int(max_answer_len, "max_answer_len", 1),
            as_int(max_seq_len, "max_seq_len", 1),
            as_int(doc_stride, "doc_stride", 0),
            handle_impossible_answer,
            align_to_words,
        )
        found = search.run(self._model, _pair_up(question, context), batch_size)
        answers = [ranked[0] if top_k == 1 else ranked for ranked in found]
        return answers[0] if len(answers) == 1 else answers


def _normalise(answer: str) -> list[str]:
    """SQuAD's rule: the words in lower case, without punctuation and English articles."""
    return re.sub(r"\b(an?|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _word_f1(found: list[str], wanted: list[str]) -> float:
    shared, total = (Counter(found) & Counter(wanted)).total(), len(found) + len(wanted)
    return 2 * shared / total if total else 1.0


def _against_best(name: str, compare: Callable[[list[str], list[str]], float]) -> Measure:
    def score(found: Sequence[list[str]], wanted: Sequence[list[str]]) -> np.ndarray:
        return np.array(
            [
                max(compare(_normalise(answer), _normalise(right)) for right in rights or [""])
                for (answer,), rights in zip(found, wanted, strict=True)
            ]
        )

    return Measure(name, score, is_share=True)


def _expected_f1s(ours: Sequence[Any], theirs: Sequence[Any]) -> np.ndarray:
    """Each has a question's likeliest answers. A square root tempers their probabilities."""
    scores = []
    for (best, *_), answers in zip(ours, theirs, strict=True):
        f1s = [_word_f1(_normalise(best["answer"]), _normalise(a["answer"])) for a in answers]
        scores.append(np.average(f1s, weights=[a["score"] ** 0.5 + 1e-12 for a in answers]))
    return np.array(scores)


class QuestionAnsweringTask(Task):
    name = "span"
    has_expected_quality = True
    text_heads = ("ForQuestionAnswering", "ForQuestionAnsweringSimple")
    auto_class = "AutoModelForQuestionAnswering"
    has_batch_axis = False
    quality = agreement = _against_best("F1", _word_f1), _against_best("exact match", list.__eq__)

    def matches_config(self, config: Any) -> bool:
        """XLNet's and XLM's full heads give other outputs, and vision models' choose a class."""
        return not any(
            hasattr(config, key) for key in ("start_n_top", "num_channels", "image_size")
        )

    def answer_items(
        self, model: Model, items: Iterable[Any], options: RunOptions
    ) -> Iterator[Answer]:
        """The answer is from the whole context, and the outputs from as much as the model takes."""
        search = _Search()

        def expand(item: Any) -> tuple[Any, list[Any]]:
            if not is_text(item):
                return None, [item]
            if len(parts := as_texts(item)) != 2:
                raise ValueError(_NEEDS_PAIR)
            text, whole = search.split(model, *parts), []
            if len(text.windows) != 1:
                whole = [tuple(model.tokenizer.encode(*parts, is_counted=False))]
            return (parts[1], text), [*text.windows, *whole]

        for key, results in model.map_groups(map(expand, items)):
            best = search.find_answers(*key, results)[0] if key else {}  # type: ignore[call-arg]
            yield Answer({name: best[name] for name in _FIELDS if name in best}, results[-1])

    def make_pipeline(self, model: Model) -> Pipeline:
        return QuestionAnswerer(model)

    def make_dataset(self, items: Sequence[Any], labels: Any = None) -> Dataset:
        if any(len(item) != 2 for item in items):
            raise ValueError(f"{_NEEDS_PAIR}; give --text-column twice")
        search = _Search(handle_impossible_answer=labels is not None and not all(labels))

        def predict(model: Model) -> list[list[str]]:
            return [[best["answer"]] for (best,) in search.run(model, items)]

        quality = () if labels is None else self.quality
        return Dataset(items, predict, quality, self.agreement, labels, noun="questions")

    def make_proxy(self, items: Sequence[Any], others: Sequence[Any]) -> Dataset:
        search, measure = _Search(top_k=5), Measure("expected F1", _expected_f1s, is_share=True)
        return replace(
            self.make_dataset(items),
            predict=lambda model: list(search.run(model, items)),
            agreement=(measure,),
        )

    def read_dataset(self, path: Path, notes: Notes, options: DataOptions) -> Dataset:
        if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") or options.columns.texts:
            texts = options.open_table(path).extract_texts(
                wants_labels=options.wants_labels, label_names=_ANSWER_COLUMNS
            )
            texts = options.choose_texts(texts)
            labels = texts.labels and read_answer_cells(texts)
            return self.make_dataset(texts.texts, labels).with_table(texts)
        questions = read_questions(path, options.columns.encoding)
        has_answers = options.wants_labels and questions[0].answers is not None
        summary = (
            f"Read {path}: {count_of(len(questions), 'question')}{' with answers' * has_answers}"
        )
        chosen = options.choose(questions)
        answers = [question.answers for question in chosen] if has_answers else None
        return replace(self.make_dataset([one[:2] for one in chosen], answers), summary=summary)
