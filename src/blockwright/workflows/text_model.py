"""A Hugging Face text model with its tokenizer and its task, as every command reads it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor, nn

from blockwright.formats.sentence_setup import SentenceSetup, read_sentence_setup
from blockwright.nn.hf.loading import ModelLoader, architecture_of, find_task
from blockwright.program.notes import Notes
from blockwright.runtime.text import POOLING_MASK
from blockwright.runtime.truncation import Truncation, keep_enough
from blockwright.tasks import EMBEDDING, Task
from blockwright.tasks.model_notes import make_notes
from blockwright.workflows.sentences import EmbeddingHead

Batch = dict[str, Tensor]

_PRUNING_MAX_TOKENS = 128
_LONGEST = 1 << 20


@dataclass(frozen=True)
class TextModel:
    loader: ModelLoader
    module: nn.Module
    task: Task
    sentence_setup: SentenceSetup
    head: EmbeddingHead
    tokenizer: Any
    saved_tokenizer: Any
    """A copy that is never called, since a tokenizer saves the settings of its last call."""
    length_limit: int
    """The most tokens of a text that the model reads, by its saved settings."""
    max_tokens: int
    """The most that are read here."""

    @property
    def notes(self) -> Notes:
        return replace(
            make_notes(self.loader, self.task, self.module.config, self.sentence_setup),
            splits_special_tokens=bool(self.tokenizer.split_special_tokens),
            end_token=(self.tokenizer.eos_token or "") * self.task.reads_running_text,
        )

    @property
    def prompt(self) -> str:
        return self.sentence_setup.prompts.get(self.sentence_setup.prompt_name, "")

    @property
    def has_pooling_mask(self) -> bool:
        """Whether a prompt may have to be left out of the pooling."""
        setup = self.sentence_setup
        return self.task.pools_tokens and bool(setup.prompts) and not setup.pooling.includes_prompt

    def with_prompt(self, prompt: str) -> "TextModel":
        """With this one in place of its default."""
        setup = replace(self.sentence_setup, prompts={"": prompt}, prompt_name="")
        return replace(self, sentence_setup=setup)

    def _count_tokens(self, text: str) -> int:
        return len(self.tokenizer(text, verbose=False)["input_ids"])

    def tokenize(self, texts: Sequence[str], *seconds: Sequence[str], **options: Any) -> Any:
        """The tokenizer's result for texts or pairs, with the prompt, and cut at `max_tokens`."""
        cut = Truncation(self.max_tokens, self.tokenizer.truncation_side)
        columns = [self.prompt + text for text in texts], *seconds
        return self.tokenizer(
            *(
                [keep_enough(text, cut, self._count_tokens) for text in column]
                for column in columns
            ),
            truncation=True,
            max_length=self.max_tokens,
            return_attention_mask=True,
            **options,
        )

    def encode(self, texts: Sequence[str], *seconds: Sequence[str]) -> Batch:
        options = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
        return dict(self.tokenize(texts, *seconds, **options))

    def encode_batches(self, texts: Sequence[str], size: int) -> list[Batch]:
        """The texts in batches of similar length, which need little padding."""
        ordered = sorted(texts, key=len)
        return [self.encode(ordered[at : at + size]) for at in range(0, len(ordered), size)]

    def add_pooling_mask(self, batch: Batch) -> Batch:
        """The batch as the exported program takes it."""
        if not self.has_pooling_mask:
            return batch
        mask = batch["attention_mask"].clone()
        if self.prompt:
            (ids,) = self.tokenize([""])["input_ids"]
            mask[:, : len(ids) - (ids[-1] in self.tokenizer.all_special_ids)] = 0
        return batch | {POOLING_MASK: mask}

    def make_batch(self, rows: Sequence[Mapping[str, list[int]]]) -> Batch:
        """From texts' tokens, which are padded."""
        longest = max(len(row["input_ids"]) for row in rows)
        fills = dict.fromkeys(rows[0], 0) | {"input_ids": self.tokenizer.pad_token_id}
        return {
            name: torch.tensor([row[name] + [fill] * (longest - len(row[name])) for row in rows])
            for name, fill in fills.items()
        }

    def save_settings(self, folder: Path) -> None:
        """Write all that the model's folder holds, but for the weights of `module`."""
        config: Any = self.module.config
        config.save_pretrained(folder)
        self.saved_tokenizer.save_pretrained(folder)
        self.sentence_setup.copy_to(folder)


def _find_length_limits(module: Any, tokenizer: Any, saved: int | None) -> tuple[int, int]:
    """The tokens that the model reads by default, and the most that may be asked for."""
    positions = getattr(module.config, "max_position_embeddings", None) or _LONGEST
    has_table = any(
        isinstance(layer, nn.Embedding) and 0 <= layer.num_embeddings - positions <= 2
        for layer in module.modules()
    )
    table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    # RoBERTa and its relatives number their positions from after the padding's.
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1
    usual = int(min(n for n in (tokenizer.model_max_length, positions, _LONGEST) if n > 0))
    limit = min(saved, positions if has_table else _LONGEST) if saved else usual
    return limit, max(limit, usual)


def _lower_case(tokenizer: Any) -> None:
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise ValueError("do_lower_case is not supported with a tokenizer written in Python")
    steps = [tokenizers.normalizers.Lowercase(), *filter(None, [backend.normalizer])]
    backend.normalizer = tokenizers.normalizers.Sequence(steps)


def make_text_model(
    loader: ModelLoader,
    module: Any,
    task: Task,
    setup: SentenceSetup,
    max_tokens: int | None,
    default_max_tokens: int = _LONGEST,
) -> TextModel:
    """Add the tokenizer, with the saved settings applied to it."""
    saved = loader.load_tokenizer(module.config, setup.tokenizer_options)
    tokenizer = copy.deepcopy(saved)
    tokenizer.truncation_side = task.truncation_side or saved.truncation_side
    if setup.lowers_case:
        _lower_case(tokenizer)
    limit, most = _find_length_limits(module, tokenizer, setup.max_length)
    least = tokenizer.num_special_tokens_to_add(pair=True) + 2
    if max_tokens is not None and not least <= max_tokens <= most:
        raise ValueError(f"--max-length must be from {least} to {most} here, got {max_tokens}")
    max_tokens = max_tokens or min(limit, default_max_tokens)
    with loader.explain_errors():
        head = EmbeddingHead(setup.pooling)
    return TextModel(loader, module, task, setup, head, tokenizer, saved, limit, max_tokens)


def find_model_task(architecture: str, config: Any, setup: SentenceSetup) -> Task | None:
    """By the sentence-transformers modules if it has them, and else by its architecture."""
    task = EMBEDDING if setup.is_embedder else find_task(architecture, config)
    return task or (EMBEDDING if setup.files else None)


def find_text_task(config: Any, setup: SentenceSetup) -> Task | None:
    """None unless it is a text model that its task's `auto_class` loads."""
    architecture = architecture_of(config)
    task = find_model_task(architecture, config, setup)
    # Taking only the encoder of these would throw away what they were trained for.
    other_heads = "Classification", "QuestionAnswering", "MultipleChoice"
    if task is None and not architecture.endswith(other_heads):
        task = EMBEDDING
    if task is None or not task.auto_class or architecture.endswith(task.image_heads):
        return None
    is_encoder = hasattr(config, "vocab_size") and not config.is_encoder_decoder
    return None if task is EMBEDDING and not is_encoder else task


def unsupported_error(loader: ModelLoader, config: Any, needed: str) -> ValueError:
    kind = architecture_of(config) or config.model_type
    return ValueError(f"model {loader.name!r} is a {kind}; {needed} is needed")


def load_text_model(loader: ModelLoader, max_tokens: int | None = None) -> TextModel:
    """A dense model in fp32, of a task that can be pruned."""
    setup, config = read_sentence_setup(loader), loader.load_config()
    if (task := find_text_task(config, setup)) is None:
        needed = "a text classifier, a text encoder or a causal language model"
        raise unsupported_error(loader, config, needed)
    module = loader.load_dense(getattr(transformers, str(task.auto_class)))
    return make_text_model(loader, module, task, setup, max_tokens, _PRUNING_MAX_TOKENS)
