"""From a Hugging Face model, dense or pruned, to a `.bwx` file with its tokenizer and labels."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.export import Dim

from blockwright.core.files import atomic_path
from blockwright.exporter.exporting import export_model
from blockwright.finishing.calibration import MAX_ITEMS, shuffle_items
from blockwright.finishing.precision import Precision
from blockwright.finishing.writing import ExportReport, ModelMetadata, OnStage, ignore_stage
from blockwright.formats import sound
from blockwright.formats.generation_settings import GenerationSettings
from blockwright.formats.model_files import PROCESSOR_SETTINGS
from blockwright.formats.preprocessing import PIXEL_VALUES
from blockwright.formats.sentence_setup import SentenceSetup, read_sentence_setup
from blockwright.formats.texts import Columns
from blockwright.nn.hf.loading import ModelLoader, architecture_of
from blockwright.program.notes import MASK, Notes, parse_prompts
from blockwright.program.stepping import DECODER_IDS
from blockwright.runtime.text import POOLING_MASK, TOKENIZER_INPUTS
from blockwright.tasks import OTHER, Task
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.tasks.language_model import cut_windows
from blockwright.tasks.model_notes import add_score_activation, make_notes
from blockwright.workflows.end_token import EndTokenClassifier, reads_end_token
from blockwright.workflows.generating_model import (
    DecoderLogits,
    add_speech_defaults,
    freeze_rotary_positions,
    read_settings,
)
from blockwright.workflows.image_model import ImageModel, read_preprocessing
from blockwright.workflows.module_model import ModuleModel
from blockwright.workflows.sentences import SentenceEncoder
from blockwright.workflows.stored_tokenizer import store_tokenizer
from blockwright.workflows.text_model import TextModel, find_model_task, make_text_model

_EXAMPLES = "A fine film, and one that I would see again.", "Dull."
_WINDOW_TOKENS = 512
_WRITTEN_TEXTS, _WRITTEN_RECORDINGS = 128, 16  # PyTorch must generate for each, to calibrate
_DECODER_LENGTH = "length_2"
_WHISPER_SPECTROGRAM = {"sampling_rate": sound.RATE, "hop_length": sound.HOP, "n_fft": 400}


def export_text_model(
    model: TextModel,
    path: Path,
    precision: Precision = Precision(),  # noqa: B008 (it is immutable)
    items: Sequence[Any] | None = None,
    generation: GenerationSettings | None = None,
    **options: Any,
) -> ExportReport:
    """`items` calibrate int8 activations. Each is a tuple of texts, or a window's token ids.

    `options` are those of `export_model`.
    """
    module: Any = model.module
    setup = model.sentence_setup
    encoded = model.add_pooling_mask(model.encode(_EXAMPLES))
    accepted = inspect.signature(module.forward).parameters
    names = [*(name for name in TOKENIZER_INPUTS if name in accepted), POOLING_MASK]
    inputs = {name: encoded[name] for name in names if name in encoded}
    notes = add_score_activation(model.notes, model.task, module.config, setup)
    tokenizer = store_tokenizer(model, notes, list(inputs))
    limits = dict.fromkeys(("length", _DECODER_LENGTH), model.max_tokens)
    metadata = ModelMetadata(replace(notes, generation=generation), tokenizer, limits)
    module = SentenceEncoder(module, model.head) if model.task.pools_tokens else module
    if reads_end_token(module.config, type(module).__name__):
        module = EndTokenClassifier(module)

    def encode(item: Any) -> Any:
        if not model.task.reads_running_text:
            return model.add_pooling_mask(model.encode(*([text] for text in item)))
        ids = torch.tensor([item])
        others = {MASK: torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
        return {name: others.get(name, ids) for name in inputs}

    data: Any = None if items is None else map(encode, shuffle_items(items))
    if generation and module.config.is_encoder_decoder:
        module = DecoderLogits(module, generation)
        inputs, data = (
            module.with_example_ids(inputs),
            data and module.with_own_ids(data, _WRITTEN_TEXTS, model.max_tokens),
        )
    return export_model(module, (), path, inputs, precision, metadata, data=data, **options)


@dataclass(frozen=True)
class ExportSource:
    """A loaded model, which can be exported more than once."""

    loader: ModelLoader
    module: Any
    task: Task
    notes: Notes
    write: Callable[..., ExportReport]
    """Takes `module` or a pruned copy, a path, a precision, items or None, and any options."""
    model: TextModel | ImageModel | None = None

    def read_dataset(self, path: Path, options: DataOptions) -> Dataset:
        return self.task.read_dataset(path, self.notes, options)

    def items_of(self, dataset: Dataset) -> Sequence[Any]:
        """As `write` and the task's `make_dataset` take them."""
        if not (isinstance(model := self.model, TextModel) and self.task.reads_running_text):
            return dataset.items
        # Long windows reach later positions than single lines would, and share one plan.
        assert dataset.table is not None
        length = min(model.max_tokens, _WINDOW_TOKENS)
        windows = cut_windows(dataset.table, ModuleModel(model, model.module), length)
        return list(islice(windows, MAX_ITEMS))


def _load_speech_source(
    loader: ModelLoader, module: Any, task: Task, progress: Callable[[str], object]
) -> ExportSource:
    config, tokenizer = module.config, loader.load_tokenizer(module.config, {})
    generation = read_settings(module, tokenizer, progress)
    extractor = loader.read_json(PROCESSOR_SETTINGS)
    if any(extractor.get(key, usual) != usual for key, usual in _WHISPER_SPECTROGRAM.items()):
        raise loader.error(f"its spectrogram must have the settings {_WHISPER_SPECTROGRAM}")
    if generation.no_timestamps_token_id is None or not generation.eos_token_id:
        raise loader.error("its generation_config.json must give Whisper's tokens")
    generation = add_speech_defaults(generation, module.generation_config)
    notes = replace(make_notes(loader, task, config, SentenceSetup()), generation=generation)
    stored = tokenizer.backend_tokenizer.to_str().encode()
    metadata = ModelMetadata(notes, stored, {"length": config.max_target_positions})
    shape = config.num_mel_bins, 2 * config.max_source_positions

    def write(module: Any, path: Path, precision: Precision, items: Any, **options: Any) -> Any:
        model = DecoderLogits(module, generation)
        spectrograms = (
            sound.log_mel(sound.read_samples(one), *shape) for one in shuffle_items(items or ())
        )
        data = items and model.with_own_ids(
            ({sound.FEATURES: torch.from_numpy(x[None])} for x in spectrograms),
            _WRITTEN_RECORDINGS,
            config.max_target_positions,
        )
        inputs = model.with_example_ids(
            {sound.FEATURES: torch.randn(2, *shape, generator=torch.Generator())}
        )
        axes = {sound.FEATURES: {0: Dim.AUTO}, DECODER_IDS: dict.fromkeys((0, 1), Dim.AUTO)}
        return export_model(
            model, (), path, inputs, precision, metadata, axes, data=data, **options
        )

    return ExportSource(loader, module, task, notes, write)


def read_image_size(loader: ModelLoader) -> tuple[int, int] | None:
    """The height and width that an image processor gives, even one that cannot be repeated."""
    with loader.explain_errors("its preprocessor_config.json must be sound"):
        file = loader.find_file(PROCESSOR_SETTINGS)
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


def _make_example_images(loader: ModelLoader, config: Any, notes: Notes) -> torch.Tensor:
    steps = notes.preprocessing
    # A config's size may be that of the table of positions, which the model resizes.
    size: Any = (
        steps.size if steps else read_image_size(loader) or getattr(config, "image_size", 224)
    )
    sides = size if isinstance(size, list | tuple) else (size, size)
    return torch.randn(2, getattr(config, "num_channels", 3), *sides, generator=torch.Generator())


def _load_module(loader: ModelLoader, setup: SentenceSetup) -> tuple[Any, Task]:
    """In the class that it was saved from, unless that is unknown or it makes embeddings."""
    saved = loader.load_saved()
    config = loader.load_config() if saved is None else saved.config
    architecture = architecture_of(config) if saved is None else type(saved).__name__
    named: Any = getattr(transformers, architecture, None) if architecture else None
    is_built_in = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    task = find_model_task(architecture if is_built_in else "", config, setup) or OTHER
    # A detector such as DETR counts as an encoder-decoder too, but its decoder takes no tokens.
    decodes = not is_built_in or DECODER_IDS in inspect.signature(named.forward).parameters
    is_known = task.generates or reads_end_token(config, architecture)
    if config.is_encoder_decoder and decodes and not is_known:
        raise ValueError(
            f"model {loader.name!r} is an encoder-decoder that this command cannot export; "
            "it takes those that write a text for a text, Whisper, and BART's classifiers"
        )
    if saved is not None:
        saved.config.return_dict = True
        return (saved.base_model if task.pools_tokens else saved).float(), task
    keeps_head = is_built_in and not task.pools_tokens
    return loader.load_dense(named if keeps_head else transformers.AutoModel), task


@dataclass(frozen=True)
class ExportSettings:
    model: str
    precision: Precision = Precision()  # noqa: RUF009 (it is immutable)
    max_length: int | None = None
    revision: str | None = None
    data: Path | None = None
    """What calibrates int8 activations."""
    columns: Columns = Columns()  # noqa: RUF009 (it is frozen)
    prompts: Sequence[str] = ()
    """As `--prompt` gives them."""


def _load_text_source(model: TextModel, progress: Callable[[str], object]) -> ExportSource:
    module, task = model.module, model.task
    if not model.tokenizer.is_fast:
        progress("Its tokenizer exists only in Python, so the file takes ids and not text.")
    if (limit := freeze_rotary_positions(module)) and limit < model.max_tokens:
        progress(f"Its positions are rescaled past {limit:,} tokens, so the file takes no more.")
        model = replace(model, max_tokens=limit)
    generation = read_settings(module, model.tokenizer, progress) if task.generates else None

    def write(module: Any, path: Path, precision: Precision, items: Any, **options: Any) -> Any:
        given = replace(model, module=module)
        return export_text_model(given, path, precision, items, generation, **options)

    return ExportSource(model.loader, module, task, model.notes, write, model)


def _load_image_source(
    loader: ModelLoader, module: Any, task: Task, progress: Callable[[str], object]
) -> ExportSource:
    if task.pools_tokens:
        raise ValueError(
            f"model {loader.name!r} pools the states of images, which is not supported"
        )
    config, setup = module.config, SentenceSetup()
    notes = add_score_activation(make_notes(loader, task, config, setup), task, config, setup)
    try:
        notes = replace(notes, preprocessing=read_preprocessing(loader, config))
    except ValueError as error:
        progress(f"The file will take only arrays, and not pictures: {error}.")
    steps = notes.preprocessing

    def write(module: Any, path: Path, precision: Precision, items: Any, **options: Any) -> Any:
        data = None if items is None or steps is None else map(steps.apply, shuffle_items(items))
        inputs = {PIXEL_VALUES: _make_example_images(loader, config, notes)}
        metadata = ModelMetadata(notes)
        return export_model(module, (), path, inputs, precision, metadata, data=data, **options)

    model = None if steps is None else ImageModel(loader, module, task, notes, steps)
    return ExportSource(loader, module, task, notes, write, model)


def load_source(settings: ExportSettings, progress: Callable[[str], object]) -> ExportSource:
    name, (prompts, default_prompt) = settings.model, parse_prompts(settings.prompts)
    loader = ModelLoader(name, settings.revision)
    setup = read_sentence_setup(loader)
    module, task = _load_module(loader, setup)
    if getattr(module.config, "auto_map", None):
        progress(
            "The config's auto_map names code of the model's own, which is never run. "
            f"This is transformers' {type(module).__name__}, which may compute otherwise."
        )
    if task.generates and module.main_input_name == sound.FEATURES:
        if prompts or settings.max_length:
            raise ValueError(f"--prompt and --max-length are for texts, but {name!r} takes speech")
        return _load_speech_source(loader, module, task, progress)
    if module.main_input_name == "input_ids":
        if prompts:
            task.check_takes_prompts()
            setup.prompts |= prompts
            setup.prompt_name = default_prompt or setup.prompt_name
        model = make_text_model(loader, module, task, setup, settings.max_length)
        return _load_text_source(model, progress)
    if module.main_input_name != PIXEL_VALUES:
        raise ValueError(
            f"model {name!r} takes {module.main_input_name}; use bw.export with an example"
        )
    if prompts:
        raise ValueError(f"--prompt is for texts, but model {name!r} takes images")
    source = _load_image_source(loader, module, task, progress)
    if settings.data is not None and source.model is None:
        raise ValueError(f"--data is of no use to model {name!r}; use bw.export with data")
    return source


def run_export(
    settings: ExportSettings,
    path: Path,
    progress: Callable[[str], object],
    on_stage: OnStage = ignore_stage,
) -> ExportReport:
    with atomic_path(path) as temporary:
        on_stage(f"Loading {settings.model}", 0.15)
        source, items = load_source(settings, progress), None
        if settings.data is not None:
            dataset = source.read_dataset(settings.data, DataOptions(settings.columns, False))
            progress(dataset.summary)
            items = source.items_of(dataset)
        options = {"on_stage": on_stage, "is_disposable": True}
        return source.write(source.module, temporary, settings.precision, items, **options)
