"""A causal language model: after each token, the logits of the next."""

from typing import Any

import numpy as np

from blockwright.program.notes import Notes
from blockwright.tasks.base import Task, TokenDecoder
from blockwright.tasks.measures import Measure, perplexity, share_equal, token_losses


class LanguageModelTask(Task):
    name = "next_token"
    architecture_table = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"
    auto_class = "AutoModelForCausalLM"
    truncation_side = "left"  # it goes on from the end of its text, so that is what must stay
    reads_running_text = True
    quality = Measure("perplexity", lambda losses, _: perplexity(losses), lower_is_better=True)
    demo_agreement = Measure(
        "same_next_token",
        share_equal,
        wording="same next token {value:.1%} of the time in {sentences} other sentences",
    )

    def answer(
        self, output: np.ndarray, notes: Notes, decode_token: TokenDecoder | None
    ) -> dict[str, Any]:
        if output.ndim != 2 or decode_token is None:
            return {}
        return {"next_token": decode_token(int(output[-1].argmax()))}

    def predict(self, output: np.ndarray) -> np.ndarray:
        return np.asarray(output.argmax(1))

    def quality_rows(self, output: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
        return token_losses(output, token_ids)
