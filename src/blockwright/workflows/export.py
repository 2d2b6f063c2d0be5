"""From a Hugging Face model, dense or pruned, to a `.bwx` file with its tokenizer and labels."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from blockwright.core.files import atomic_path
from blockwright.exporter.exporting import ExportReport, ModelMetadata, export_model
from blockwright.exporter.precision import Precision
from blockwright.nn.hf.loading import ModelLoader, architecture_of, find_task, label_names
from blockwright.program.definition import Notes
from blockwright.runtime.text import TOKENIZER_INPUTS
from blockwright.tasks import EMBEDDING, OTHER, Task
from blockwright.workflows.sentences import SentenceEncoder, SentenceSetup, read_sentence_setup
from blockwright.workflows.text_model import encode_texts, find_length_limit

_EXAMPLES = "A fine film, and one that I would see again.", "Dull."


def _make_notes(name: str, task: Task, config: Any) -> Notes:
    return Notes(name, task.name, label_names(config) if task.has_label_names else ())


def _serialise_tokenizer(
    tokenizer: Any, task: Task, limit: int, setup: SentenceSetup
) -> bytes | None:
    """With the length limit in it. None for a tokenizer that exists only in Python."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return None
    stored = tokenizers.Tokenizer.from_str(backend.to_str())
    stored.no_padding()
    stored.enable_truncation(limit, direction=task.truncation_side)
    if setup.lowers_case:
        steps = [tokenizers.normalizers.Lowercase(), *filter(None, [stored.normalizer])]
        stored.normalizer = tokenizers.normalizers.Sequence(steps)
    return str(stored.to_str()).encode()


def export_text_model(
    name: str,
    module: Any,
    tokenizer: Any,
    setup: SentenceSetup,
    path: Path,
    precision: Precision = Precision(),  # noqa: B008 (it is immutable)
    max_length: int | None = None,
) -> ExportReport:
    task = find_task(type(module).__name__, module.config) or (EMBEDDING if setup.files else OTHER)
    most = find_length_limit(module, tokenizer, max_length)
    limit = max_length or min(most, setup.max_length or most)
    encoded = encode_texts(tokenizer, _EXAMPLES, limit)
    accepted = inspect.signature(module.forward).parameters
    inputs = {key: encoded[key] for key in TOKENIZER_INPUTS if key in encoded and key in accepted}
    metadata = ModelMetadata(
        _make_notes(
            Path(name).resolve().name if Path(name).is_dir() else name, task, module.config
        ),
        _serialise_tokenizer(tokenizer, task, limit, setup),
        {"length": limit},
    )
    module = SentenceEncoder(module, setup) if task.pools_tokens else module
    return export_model(module, (), path, inputs, precision, metadata)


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


def _choose_model_class(config: Any, setup: SentenceSetup) -> Any:
    """The class that it was saved from, unless its head is unknown or a sentence model's."""
    architecture = architecture_of(config)
    named = getattr(transformers, architecture, None) if architecture else None
    is_built_in = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    keeps_head = is_built_in and not (setup.files and architecture.endswith("ForMaskedLM"))
    return named if keeps_head else transformers.AutoModel


def run_export(
    name: str,
    path: Path,
    precision: Precision,
    max_length: int | None,
    progress: Callable[[str], object],
) -> ExportReport:
    with atomic_path(path) as temporary:
        progress(f"Loading {name}")
        loader = ModelLoader(name)
        saved = loader.load_saved()
        config = loader.load_config() if saved is None else saved.config
        if config.is_encoder_decoder:
            raise ValueError(
                f"model {name!r} is an encoder-decoder, which this command cannot export"
            )
        setup = read_sentence_setup(loader)
        module = saved.float() if saved else loader.load_dense(_choose_model_class(config, setup))
        progress("Exporting, and checking the result against PyTorch")
        if module.main_input_name == "input_ids":
            tokenizer = loader.load_tokenizer(module.config)
            return export_text_model(
                name, module, tokenizer, setup, temporary, precision, max_length
            )
        if module.main_input_name != "pixel_values":
            raise ValueError(
                f"model {name!r} takes {module.main_input_name}; use bw.export with an example"
            )
        task = find_task(type(module).__name__, module.config) or OTHER
        metadata = ModelMetadata(_make_notes(Path(name).name, task, module.config))
        inputs = {"pixel_values": _make_example_images(loader, config)}
        return export_model(module, (), temporary, inputs, precision, metadata)
