"""Classification: one label for each text, pair of texts or image."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockwright.formats.labels import read_classes
from blockwright.formats.texts import Texts
from blockwright.program.notes import SCORE_ACTIVATIONS, Notes
from blockwright.tasks.base import Task, TokenDecoder
from blockwright.tasks.measures import Measure, share_equal


class ClassifierTask(Task):
    """What the tasks of transformers' sequence and image classifiers have in common."""

    text_heads = ("ForSequenceClassification",)
    image_heads = ("ForImageClassification",)
    auto_class = "AutoModelForSequenceClassification"
    has_label_columns = True
    demo_agreement = Measure(
        "same_label",
        share_equal,
        wording="same label for {value:.1%} of {sentences} other sentences",
    )


class ClassificationTask(ClassifierTask):
    name = "label"
    has_label_names = has_score = True
    quality = Measure("accuracy", share_equal, is_share=True)
    agreement = (Measure("agreement", share_equal, is_share=True),)

    def answer(
        self, output: np.ndarray, notes: Notes, decode_token: TokenDecoder | None
    ) -> dict[str, Any]:
        if output.shape != (len(notes.labels),):
            return {}
        odds = np.exp(output.astype(float) - output.max())
        activate = SCORE_ACTIVATIONS.get(notes.score_activation)
        score = activate(float(output.max())) if activate else float(odds.max() / odds.sum())
        return {"label": notes.labels[int(output.argmax())], "score": score}

    def read_labels(self, texts: Texts, label_names: Sequence[str]) -> np.ndarray:
        return np.array(read_classes(texts, label_names))

    def predict(self, output: np.ndarray) -> np.ndarray:
        return np.asarray(output.argmax(1))
