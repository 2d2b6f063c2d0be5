"""Describing one of transformers' own models as data, and building it again from that."""

import json
import sys
from types import ModuleType
from typing import Any

import torch
from torch import nn

from blockwright.core.errors import FormatError
from blockwright.core.extras import require
from blockwright.interop.compat import attention_implementation

_BUILT_IN = "transformers.models."
# Any other value may name a repository of kernels, which transformers would fetch and import.
PLAIN_ATTENTION = ("eager", "sdpa")
_KEYS_THAT_NAME_CODE = ("auto_map", "custom_pipelines", "trust_remote_code")
_ENDINGS_THAT_NAME_CODE = tuple(
    f"{part}_implementation{end}" for part in ("attn", "experts") for end in ("", "_internal")
)
_FLOATS = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
}


def describe(model: Any) -> dict[str, Any] | None:
    """What `rebuild` needs, or None if `model` is not one of transformers' own."""
    if not type(model).__module__.startswith(_BUILT_IN):
        return None
    transformers = sys.modules["transformers"]
    if not isinstance(model, transformers.PreTrainedModel):
        return None
    generation = getattr(model, "generation_config", None)
    attention = attention_implementation(model.config)
    stored = model.state_dict()
    return {
        "version": transformers.__version__,
        "model_class": type(model).__name__,
        "config_class": type(model.config).__name__,
        "config": _as_data(model.config),
        "generation_config": None if generation is None else _as_data(generation),
        "attention": attention if attention in PLAIN_ATTENTION else None,
        "buffer_dtypes": {
            name: str(buffer.dtype).removeprefix("torch.")
            for name, buffer in model.named_buffers()
            if name not in stored and buffer.dtype in _FLOATS.values()
        },
    }


def rebuild(description: dict[str, Any] | None) -> nn.Module:
    """The dense model in eval mode, with real buffers and its parameters on the meta device."""
    if description is None:
        raise FormatError(
            "it does not hold one of transformers' built-in architectures; "
            "build the model yourself and pass it as load(path, model=...)"
        )
    purpose = "loading a transformers model"
    transformers = require("transformers", extra="hf", purpose=purpose)
    accelerate = require("accelerate", extra="hf", purpose=purpose)
    try:
        model_class = _find_built_in(transformers, description["model_class"], "PreTrainedModel")
        config_class = _find_built_in(transformers, description["config_class"], "PreTrainedConfig")
        attention = description["attention"]
        config = config_class.from_dict(
            _drop_code_settings(description["config"]),
            attn_implementation=attention if attention in PLAIN_ATTENTION else None,
        )
        # Buffers that are not stored, such as rotary frequencies, are computed here.
        with accelerate.init_empty_weights(include_buffers=False):
            model: nn.Module = model_class(config)
        if (generation := description["generation_config"]) is not None:
            settings = _drop_code_settings(generation)
            model.generation_config = transformers.GenerationConfig.from_dict(settings)
        for name, buffer in model.named_buffers():
            if dtype := description["buffer_dtypes"].get(name):
                buffer.data = buffer.to(_FLOATS[dtype])
    except (FormatError, ImportError):
        raise
    except Exception as error:  # a bad config can make a constructor raise anything
        raise FormatError(
            f"transformers {transformers.__version__} cannot build a model from its config "
            f"({type(error).__name__}: {error})"
        ) from error
    return model.eval()


def _as_data(config: Any) -> Any:
    # Not to_json_string, whose encoding of infinities only transformers' file reader undoes.
    return json.loads(json.dumps(config, default=_as_dict))


def _as_dict(config: Any) -> Any:
    if not hasattr(config, "to_dict"):
        raise TypeError(f"a model's config must hold only JSON data, but it holds {config!r}")
    return config.to_dict()


def _find_built_in(transformers: ModuleType, name: object, base: str) -> Any:
    # transformers imports lazily, and its classes are the only names that start with a capital.
    is_class_name = isinstance(name, str) and name.isidentifier() and name[0].isupper()
    cls = getattr(transformers, str(name), None) if is_class_name else None
    if not (
        isinstance(cls, type)
        and issubclass(cls, getattr(transformers, base))
        and cls.__module__.startswith(_BUILT_IN)
    ):
        raise FormatError(
            f"{name!r} is not a {base} built into transformers {transformers.__version__}; "
            "upgrade transformers, or build the model yourself and pass it as model="
        )
    return cls


def _drop_code_settings(config: Any) -> Any:
    """`config` without the settings that make transformers fetch or import something."""
    if isinstance(config, list):
        return [_drop_code_settings(element) for element in config]
    if not isinstance(config, dict):
        return config
    names_backbone = isinstance(config.get("backbone"), str) and not config.get("backbone_config")
    if names_backbone or str(config.get("model_type")).startswith("timm"):
        raise FormatError(
            "its config names a model outside transformers; "
            "build the model yourself and pass it as model="
        )
    return {
        key: _drop_code_settings(value)
        for key, value in config.items()
        if key not in _KEYS_THAT_NAME_CODE and not key.endswith(_ENDINGS_THAT_NAME_CODE)
    }
