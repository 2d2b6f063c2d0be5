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
from transformers.utils.hub import cached_file

_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Tanh": nn.Tanh, "Identity": nn.Identity, "ReLU": nn.ReLU, "GELU": nn.GELU}


def _pooled(hidden: Tensor, mask: Tensor, mode: str) -> Tensor:
    real = mask[..., None].to(hidden.dtype)
    if mode == "cls":
        return hidden[:, 0]
    if mode == "max":
        return hidden.masked_fill(real == 0, -math.inf).amax(1)
    places = torch.arange(1, hidden.shape[1] + 1)[:, None] * real
    if mode == "lasttoken":
        real = (places == places.amax(1, keepdim=True)) * real
    weights = places if mode == "weightedmean" else real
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
    max_length: int | None = None
    lowers_case: bool = False
    files: dict[str, Path] = field(default_factory=dict)
    """Those that it was read from, by their names in the model's folder."""

    def embed(self, hidden: Tensor, mask: Tensor) -> Tensor:
        return self.after(torch.cat([_pooled(hidden, mask, mode) for mode in self.modes], 1))  # type: ignore[no-any-return]

    def copy_to(self, folder: Path) -> None:
        for name, file in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)

    def _file(self, source: str, name: str) -> Path | None:
        if ".." in Path(name).parts or Path(name).is_absolute():
            raise ValueError(f"its modules.json points outside the model, at {name!r}")
        if found := cached_file(
            source,
            name,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            _raise_exceptions_for_gated_repo=False,
        ):
            self.files[name] = Path(found)
        return self.files.get(name)

    def _json(self, source: str, name: str) -> Any:
        file = self._file(source, name)
        return file and json.loads(file.read_bytes())

    def _dense(self, source: str, folder: str) -> nn.Module:
        settings, file = (
            self._json(source, f"{folder}/config.json"),
            self._file(source, f"{folder}/model.safetensors"),
        )
        activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
        if file is None or activation not in _ACTIVATIONS:
            raise ValueError(
                f"its module {folder} needs safetensors weights and a usual activation"
            )
        layer = nn.Linear(
            settings["in_features"], settings["out_features"], settings.get("bias", True)
        )
        layer.load_state_dict(
            {n.removeprefix("linear."): own for n, own in load_file(file).items()}
        )
        return nn.Sequential(layer, _ACTIVATIONS[activation]())

    @classmethod
    def read(cls, source: str) -> "SentenceSetup":
        setup = cls()
        for module in setup._json(source, "modules.json") or [
            {"type": "Pooling", "path": "1_Pooling"}
        ]:
            kind, folder = module["type"].rpartition(".")[2], module["path"]
            if kind == "Pooling" and (settings := setup._json(source, f"{folder}/config.json")):
                given = settings.get("pooling_mode") or []
                flagged = [
                    mode for mode, flag in _MODES.items() if settings.get(f"pooling_mode_{flag}")
                ]
                setup.modes = ([given] if isinstance(given, str) else given) or flagged or ["mean"]
                if unknown := set(setup.modes) - set(_MODES):
                    raise ValueError(f"its pooling, {min(unknown)!r}, is not known")
            elif kind in ("Dense", "Normalize"):
                setup.after.append(
                    setup._dense(source, folder) if kind == "Dense" else _Normalize()
                )
            elif kind not in ("Transformer", "Pooling"):
                raise ValueError(f"its module {kind} is not supported")
        settings = setup._json(source, "sentence_bert_config.json") or {}
        setup.max_length = settings.get("max_seq_length")
        setup.lowers_case = bool(settings.get("do_lower_case"))
        return setup


class SentenceEncoder(nn.Module):
    def __init__(self, encoder: nn.Module, setup: SentenceSetup) -> None:
        super().__init__()
        self.encoder, self.after, self._setup, self.config = (
            encoder,
            setup.after,
            setup,
            encoder.config,
        )

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {"embedding": self._setup.embed(self.encoder(**inputs)[0], inputs["attention_mask"])}
