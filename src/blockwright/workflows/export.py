"""From a Hugging Face model, dense or pruned, to a `.bwx` file with its tokenizer and labels."""

import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from blockwright.core.files import atomic_path
from blockwright.exporter.exporting import ExportReport, ModelMetadata, export_model
from blockwright.exporter.precision import Precision
from blockwright.nn.hf.loading import ModelLoader, architecture_of, label_names
from blockwright.program.notes import SCORE_ACTIVATIONS, Notes
from blockwright.runtime.text import POOLING_MASK, TOKENIZER_INPUTS
from blockwright.tasks import OTHER, Task
from blockwright.workflows.sentence_setup import (
    SentenceSetup,
    find_torch_module,
    read_sentence_setup,
)
from blockwright.workflows.sentences import SentenceEncoder
from blockwright.workflows.stored_tokenizer import store_tokenizer
from blockwright.workflows.text_model import Batch, TextModel, find_model_task, make_text_model

_EXAMPLES = "A fine film, and one that I would see again.", "Dull."


def find_score_activation(config: Any, setup: SentenceSetup) -> str:
    """As a cross-encoder saved it in any of its three places, or else as a pipeline chooses."""
    path = (
        setup.score_activation
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if not path:
        return "sigmoid" if config.num_labels == 1 and config.problem_type != "regression" else ""
    name = found.__name__.lower() if (found := find_torch_module(path)) else None
    if name not in ("identity", *SCORE_ACTIVATIONS):
        raise ValueError(f"the model's activation_fn, {path}, is not supported")
    return str(name).removeprefix("identity")


def _make_notes(loader: ModelLoader, task: Task, config: Any, setup: SentenceSetup) -> Notes:
    return Notes(
        loader.folder.resolve().name if loader.folder else loader.name,
        task.name,
        label_names(config) if task.has_label_names else (),
        commit=loader.commit or "",
        prompts=setup.prompts,
        prompt_name=setup.prompt_name,
        similarity=setup.similarity,
        score_activation=find_score_activation(config, setup) if task.has_score else "",
    )


def _encode_shuffled(model: TextModel, texts: Sequence[tuple[str, ...]]) -> Iterator[Batch]:
    """Only the first are run, and a file may be sorted by its labels or its topics."""
    for index in np.random.default_rng(0).permutation(len(texts)):
        yield model.add_pooling_mask(model.encode(*([text] for text in texts[index])))


def export_text_model(
    model: TextModel,
    path: Path,
    precision: Precision = Precision(),  # noqa: B008 (it is immutable)
    texts: Sequence[tuple[str, ...]] | None = None,
) -> ExportReport:
    """`texts` calibrate int8 activations. Each is one text, or a pair."""
    module, setup = model.module, model.sentence_setup
    encoded = model.add_pooling_mask(model.encode(_EXAMPLES))
    accepted = inspect.signature(module.forward).parameters
    names = [*(name for name in TOKENIZER_INPUTS if name in accepted), POOLING_MASK]
    inputs = {name: encoded[name] for name in names if name in encoded}
    notes = replace(
        _make_notes(model.loader, model.task, module.config, setup),
        splits_special_tokens=bool(model.tokenizer.split_special_tokens),
    )
    tokenizer = store_tokenizer(model, notes, list(inputs))
    metadata = ModelMetadata(notes, tokenizer, {"length": model.max_tokens})
    module = SentenceEncoder(module, setup.head) if model.task.pools_tokens else module
    data = None if texts is None else _encode_shuffled(model, texts)
    return export_model(module, (), path, inputs, precision, metadata, data=data)


def read_image_size(loader: ModelLoader) -> tuple[int, int] | None:
    """The height and width that the model's image processor gives, if it has one that says."""
    # Not through AutoImageProcessor, which needs Pillow or torchvision.
    with loader.explain_errors("its preprocessor_config.json must be sound"):
        file = loader.find_file("preprocessor_config.json")
        settings = json.loads(file.read_bytes()) if file else {}
        crop = settings.get("do_center_crop", True) and settings.get("crop_size")
        size = crop or (settings.get("do_resize", True) and settings.get("size"))
        if isinstance(size, dict):
            is_exact = "height" in size
            size = [size["height"], size["width"]] if is_exact else size.get("shortest_edge")
        if not size:
            return None
        height, width = map(int, size if isinstance(size, list) else (size, size))
        if min(height, width) < 1:
            raise ValueError(f"its images are {height}x{width}")
        return height, width


def _make_example_images(loader: ModelLoader, config: Any) -> torch.Tensor:
    # A config's size may be that of the table of positions, which the model resizes.
    size: Any = read_image_size(loader) or getattr(config, "image_size", 224)
    sides = size if isinstance(size, list | tuple) else (size, size)
    return torch.randn(2, getattr(config, "num_channels", 3), *sides, generator=torch.Generator())


def _load_module(loader: ModelLoader, setup: SentenceSetup) -> tuple[Any, Task]:
    """In the class that it was saved from, unless that is unknown or it makes embeddings."""
    saved = loader.load_saved()
    config = loader.load_config() if saved is None else saved.config
    if config.is_encoder_decoder:
        raise ValueError(
            f"model {loader.name!r} is an encoder-decoder, which this command cannot export"
        )
    architecture = architecture_of(config) if saved is None else type(saved).__name__
    named = getattr(transformers, architecture, None) if architecture else None
    is_built_in = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    task = find_model_task(architecture if is_built_in else "", config, setup) or OTHER
    if saved is not None:
        saved.config.return_dict = True
        return (saved.base_model if task.pools_tokens else saved).float(), task
    keeps_head = is_built_in and not task.pools_tokens
    return loader.load_dense(named if keeps_head else transformers.AutoModel), task


def run_export(
    name: str,
    path: Path,
    precision: Precision,
    max_length: int | None,
    progress: Callable[[str], object],
    revision: str | None = None,
    texts: Sequence[tuple[str, ...]] | None = None,
) -> ExportReport:
    with atomic_path(path) as temporary:
        progress(f"Loading {name}")
        loader = ModelLoader(name, revision)
        setup = read_sentence_setup(loader)
        module, task = _load_module(loader, setup)
        if getattr(module.config, "auto_map", None):
            progress(
                "The config's auto_map names code of the model's own, which is never run. "
                f"This is transformers' {type(module).__name__}, which may compute otherwise."
            )
        progress("Exporting, and checking the result against PyTorch")
        if module.main_input_name == "input_ids":
            model = make_text_model(loader, module, task, setup, max_length)
            if not model.tokenizer.is_fast:
                progress("Its tokenizer exists only in Python, so the file takes ids and not text.")
            return export_text_model(model, temporary, precision, texts)
        if module.main_input_name != "pixel_values":
            raise ValueError(
                f"model {name!r} takes {module.main_input_name}; use bw.export with an example"
            )
        if texts is not None:
            raise ValueError(
                f"--data holds texts, but model {name!r} takes images; use bw.export with data"
            )
        if task.pools_tokens:
            raise ValueError(f"model {name!r} pools the states of images, which is not supported")
        metadata = ModelMetadata(_make_notes(loader, task, module.config, setup))
        inputs = {"pixel_values": _make_example_images(loader, module.config)}
        return export_model(module, (), temporary, inputs, precision, metadata)
