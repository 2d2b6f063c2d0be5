"""Classification: one label for each text, pair of texts or image."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from blockwright.formats.labels import read_classes
from blockwright.formats.texts import Texts
from blockwright.program.notes import Notes
from blockwright.runtime.text import as_texts, is_text
from blockwright.tasks.base import Answer, RunOptions, Task, TokenDecoder
from blockwright.tasks.classifiers import ImageClassifier, TextClassifier, rank_labels
from blockwright.tasks.datasets import Dataset
from blockwright.tasks.measures import Measure, are_equal, calibrate_logits, macro_f1, side_by_side
from blockwright.tasks.model import Model, first_output
from blockwright.tasks.pipeline import Pipeline
from blockwright.tasks.zero_shot import TEMPLATE, ZeroShot, find_entailment

SAME_LABEL = Measure(
    "same_label", are_equal, wording="same label for {value:.1%} of {sentences} other sentences"
)


class ClassifierTask(Task):
    """What the tasks of transformers' sequence and image classifiers have in common."""

    text_heads = ("ForSequenceClassification",)
    image_heads = ("ForImageClassification", "ForImageClassificationWithTeacher")
    auto_class = "AutoModelForSequenceClassification"
    image_auto_class = "AutoModelForImageClassification"
    has_label_columns = takes_prompts = True
    run_options: tuple[str, ...] = ("top_k",)
    demo_agreement = SAME_LABEL
    score_function: str
    """What makes scores of its logits, unless the model has saved an activation."""

    def rank(self, output: np.ndarray, notes: Notes, count: int) -> list[dict[str, Any]]:
        function = notes.score_activation or self.score_function
        return rank_labels(output, notes.labels, function, count)

    def answer_items(
        self, model: Model, items: Iterable[Any], options: RunOptions
    ) -> Iterator[Answer]:
        for answer in super().answer_items(model, items, options):
            if options.top_k and answer.fields:
                logits = first_output(answer.outputs).ravel()
                answer.fields["top"] = self.rank(logits, model.notes, options.top_k)
            yield answer

    def summarize(self, answer: Answer) -> Any:
        return answer.fields.get("top") or super().summarize(answer)

    def make_pipeline(self, model: Model) -> Pipeline:
        takes_pictures = model.notes.preprocessing is not None
        return (ImageClassifier if takes_pictures else TextClassifier)(model, self.score_function)


def make_logits_dataset(items: Sequence[Any], measure: Measure) -> Dataset:
    return Dataset(items, lambda model: np.stack(list(model.first_outputs(items))), (), (measure,))


def _chances_of_being_right(logits: np.ndarray, original: np.ndarray) -> np.ndarray:
    return np.asarray(calibrate_logits(original)[np.arange(len(logits)), logits.argmax(1)])


def _as_premise(item: Any) -> str:
    if not is_text(item) or len(as_texts(item)) != 1:
        raise ValueError("zero-shot classification takes one text for each record")
    return as_texts(item)[0]


class ClassificationTask(ClassifierTask):
    name = "label"
    has_expected_quality = True
    has_label_names = has_exclusive_labels = has_score = True
    run_options = "top_k", "candidate_label", "hypothesis_template", "multi_label"
    score_function = "softmax"
    quality = (
        Measure("accuracy", are_equal, is_share=True),
        Measure("macro F1", side_by_side, macro_f1, is_share=True),
    )
    agreement = (Measure("agreement", are_equal, is_share=True),)

    def answer(
        self, output: np.ndarray, notes: Notes, decode_token: TokenDecoder | None
    ) -> dict[str, Any]:
        return self.rank(output, notes, 1)[0] if output.shape == (len(notes.labels),) else {}

    def answer_items(
        self, model: Model, items: Iterable[Any], options: RunOptions
    ) -> Iterator[Answer]:
        if not options.candidate_label:
            if options.hypothesis_template or options.multi_label:
                raise ValueError("--hypothesis-template and --multi-label need --candidate-label")
            return super().answer_items(model, items, options)
        template = options.hypothesis_template or TEMPLATE
        question = ZeroShot(
            model.notes, options.candidate_label, template, bool(options.multi_label)
        )

        def answer(scores: np.ndarray) -> Answer:
            ranked = [
                {"label": label, "score": score}
                for label, score in zip(*question.rank(scores).values(), strict=True)
            ]
            count = options.top_k or (len(ranked) if options.multi_label else 0)
            fields = ranked[0] | ({"top": ranked[:count]} if count else {})
            return Answer(fields, {"scores": scores.astype(np.float32)})

        return (answer(scores) for _, scores in question.score(model, map(_as_premise, items)))

    def read_labels(self, texts: Texts, label_names: Sequence[str]) -> np.ndarray:
        return np.array(read_classes(texts, label_names))

    def predict(self, output: np.ndarray) -> np.ndarray:
        return np.asarray(output.argmax(1))

    def suits_cascade(self, notes: Notes) -> bool:
        """Zero-shot classification compares the logits of several items."""
        return find_entailment(notes) is None

    def make_proxy(self, items: Sequence[Any], others: Sequence[Any]) -> Dataset:
        measure = Measure("expected accuracy", _chances_of_being_right, is_share=True)
        return make_logits_dataset(items, measure)
