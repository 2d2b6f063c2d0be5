"""A causal language model: after each token, the logits of the next."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.formats.texts import Texts
from blockwright.program.notes import Notes
from blockwright.tasks.base import Task, TokenDecoder
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.tasks.generator import Generator
from blockwright.tasks.measures import Measure, are_equal, perplexity, ratio, token_losses
from blockwright.tasks.model import Model, first_output
from blockwright.tasks.pipeline import Pipeline

_MOST_CHARACTERS = 50_000_000
_CHARACTERS_AT_ONCE = 1 << 19  # a tokenizer takes 200 bytes for each
_SPACE_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")


def _split_running_text(text: str) -> Iterator[str]:
    """If possible before a space between two words, where tokens end anyway."""
    start = 0
    while start < len(text):
        end = start + _CHARACTERS_AT_ONCE
        if space := _SPACE_BETWEEN_WORDS.search(text, end, end + _CHARACTERS_AT_ONCE):
            end = space.start()
        yield text[start:end]
        start = end


def cut_windows(texts: Texts, model: Model, length: int) -> Iterator[list[int]]:
    """The texts end to end, in windows that do not overlap. A plain file's lines are one text."""
    gap = "\n" if texts.is_plain else model.notes.end_token or "\n"
    joined = gap.join(" ".join(parts) for parts in texts.texts)[:_MOST_CHARACTERS]
    ids = chain.from_iterable(map(model.plain_ids, _split_running_text(joined)))
    start = model.start_ids
    while window := list(islice(ids, max(length - len(start), 1))):
        if len(start + window) > 1:
            yield start + window


class _ScoredWindow(NamedTuple):
    token_ids: np.ndarray
    loss: float
    """The sum over all its tokens but the first."""
    likeliest: np.ndarray


def _score_windows(model: Model, windows: Iterable[Sequence[int]]) -> list[_ScoredWindow]:
    def as_group(ids: np.ndarray) -> tuple[np.ndarray, list[dict[str, np.ndarray]]]:
        masks = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return ids, [{"input_ids": ids, **masks}]

    scored = []
    for ids, (outputs,) in model.map_groups(map(as_group, map(np.array, windows))):
        logits = first_output(outputs)
        scored.append(_ScoredWindow(ids, token_losses(logits, ids).sum(), logits.argmax(1)))
    return scored


def _sum_losses(windows: Sequence[_ScoredWindow], _: None) -> np.ndarray:
    return np.array([(window.loss, len(window.token_ids) - 1) for window in windows])


def _count_same(ours: Sequence[_ScoredWindow], theirs: Sequence[_ScoredWindow]) -> np.ndarray:
    pairs = list(zip(ours, theirs, strict=False))
    if len(ours) != len(theirs) or not all(np.array_equal(a[0], b[0]) for a, b in pairs):
        raise ValueError("their tokenizers or their length limits differ")
    return np.array([((a.likeliest == b.likeliest).sum(), len(a.likeliest)) for a, b in pairs])


class LanguageModelTask(Task):
    name = "next_token"
    architecture_table = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"
    auto_class = "AutoModelForCausalLM"
    truncation_side = "left"  # it goes on from the end of its text, so that is what must stay
    reads_running_text = generates = True
    quality = (Measure("perplexity", _sum_losses, perplexity, lower_is_better=True),)
    agreement = (Measure("same next token", _count_same, ratio, is_share=True),)
    demo_agreement = Measure(
        "same_next_token",
        are_equal,
        wording="same next token {value:.1%} of the time in {sentences} other sentences",
    )

    def answer(
        self, output: np.ndarray, notes: Notes, decode_token: TokenDecoder | None
    ) -> dict[str, Any]:
        if output.ndim != 2 or decode_token is None:
            return {}
        return {"next_token": decode_token(int(output[-1].argmax()))}

    def make_pipeline(self, model: Model) -> Pipeline:
        return Generator(model)

    def predict(self, output: np.ndarray) -> np.ndarray:
        return np.asarray(output.argmax(1))

    def _of_windows(self, items: Sequence[Any], predict: Callable[[Model], Any]) -> Dataset:
        return Dataset(items, predict, self.quality, self.agreement, noun="windows")

    def make_dataset(self, items: Sequence[Any], labels: Any = None) -> Dataset:
        """Each item is a window's token ids."""
        return self._of_windows(items, lambda model: _score_windows(model, items))

    def read_dataset(self, path: Path, notes: Notes, options: DataOptions) -> Dataset:
        texts = options.open_table(path).extract_texts(wants_labels=False)

        def predict(model: Model) -> list[_ScoredWindow]:
            windows = cut_windows(texts, model, min(options.window, model.max_tokens))
            if not (scored := _score_windows(model, islice(windows, options.limit))):
                raise FormatError(f"{path} is empty: its text makes too few tokens")
            return scored

        return self._of_windows(texts.texts, predict).with_table(texts)
