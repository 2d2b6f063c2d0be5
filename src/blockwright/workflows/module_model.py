"""A PyTorch module as the model of its task, so that it is scored just as a program is."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from blockwright.runtime.text import POOLING_MASK, Tokenizer, as_texts
from blockwright.tasks.model import Model, Outputs
from blockwright.workflows.batches import group_into_batches
from blockwright.workflows.image_model import ImageModel
from blockwright.workflows.stored_tokenizer import store_tokenizer
from blockwright.workflows.text_model import Batch, TextModel

_BATCH_TOKENS = 512
_SORTED_TOGETHER = 1024


class ModuleModel(Model):
    def __init__(self, source: TextModel | ImageModel, module: nn.Module) -> None:
        """`module` is the source's own, or a pruned copy of it."""
        self._source, self._module, self.notes = source, module, source.notes

    @property
    def _text_model(self) -> TextModel:
        assert isinstance(self._source, TextModel)
        return self._source

    @cached_property
    def _input_names(self) -> list[str]:
        return list(self._text_model.tokenize(["a"]))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if (stored := store_tokenizer(self._text_model, self.notes, self._input_names)) is None:
            raise ValueError("this task needs offsets, which a tokenizer in Python does not give")
        return Tokenizer(stored, self._input_names, self.notes)

    @property
    def max_tokens(self) -> int:
        return self._source.max_tokens

    @property
    def start_ids(self) -> list[int]:
        tokenizer = self._text_model.tokenizer
        first: list[int] = tokenizer("")["input_ids"][:1]
        return first if first == [tokenizer.bos_token_id] else []

    def plain_ids(self, text: str) -> list[int]:
        encoded = self._text_model.tokenizer(text, add_special_tokens=False, verbose=False)
        return list(encoded["input_ids"])

    def _tokenize(self, source: TextModel, item: Any) -> dict[str, list[int]]:
        if isinstance(item, Mapping):
            return {name: item[name].tolist() for name in self._input_names}
        encoded = source.tokenize(*([text] for text in as_texts(item)))
        return {name: rows[0] for name, rows in encoded.items()}

    @torch.no_grad()
    def _run(self, source: TextModel | ImageModel, batch: Batch) -> list[Outputs]:
        result = self._module(**batch)
        if isinstance(source, TextModel) and source.task.pools_tokens:
            pooled = source.add_pooling_mask(batch).get(POOLING_MASK, batch["attention_mask"])
            result = {"embedding": source.head(result[0], pooled)}
        arrays = {name: x.numpy() for name, x in result.items() if isinstance(x, Tensor)}
        count = len(next(iter(batch.values())))
        return [{name: array[row] for name, array in arrays.items()} for row in range(count)]

    def _map_texts(self, source: TextModel, items: list[Any]) -> Iterator[Outputs]:
        """Each result is given as soon as those before it are, since logits can be large."""
        rows = [self._tokenize(source, item) for item in items]
        lengths, given = [len(row["input_ids"]) for row in rows], 0
        done: dict[int, Outputs] = {}
        order = sorted(range(len(rows)), key=lengths.__getitem__)
        for indices in group_into_batches(order, lengths, _BATCH_TOKENS):
            results = self._run(source, source.make_batch([rows[index] for index in indices]))
            for index, outputs in zip(indices, results, strict=True):
                done[index] = {
                    k: x[: lengths[index]] if x.ndim > 1 else x for k, x in outputs.items()
                }
            while given in done:
                yield done.pop(given)
                given += 1

    def map(
        self, items: Iterable[Any], *, prompt: str | None = None, batch_size: int | None = None
    ) -> Iterator[Outputs]:
        source, stream = self._source, iter(items)
        if isinstance(source, ImageModel):
            while pictures := list(islice(stream, max(_BATCH_TOKENS // source.max_tokens, 1))):
                yield from self._run(source, source.make_batch(pictures))
            return
        if prompt is not None:
            source = source.with_prompt(prompt)
        while chunk := list(islice(stream, _SORTED_TOGETHER)):
            yield from self._map_texts(source, chunk)
