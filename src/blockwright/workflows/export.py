"""From a Hugging Face model, dense or pruned, to a `.bwx` file with its tokenizer and labels."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import nn

from blockwright.core.files import atomic_path
from blockwright.exporter.exporting import ExportReport, Extras, export_with
from blockwright.exporter.precision import Precision
from blockwright.nn.io.saving import FILE_IN_FOLDER, load
from blockwright.program.definition import Notes
from blockwright.runtime.text import FIELDS
from blockwright.workflows import pretrained
from blockwright.workflows.sentences import SentenceEncoder, SentenceSetup

_EXAMPLES = "A fine film, and one that I would see again.", "Dull."
_TOLERANCE = 1e-3


def _task(module: Any) -> str:
    name = type(module).__name__
    if name.endswith(("ForSequenceClassification", "ForImageClassification")):
        return pretrained.kind_of_classifier(module.config)
    if name.endswith("ForTokenClassification"):
        return "tokens"
    return "next_token" if pretrained.is_causal(name) else "other"


def _tokenizer_file(tokenizer: Any, task: str, limit: int, setup: SentenceSetup) -> bytes | None:
    """With the length limit in it. None for a tokenizer that exists only in Python."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return None
    own = tokenizers.Tokenizer.from_str(backend.to_str())
    own.no_padding()
    # A language model goes on from the end of its text, so that is what must stay.
    own.enable_truncation(limit, direction="left" if task == "next_token" else "right")
    if setup.lowers_case:
        steps = [tokenizers.normalizers.Lowercase(), *filter(None, [own.normalizer])]
        own.normalizer = tokenizers.normalizers.Sequence(steps)
    return str(own.to_str()).encode()


def _labels(module: Any, task: str) -> tuple[str, ...]:
    count = module.config.num_labels if task in ("label", "labels", "tokens") else 0
    return tuple(str(module.config.id2label[number]) for number in range(count))


def export_text_model(
    name: str,
    module: Any,
    tokenizer: Any,
    setup: SentenceSetup,
    path: Path,
    precision: Precision = Precision(),  # noqa: B008 (it is immutable)
    max_length: int | None = None,
) -> ExportReport:
    task, most = _task(module), pretrained.longest_text(module, tokenizer, max_length)
    limit = max_length or min(most, setup.max_length or most)
    encoded = tokenizer(
        list(_EXAMPLES),
        padding=True,
        truncation=True,
        max_length=limit,
        return_attention_mask=True,
        return_tensors="pt",
    )
    accepted = inspect.signature(module.forward).parameters
    inputs = {key: encoded[key] for key in FIELDS if key in encoded and key in accepted}
    labels = _labels(module, task)
    if setup.files and task == "other":
        module, task = SentenceEncoder(module, setup), "embedding"
    notes = Notes(Path(name).resolve().name if Path(name).is_dir() else name, task, labels)
    extras = Extras(notes, _tokenizer_file(tokenizer, task, limit, setup), {"length": limit})
    return export_with(extras, module, (), path, inputs, None, precision, _TOLERANCE)


def _image(name: str, source: str, config: Any) -> torch.Tensor:
    # A config's size may be that of the table of positions, which the model resizes.
    size: Any = pretrained.image_size(name, source) or getattr(config, "image_size", 224)
    sides = size if isinstance(size, list | tuple) else (size, size)
    return torch.randn(2, getattr(config, "num_channels", 3), *sides, generator=torch.Generator())


def _module(name: str, source: str, config: Any, setup: SentenceSetup) -> nn.Module:
    architecture = (config.architectures or [""])[0]
    own = getattr(transformers, architecture, None) if architecture else None
    is_built_in = isinstance(own, type) and issubclass(own, transformers.PreTrainedModel)
    keeps_head = is_built_in and not (setup.files and architecture.endswith("ForMaskedLM"))
    return pretrained.load_weights(name, source, own if keeps_head else transformers.AutoModel)


def run_export(
    name: str,
    path: Path,
    precision: Precision,
    max_length: int | None,
    progress: Callable[[str], object],
) -> ExportReport:
    with atomic_path(path) as temporary:
        progress(f"Loading {name}")
        folder = Path(name).expanduser()
        # What `bw.save` wrote holds its config, so its folder needs no config.json.
        saved: Any = load(folder).float() if (folder / FILE_IN_FOLDER).is_file() else None
        source, config = pretrained.located(name) if saved is None else (str(folder), saved.config)
        if config.is_encoder_decoder:
            raise ValueError(
                f"model {name!r} is an encoder-decoder, which this command cannot export"
            )
        setup = pretrained.sentence_setup(name, source)
        module: Any = _module(name, source, config, setup) if saved is None else saved
        progress("Exporting, and checking the result against PyTorch")
        if module.main_input_name == "input_ids":
            tokenizer = pretrained.load_tokenizer(name, source, module.config)
            return export_text_model(
                name, module, tokenizer, setup, temporary, precision, max_length
            )
        if module.main_input_name != "pixel_values":
            raise ValueError(
                f"model {name!r} takes {module.main_input_name}; use bw.export with an example"
            )
        task = _task(module)
        extras, inputs = (
            Extras(Notes(Path(name).name, task, _labels(module, task))),
            {"pixel_values": _image(name, source, config)},
        )
        return export_with(extras, module, (), temporary, inputs, None, precision, _TOLERANCE)
