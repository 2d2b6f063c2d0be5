"""Token classification: a label for each token, as in named-entity recognition."""

from typing import Any

import numpy as np

from blockwright.program.notes import Notes
from blockwright.tasks.base import Task, TokenDecoder


class TokenClassificationTask(Task):
    name = "tokens"
    text_heads = ("ForTokenClassification",)
    has_label_names = True

    def answer(
        self, output: np.ndarray, notes: Notes, decode_token: TokenDecoder | None
    ) -> dict[str, Any]:
        if output.shape[1:] != (len(notes.labels),):
            return {}
        return {"labels": [notes.labels[index] for index in output.argmax(1)]}
