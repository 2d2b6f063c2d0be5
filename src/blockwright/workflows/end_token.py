"""BART's classifier, in a form that can be traced."""

from typing import Any

import torch
from torch import Tensor, nn


def reads_end_token(config: Any, architecture: str) -> bool:
    is_like_bart = config.model_type in ("bart", "mbart", "mvp", "plbart")
    return is_like_bart and architecture.endswith("ForSequenceClassification")


class EndTokenClassifier(nn.Module):
    """It classifies the last end token's state, which transformers picks by a boolean index."""

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.model, self.classification_head = classifier.model, classifier.classification_head
        self.config = classifier.config

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        hidden = self.model(input_ids, attention_mask=attention_mask, use_cache=False)[0]
        places = torch.arange(1, input_ids.shape[1] + 1) * (input_ids == self.config.eos_token_id)
        is_last = (places == places.amax(1, keepdim=True)) & (attention_mask != 0)
        return {"logits": self.classification_head((hidden * is_last[..., None]).sum(1))}
