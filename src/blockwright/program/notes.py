"""What a `.bwx` file says of its model, beside the graph."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from blockwright.formats.generation_settings import GenerationSettings
from blockwright.formats.preprocessing import Preprocessing

SCORE_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "sigmoid": lambda logit: math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit))),
    "tanh": math.tanh,
}
MASK = "attention_mask"
FIRST_STAGE = "first_stage"
"""The entry that holds a cascade's small model."""
_DEFAULT_PROMPT = "default"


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
    pools_prompt: bool = True
    """Whether a prompt's tokens count in an embedding."""
    end_token: str = ""
    """What a language model expects between two documents."""
    preprocessing: Preprocessing | None = None
    """What makes a picture into the one input."""
    generation: GenerationSettings | None = None
    """How a model that generates is meant to choose its tokens."""
    defers_below: float = 0.0
    """In a cascade, the main graph answers where `FIRST_STAGE` has less confidence than this."""
    defers_shorter_than: int = 0
    """In a cascade by length, the main graph answers the rows that have fewer tokens than this."""

    @property
    def is_cascade(self) -> bool:
        return self.defers_below > 0 or self.defers_shorter_than > 0

    def choose_prompt(self, name: str | None, text: str | None = None) -> str | None:
        """The text, or else the prompt of that name. None stands for the default."""
        if text is not None and not isinstance(text, str):
            raise TypeError(f"prompt must be a text, got {type(text).__name__}")
        if text is None and name is not None and name not in self.prompts:
            known = ", ".join(map(repr, self.prompts)) or "none"
            raise ValueError(f"this model has no prompt called {name!r}; it has {known}")
        return self.prompts[name] if text is None and name is not None else text


def parse_prompts(given: Iterable[str]) -> tuple[dict[str, str], str | None]:
    """From flags that are `NAME=TEXT` or a bare text: the prompts, and any new default's name."""
    prompts = {}
    for flag in given:
        named = re.fullmatch(r"([A-Za-z_][\w-]*)=(.*)", flag, re.DOTALL)
        name, text = named.groups() if named else (_DEFAULT_PROMPT, flag)
        if name in prompts:
            raise ValueError(
                f"--prompt gives {name!r} twice; name each, as in --prompt 'query=query: '"
            )
        prompts[name] = text
    return prompts, _DEFAULT_PROMPT if _DEFAULT_PROMPT in prompts else None
