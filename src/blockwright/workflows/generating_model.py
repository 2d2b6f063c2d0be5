"""Making a Hugging Face model that generates ready for tracing, and reading how it generates."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from blockwright.formats.generation_settings import GenerationSettings, unsupported_settings
from blockwright.interop import compat
from blockwright.program.stepping import DECODER_IDS
from blockwright.tasks.whisper_tokens import language_of

_EXAMPLE_TOKENS = 9
_CALIBRATED_TOKENS = 64


def read_settings(
    module: Any, tokenizer: Any, progress: Callable[[str], object]
) -> GenerationSettings:
    config = {
        key: getattr(module.config, key, None) for key in ("eos_token_id", "decoder_start_token_id")
    }
    saved = getattr(module, "generation_config", None)
    config |= {key: x for key, x in (saved.to_dict() if saved else {}).items() if x is not None}
    if names := unsupported_settings(config):
        progress(f"Its generation config's {' and '.join(names)} will not be followed.")
    try:
        settings = GenerationSettings.from_config(config)
    except (ValueError, TypeError) as error:
        raise ValueError(f"the model's generation config is unsound: {error}") from None
    template = getattr(tokenizer, "chat_template", None) or ""
    template = template.get("default", "") if isinstance(template, dict) else template
    tokens = {
        name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)
    }
    # transformers does not clean up after a BPE model, whatever its tokenizer says.
    cleans = tokenizer.is_fast and type(tokenizer.backend_tokenizer.model).__name__ != "BPE"
    return replace(
        settings,
        chat_template=template,
        special_tokens=tokens if template else {},
        clean_up_tokenization_spaces=bool(cleans and tokenizer.clean_up_tokenization_spaces),
    )


def add_speech_defaults(settings: GenerationSettings, config: Any) -> GenerationSettings:
    """The language and the task that a fine-tuned Whisper names, or else forces as tokens."""
    if not getattr(config, "is_multilingual", True):
        return replace(settings, lang_to_id={}, task_to_id={})
    language, task = getattr(config, "language", None), getattr(config, "task", None)
    if language is None and task is None:
        forced = [token for _, token in getattr(config, "forced_decoder_ids", None) or ()]
        language, task = (
            next((name for name, token in table.items() if token in forced), None)
            for table in (settings.lang_to_id, settings.task_to_id)
        )
    if language is not None:
        name = language_of(str(language).lower())
        language = TO_LANGUAGE_CODE.get(name, name)
        if f"<|{language}|>" not in settings.lang_to_id:
            raise ValueError(f"the model's generation config has the unknown language {name!r}")
    return replace(settings, default_language=language, default_task=task or settings.default_task)


def freeze_rotary_positions(module: nn.Module) -> int | None:
    """Some rescale their frequencies once a text passes a length, which is returned.

    That would change the keys that are already cached, and it cannot be traced.
    """
    limits = []
    layer: Any
    for layer in module.modules():
        if (kind := getattr(layer, "rope_type", None)) in ("dynamic", "longrope"):
            original = layer.config.rope_parameters.get("original_max_position_embeddings")
            limits.append(
                original
                if kind == "longrope" and original
                else layer.config.max_position_embeddings
            )
            layer.rope_type = "default"
    return min(limits, default=None)


class DecoderLogits(nn.Module):
    """An encoder-decoder, as a function from both sides' inputs to the decoder's logits."""

    def __init__(self, model: Any, settings: GenerationSettings) -> None:
        super().__init__()
        if settings.decoder_start_token_id is None:
            raise ValueError("the model's config has no decoder_start_token_id")
        self.model, self.config, self._start = model, model.config, settings.decoder_start_token_id

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        for tensor in inputs.values():
            compat.check_size(tensor.shape[0] == inputs[DECODER_IDS].shape[0])
        return {"logits": self.model(**inputs, use_cache=False).logits}

    def with_example_ids(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Of a length that the source does not have, or the tracer would take them to be alike."""
        first = next(iter(inputs.values()))
        length = _EXAMPLE_TOKENS + (first.shape[1] == _EXAMPLE_TOKENS)
        ids = torch.randint(
            self.config.vocab_size, (len(first), length), generator=torch.Generator()
        )
        return {**inputs, DECODER_IDS: ids.index_fill(1, torch.tensor(0), self._start)}

    def with_own_ids(
        self, items: Iterable[Mapping[str, Tensor]], most: int, longest: int
    ) -> list[dict[str, Tensor]]:
        """The first items, with what the model writes for each, which calibrates the decoder.

        They are made now, since export empties the model before it calibrates. `longest` is the
        most tokens that the decoder takes.
        """
        options = {
            "max_new_tokens": min(_CALIBRATED_TOKENS, longest // 2),
            "num_beams": 1,
            "return_dict_in_generate": True,
        }
        return [
            {**inputs, DECODER_IDS: self.model.generate(**inputs, **options).sequences}
            for inputs in islice(items, most)
        ]
