"""What a `.bwx` file says of its model, beside the graph."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

SCORE_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "sigmoid": lambda logit: math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit))),
    "tanh": math.tanh,
}


@dataclass(frozen=True)
class Notes:
    """What is known of the model. Each field is a `note` line of the program's text."""

    model: str = ""
    task: str = "other"
    """What the first output stands for: the name of one of `tasks.TASKS`."""
    labels: tuple[str, ...] = ()
    batches: bool = False
    """Every input and output has a row for each item, which the other rows do not affect."""
    padding: Mapping[str, int] = field(default_factory=dict)
    """What the second axis of each input can be filled out with, if that changes no result."""
    commit: str = ""
    """Of the model on the hub."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """By name, what the model wants in front of each kind of text."""
    prompt_name: str = ""
    """Which of them every text gets, if any."""
    splits_special_tokens: bool = False
    """A special token's name in a text is ordinary text. A `tokenizer.json` cannot say so."""
    similarity: str = ""
    """How embeddings are meant to be compared, in sentence-transformers' words."""
    score_activation: str = ""
    """The name of the one of `SCORE_ACTIVATIONS` that makes a score of a logit, if any does."""
