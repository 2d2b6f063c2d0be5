"""What every task defines. The commands read these members, and never ask which task they have."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blockwright.formats.texts import Texts
from blockwright.program.notes import Notes
from blockwright.tasks.measures import Measure

TokenDecoder = Callable[[int], str]


class Task:
    """A subclass overrides what differs from these defaults. "The output" is the model's first."""

    name: str
    """As a `.bwx` file stores it, so it never changes."""

    # Recognising it in a Hugging Face model

    text_heads: tuple[str, ...] = ()
    image_heads: tuple[str, ...] = ()
    """These two list how the names of its architectures end, for models of texts and of images."""
    architecture_table: str | None = None
    """A table in transformers' `modeling_auto`, for architectures that have no common ending."""
    auto_class: str | None = None
    """The transformers class that loads its text models. Without one, `prune` refuses them."""

    def matches_config(self, config: Any) -> bool:
        """Tells apart the tasks that share an architecture."""
        return True

    # Inputs

    truncation_side: str | None = None
    """The side on which a text that is too long loses tokens, whatever its tokenizer says."""
    reads_running_text = False
    """Whether pruning joins a file's texts and cuts them into windows."""

    def select_texts(self, records: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
        """The texts or pairs that the model reads, from those of a file's records."""
        return records

    # Results

    pools_tokens = False
    """Whether the output is made from an encoder's states, as sentence-transformers does."""
    has_label_names = False
    """Whether the output's last axis has an entry for each of the model's labels."""
    has_batch_axis = True
    """Whether the output is known to have a row for each item."""
    has_score = False
    """Whether its answer has a `score`, which a saved activation then makes of a logit."""

    def answer(
        self, output: np.ndarray, notes: Notes, decode_token: TokenDecoder | None
    ) -> dict[str, Any]:
        """What one item's output means. It is empty for an output of an unexpected shape."""
        return {}

    # Data files

    has_label_columns = False
    """Whether `quality` needs labels from the file."""

    def read_labels(self, texts: Texts, label_names: Sequence[str]) -> np.ndarray:
        """A row for each text, from its cells in the columns of labels."""
        raise NotImplementedError

    # Quality

    quality: Measure | None = None
    """Of `quality_rows` against the labels, if it has any."""
    agreement: tuple[Measure, ...] = ()
    """Of a pruned model's `quality_rows` against the dense model's."""
    demo_agreement: Measure | None = None
    """The demo's one figure, of what the two models `predict`."""
    distillation: str | None = None
    """The `kind` of `distillation_loss` with which a pruned model recovers."""

    def predict(self, output: np.ndarray) -> np.ndarray:
        """What a text's output decides. `output` has one row, or one for each of its tokens."""
        return output

    def quality_rows(self, output: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
        """What is kept of a text's output. The measures get all texts' rows, concatenated."""
        return self.predict(output)


class OtherTask(Task):
    """Any model of which nothing more is known, such as all that `bw.export` writes."""

    name = "other"
    has_batch_axis = False
