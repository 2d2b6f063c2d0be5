"""An encoder-decoder that writes a text for a text, as in translating or summarising."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from blockwright.program.notes import Notes
from blockwright.runtime.text import as_texts, is_text
from blockwright.tasks.base import Answer, RunOptions, Task
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.tasks.generator import Generator
from blockwright.tasks.measures import Measure
from blockwright.tasks.model import Model
from blockwright.tasks.pipeline import Pipeline
from blockwright.tasks.word_errors import WORD_ERROR_RATE

_TARGET_COLUMNS = "target", "reference", "translation", "summary", "output"
_AT_ONCE = 32

SAME_TEXT = Measure("same text", lambda a, b: np.equal(np.array(a, object), b), is_share=True)


def _as_source(model: Model, item: Any) -> list[int]:
    """With the default prompt, such as T5's "summarize: ", and cut at the length limit."""
    if not is_text(item) or len(as_texts(item)) != 1:
        raise ValueError("this model takes one text for each record")
    return list(model.tokenizer.encode(as_texts(item)[0])[0].tolist())


class TextToTextTask(Task):
    name = "text_to_text"
    architecture_table = "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"
    generates = takes_prompts = True
    has_batch_axis = False
    run_options = ("max_new_tokens",)
    quality = agreement = WORD_ERROR_RATE, SAME_TEXT

    def matches_config(self, config: Any) -> bool:
        return bool(config.is_encoder_decoder)

    def answer_items(
        self, model: Model, items: Iterable[Any], options: RunOptions
    ) -> Iterator[Answer]:
        generator, sources = Generator(model), (_as_source(model, item) for item in items)
        limit = {"max_new_tokens": options.max_new_tokens} if options.max_new_tokens else {}
        is_more = True
        while is_more:
            batch: list[list[int]] = []
            try:
                batch.extend(islice(sources, _AT_ONCE))
            finally:  # the results before a bad record still come
                for result in generator.generate_batch(batch, **limit):
                    yield Answer(
                        {"generated_text": result.text, "finish_reason": result.finish_reason}, {}
                    )
            is_more = len(batch) == _AT_ONCE

    def make_pipeline(self, model: Model) -> Pipeline:
        return Generator(model)

    def make_dataset(self, items: Sequence[Any], labels: Any = None) -> Dataset:
        def predict(model: Model) -> list[str]:
            return list(map(self.summarize, self.answer_items(model, items, RunOptions())))

        return Dataset(
            items, predict, () if labels is None else self.quality, self.agreement, labels
        )

    def read_dataset(self, path: Path, notes: Notes, options: DataOptions) -> Dataset:
        table = options.open_table(path)
        texts = table.extract_texts(wants_labels=options.wants_labels, label_names=_TARGET_COLUMNS)
        texts = options.choose_texts(texts)
        targets = [str(cell) for cell, *_ in texts.labels or ()]
        return self.make_dataset(texts.texts, targets or None).with_table(texts)
