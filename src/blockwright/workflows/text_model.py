"""A Hugging Face text model with its tokenizer and its task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from blockwright.nn.hf.loading import ModelLoader, architecture_of, find_task
from blockwright.tasks import EMBEDDING, Task
from blockwright.workflows.sentences import SentenceSetup, read_sentence_setup

Batch = dict[str, Tensor]

_DEFAULT_MAX_TOKENS = 128
_LONGEST = 1 << 20


def encode_texts(tokenizer: Any, texts: Sequence[str], max_tokens: int) -> Batch:
    settings = {"padding": True, "truncation": True, "return_attention_mask": True}
    return dict(tokenizer(list(texts), max_length=max_tokens, return_tensors="pt", **settings))


@dataclass(frozen=True)
class TextModel:
    module: nn.Module
    tokenizer: Any
    task: Task
    max_tokens: int
    sentence_setup: SentenceSetup
    """How an embedding is made from the tokens' states."""

    def encode(self, texts: Sequence[str]) -> Batch:
        return encode_texts(self.tokenizer, texts, self.max_tokens)

    def encode_batches(self, texts: Sequence[str], size: int) -> list[Batch]:
        """The texts in batches of similar length, which need little padding."""
        ordered = sorted(texts, key=len)
        return [self.encode(ordered[at : at + size]) for at in range(0, len(ordered), size)]

    @torch.no_grad()
    def run_batch(self, module: nn.Module, batch: Batch) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each text's output and token ids, without padding, as the task's methods take them.

        `module` is this model's, or a pruned copy of it.
        """
        result, mask = module(**batch), batch["attention_mask"].bool()
        pools = self.task.pools_tokens
        outputs = self.sentence_setup.embed(result[0], mask) if pools else result.logits
        texts = zip(outputs.numpy(), batch["input_ids"].numpy(), mask.sum(1).tolist(), strict=True)
        for output, token_ids, length in texts:
            yield output[:length] if output.ndim == 2 else output[None], token_ids[:length]


def find_length_limit(module: Any, tokenizer: Any, asked: int | None) -> int:
    """The most tokens that the model takes. Raises if `asked` is more, or too few."""
    positions = getattr(module.config, "max_position_embeddings", None) or _LONGEST
    table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    # RoBERTa and its relatives number their positions from after the padding's.
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1
    most = int(min(n for n in (tokenizer.model_max_length, positions, _LONGEST) if n > 0))
    least = tokenizer.num_special_tokens_to_add(pair=True) + 2
    if asked is not None and not least <= asked <= most:
        raise ValueError(f"--max-length must be from {least} to {most} here, got {asked}")
    return most


def _find_text_task(name: str, config: Any) -> Task:
    architecture = architecture_of(config)
    task = find_task(architecture, config)
    if task and task.auto_class and not architecture.endswith(task.image_heads):
        return task
    # Taking only the encoder of these would throw away what they were trained for.
    other_heads = "Classification", "QuestionAnswering", "MultipleChoice"
    has_head = task is not None or architecture.endswith(other_heads)
    if config.is_encoder_decoder or has_head or not hasattr(config, "vocab_size"):
        raise ValueError(
            f"model {name!r} is a {architecture or config.model_type}; "
            "a text classifier, a text encoder or a causal language model is needed"
        )
    return EMBEDDING


def load_text_model(name: str, max_tokens: int | None = None) -> TextModel:
    """A dense model in fp32, of a task that can be pruned."""
    loader = ModelLoader(name)
    task = _find_text_task(name, loader.load_config())
    module = loader.load_dense(getattr(transformers, str(task.auto_class)))
    tokenizer = loader.load_tokenizer(module.config)
    most = find_length_limit(module, tokenizer, max_tokens)
    setup = read_sentence_setup(loader) if task.pools_tokens else SentenceSetup()
    return TextModel(module, tokenizer, task, max_tokens or min(most, _DEFAULT_MAX_TOKENS), setup)
