"""How a model is meant to generate: its generation config, its chat template and its prompts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, get_type_hints

_TOKEN_LISTS = "eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"
# They change the tokens, and nothing here follows them. Each is given with what means "off".
_UNSUPPORTED: dict[str, Any] = {
    "bad_words_ids": None,
    "sequence_bias": None,
    "penalty_alpha": None,
    "exponential_decay_length_penalty": None,
    "min_p": None,
    "num_beam_groups": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "stop_strings": None,
    "guidance_scale": 1,
}


def _has_type(value: Any, hint: Any) -> bool:
    if hint == tuple[int, ...]:
        return isinstance(value, tuple) and all(_has_type(item, int) for item in value)
    if element := {dict[str, int]: int, dict[str, str]: str}.get(hint):
        return isinstance(value, dict) and all(_has_type(x, element) for x in value.values())
    if hint is float:
        return type(value) in (int, float) and math.isfinite(value)
    return isinstance(value, hint) and (type(value) is not int or 0 <= value < 2**31)


@dataclass(frozen=True)
class GenerationSettings:
    """The names are those of transformers' `GenerationConfig`, as far as it has them."""

    eos_token_id: tuple[int, ...] = ()
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    # Whisper's
    lang_to_id: dict[str, int] = field(default_factory=dict)
    task_to_id: dict[str, int] = field(default_factory=dict)
    no_timestamps_token_id: int | None = None
    max_initial_timestamp_index: int | None = None
    default_language: str | None = None
    default_task: str = "transcribe"
    # The tokenizer's
    clean_up_tokenization_spaces: bool = False
    chat_template: str = ""
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The variables that the template gets, such as `bos_token`."""
    obstacle: str = ""
    """Why the file cannot generate, if it cannot."""

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(type(self)).items():
            if not _has_type(value := getattr(self, name), hint):
                raise ValueError(f"its {name} cannot be {value!r:.40}")

    @classmethod
    def from_note(cls, note: Mapping[str, Any]) -> "GenerationSettings":
        given: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in note.items()}
        return cls(**given)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "GenerationSettings":
        known = {field.name for field in fields(cls)}
        given = {key: value for key, value in config.items() if key in known and value is not None}
        return cls.from_note(
            given | {key: [given[key]] for key in _TOKEN_LISTS if type(given.get(key)) is int}
        )


def unsupported_settings(config: Mapping[str, Any]) -> list[str]:
    return [key for key, off in _UNSUPPORTED.items() if config.get(key) and config[key] != off]
