"""What a sentence-transformers model does after its encoder: pooling, and any further modules."""

import json
import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from blockwright.nn.hf.loading import ModelLoader

_POOLING_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Tanh": nn.Tanh, "Identity": nn.Identity, "ReLU": nn.ReLU, "GELU": nn.GELU}


def _pool_tokens(hidden: Tensor, mask: Tensor, mode: str) -> Tensor:
    is_token = mask[..., None].to(hidden.dtype)
    if mode == "cls":
        return hidden[:, 0]
    if mode == "max":
        return hidden.masked_fill(is_token == 0, -math.inf).amax(1)
    positions = torch.arange(1, hidden.shape[1] + 1)[:, None] * is_token
    if mode == "lasttoken":
        is_token = (positions == positions.amax(1, keepdim=True)) * is_token
    weights = positions if mode == "weightedmean" else is_token
    total = weights.sum(1).clamp(min=1e-9)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x)


@dataclass
class SentenceSetup:
    """The defaults stand for an encoder that says nothing of it."""

    modes: list[str] = field(default_factory=lambda: ["mean"])
    after: nn.Sequential = field(default_factory=nn.Sequential)
    """The modules that follow the pooling."""
    max_length: int | None = None
    lowers_case: bool = False
    files: dict[str, Path] = field(default_factory=dict)
    """Those that it was read from, by their names in the model's folder."""

    def embed(self, hidden: Tensor, mask: Tensor) -> Tensor:
        pooled = torch.cat([_pool_tokens(hidden, mask, mode) for mode in self.modes], 1)
        return self.after(pooled)  # type: ignore[no-any-return]

    def copy_to(self, folder: Path) -> None:
        for name, file in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)

    def _find_file(self, loader: ModelLoader, name: str) -> Path | None:
        if ".." in Path(name).parts or Path(name).is_absolute():
            raise ValueError(f"its modules.json points outside the model, at {name!r}")
        if file := loader.find_file(name):
            self.files[name] = file
        return file

    def _read_json(self, loader: ModelLoader, name: str) -> Any:
        file = self._find_file(loader, name)
        return file and json.loads(file.read_bytes())

    def _read_dense(self, loader: ModelLoader, folder: str) -> nn.Module:
        settings = self._read_json(loader, f"{folder}/config.json")
        file = self._find_file(loader, f"{folder}/model.safetensors")
        activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
        if file is None or activation not in _ACTIVATIONS:
            raise ValueError(
                f"its module {folder} needs safetensors weights and a usual activation"
            )
        sizes = settings["in_features"], settings["out_features"]
        layer, state = nn.Linear(*sizes, settings.get("bias", True)), load_file(file)
        layer.load_state_dict({key.removeprefix("linear."): state[key] for key in state})
        return nn.Sequential(layer, _ACTIVATIONS[activation]())


def _parse_pooling(settings: Any) -> list[str]:
    named = settings.get("pooling_mode") or []
    flagged = [
        mode for mode, flag in _POOLING_FLAGS.items() if settings.get(f"pooling_mode_{flag}")
    ]
    modes = ([named] if isinstance(named, str) else named) or flagged or ["mean"]
    if unknown := set(modes) - set(_POOLING_FLAGS):
        raise ValueError(f"its pooling, {min(unknown)!r}, is not known")
    return modes


def read_sentence_setup(loader: ModelLoader) -> SentenceSetup:
    setup, only_pooling = SentenceSetup(), [{"type": "Pooling", "path": "1_Pooling"}]
    with loader.explain_errors("its sentence-transformers files must be sound"):
        for module in setup._read_json(loader, "modules.json") or only_pooling:
            class_name, folder = module["type"].rpartition(".")[2], module["path"]
            if class_name == "Pooling":
                if settings := setup._read_json(loader, f"{folder}/config.json"):
                    setup.modes = _parse_pooling(settings)
            elif class_name == "Dense":
                setup.after.append(setup._read_dense(loader, folder))
            elif class_name == "Normalize":
                setup.after.append(_Normalize())
            elif class_name != "Transformer":
                raise ValueError(f"its module {class_name} is not supported")
        settings = setup._read_json(loader, "sentence_bert_config.json") or {}
        setup.max_length = settings.get("max_seq_length")
        setup.lowers_case = bool(settings.get("do_lower_case"))
    return setup


class SentenceEncoder(nn.Module):
    def __init__(self, encoder: nn.Module, setup: SentenceSetup) -> None:
        super().__init__()
        self.encoder, self.after = encoder, setup.after
        self._setup, self.config = setup, encoder.config

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {"embedding": self._setup.embed(self.encoder(**inputs)[0], inputs["attention_mask"])}
