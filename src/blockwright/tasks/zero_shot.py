"""Zero-shot classification: an NLI model says if a text entails a sentence about each label."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from blockwright.program.notes import Notes
from blockwright.tasks.measures import softmax
from blockwright.tasks.model import Model, first_output
from blockwright.tasks.pipeline import check_texts

TEMPLATE = "This example is {}."


def _find_label(notes: Notes, *beginnings: str) -> int | None:
    found = (i for i, name in enumerate(notes.labels) if name.lower().startswith(beginnings))
    return next(found, None)


def find_entailment(notes: Notes) -> int | None:
    """That label's number, if the model is an NLI model."""
    return _find_label(notes, "entail")


class ZeroShot:
    def __init__(
        self, notes: Notes, labels: str | Iterable[str], template: str, is_multi_label: bool
    ) -> None:
        if isinstance(labels, str):
            labels = [label.strip() for label in labels.split(",") if label.strip()]
        self.labels = check_texts(labels, "the candidate labels")
        if not self.labels:
            raise ValueError("zero-shot classification needs at least one candidate label")
        if "{}" not in template:
            raise ValueError(f"the hypothesis template needs {{}} for the label, got {template!r}")
        if (entailment := find_entailment(notes)) is None:
            raise ValueError(
                "zero-shot classification needs an NLI model, with a label for entailment; this "
                f"one has {', '.join(map(repr, notes.labels[:20])) or 'no labels'}"
            )
        denial = _find_label(notes, "contradict", "not_entail", "not entail", "non_entail")
        self._verdicts = [denial if denial is not None else 0 if entailment else -1, entailment]
        self._hypotheses = [template.replace("{}", label) for label in self.labels]
        self._are_rivals = not is_multi_label and len(self.labels) > 1

    def score(
        self, model: Model, texts: Iterable[str], batch_size: int | None = None
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Each text, with a score for each label."""
        groups = ((text, [(text, hypothesis) for hypothesis in self._hypotheses]) for text in texts)
        for text, results in model.map_groups(groups, batch_size):
            logits = np.stack(list(map(first_output, results)))[:, self._verdicts]
            yield text, softmax(logits[:, 1]) if self._are_rivals else softmax(logits)[:, 1]

    def rank(self, scores: np.ndarray) -> dict[str, Any]:
        order = np.argsort(-scores, kind="stable")
        return {"labels": [self.labels[i] for i in order], "scores": scores[order].tolist()}
