"""A Hugging Face model's tokenizer, task and preprocessing, read without transformers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from blockwright.core.extras import require
from blockwright.finishing.writing import ModelMetadata
from blockwright.formats.model_files import PROCESSOR_SETTINGS, ModelFiles
from blockwright.formats.preprocessing import PIXEL_VALUES, Preprocessing
from blockwright.formats.sentence_setup import SentenceSetup, read_sentence_setup
from blockwright.importer.defining import KnownShapes
from blockwright.importer.pooling import pool
from blockwright.program.definition import Definition
from blockwright.program.graph import Graph, Value
from blockwright.program.notes import MASK, Notes
from blockwright.runtime.text import POOLING_MASK, TOKENIZER_INPUTS
from blockwright.runtime.tokenizing.opening import open_tokenizer, store_with_limit
from blockwright.tasks import EMBEDDING, OTHER, TASKS, Task, recognise_task
from blockwright.tasks.model_notes import add_score_activation, make_notes

_LONGEST = 1 << 20
_POOLED = "sentence_embedding"
_LANGUAGE_MODELS = "ForCausalLM", "LMHeadModel"
# Their positions are numbered from after the padding's.
_LIKE_ROBERTA = "roberta", "xlm-roberta", "camembert", "mpnet", "longformer", "data2vec-text"
_VIT_DEFAULTS = {"resample": 2, "image_mean": 0.5, "image_std": 0.5}
# The processors whose steps `Preprocessing` has.
_PLAIN_PROCESSORS = (
    "ViT",
    "ConvNext",
    "Bit",
    "CLIP",
    "Siglip",
    "DeiT",
    "Beit",
    "MobileNet",
    "MobileViT",
    "Segformer",
)


def _read_config(files: ModelFiles) -> Any:
    given = files.read_json("config.json")
    with files.explain_errors("its id2label must name each label by its number"):
        count = len(given.get("id2label") or ()) or int(given.get("num_labels", 2))
        names = given.get("id2label") or {str(i): f"LABEL_{i}" for i in range(count)}
        labels = {"id2label": {i: names[str(i)] for i in range(count)}, "num_labels": count}
    return SimpleNamespace(**{"problem_type": None, "is_encoder_decoder": False} | given | labels)


class ModelSettings:
    def __init__(
        self, files: ModelFiles, pooling_from: str | None, announce: Callable[[str], object]
    ) -> None:
        self._files, self._announce, self._config = files, announce, _read_config(files)
        self.setup = read_sentence_setup(ModelFiles(pooling_from) if pooling_from else files)
        architecture = str((getattr(self._config, "architectures", None) or [""])[0])
        # transformers' table of language models is not at hand, but their names end alike.
        is_causal = architecture.endswith(_LANGUAGE_MODELS)
        tables = {TASKS["next_token"].architecture_table: [architecture] * is_causal}
        task = recognise_task(architecture, self._config, lambda name: tables.get(name, ()))
        task = EMBEDDING if self.setup.is_embedder else task
        self.task: Task = task or (EMBEDDING if architecture.endswith("Model") else OTHER)
        self._preprocessing = self._read_preprocessing()

    def _read_preprocessing(self) -> Preprocessing | None:
        if not (given := self._files.read_json(PROCESSOR_SETTINGS)):
            return None
        kind = str(given.get("image_processor_type") or given.get("feature_extractor_type"))
        try:
            given = _VIT_DEFAULTS | given if kind.startswith(("ViTImage", "ViTFeature")) else given
            if not (kind.startswith(_PLAIN_PROCESSORS) and "resample" in given):
                raise ValueError(f"the steps of its {kind} are not known")
            return Preprocessing.from_processor(given, getattr(self._config, "num_channels", 3))
        except (ValueError, TypeError) as error:
            self._announce(f"The file will take only arrays, and not pictures: {error}.")
            return None

    @property
    def known_shapes(self) -> KnownShapes:
        steps = self._preprocessing
        return {PIXEL_VALUES: (None, len(steps.mean), *steps.size)} if steps else {}

    def _find_original_setup(self) -> SentenceSetup:
        """A conversion on the hub keeps its original's name, but often not its pooling."""
        name = self._files.name
        original = str(self._files.read_json("config.json").get("_name_or_path", ""))
        is_conversion = original != name and original.split("/")[1:] == name.split("/")[1:] != []
        if self._files.folder is None and is_conversion:
            try:
                setup = read_sentence_setup(ModelFiles(original))
            except ValueError as error:
                raise ValueError(
                    f"the pooling of {name} is in {original}; {error}. To take it from elsewhere, "
                    "give --pooling-from"
                ) from None
            if setup.files:
                self._announce(f"Its pooling is that of {original}, from which it was converted.")
                return setup
        self._announce(
            "It names no pooling, so its tokens are averaged; --pooling-from takes another's."
        )
        return self.setup

    def _add_pooling(self, definition: Definition) -> Definition | None:
        inputs, outputs = list(definition.graph.inputs), definition.graph.outputs
        names, by_name = (
            definition.input_names,
            dict(zip(definition.output_names, outputs, strict=True)),
        )
        if (vector := by_name.get(_POOLED)) is None:
            width = getattr(self._config, "hidden_size", outputs[0].shape[-1])
            if outputs[0].shape[2:] != (width,) or MASK not in names:
                return None
            mask = inputs[names.index(MASK)]
            if self.setup.prompts and not self.setup.pooling.includes_prompt:
                inputs, names = [*inputs, mask := Value(mask.type)], (*names, POOLING_MASK)
            with self._files.explain_errors():
                vector = pool(outputs[0], mask, self.setup.pooling)
        graph = Graph(tuple(inputs), (vector,))
        return replace(definition, graph=graph, input_names=names, output_names=("embedding",))

    def _find_length_limit(self, settings: Mapping[str, Any], asked: int | None, most: int) -> int:
        config = self._config
        positions = getattr(config, "max_position_embeddings", None) or _LONGEST
        if getattr(config, "model_type", "") in _LIKE_ROBERTA:
            positions -= getattr(config, "pad_token_id", 1) + 1
        most = min(most, positions)
        if asked is not None and not 4 <= asked <= most:
            raise ValueError(f"--max-length must be from 4 to {most} here, got {asked}")
        return int(
            asked or min(self.setup.max_length or settings.get("model_max_length") or most, most)
        )

    def _store_tokenizer(self, settings: Mapping[str, Any], limit: int) -> bytes:
        require("tokenizers", extra="onnx", purpose="storing a model's tokenizer")
        with self._files.explain_errors("its tokenizer.json must be sound"):
            if options := self.setup.tokenizer_options:
                raise self._files.error(f"its tokenizer's {min(options)} needs transformers")
            saved = self._files.read_json("tokenizer.json")
            if self.setup.lowers_case:
                steps = [{"type": "Lowercase"}, *filter(None, [saved.get("normalizer")])]
                saved["normalizer"] = {"type": "Sequence", "normalizers": steps}
            side = self.task.truncation_side or settings.get("truncation_side", "right")
            stored = store_with_limit(saved, limit, side)
            open_tokenizer(stored, splits_special_tokens=False)
        return stored

    def _make_notes(self, definition: Definition) -> Notes:
        last_size = definition.graph.outputs[0].shape[-1:]
        if self.task.has_label_names and last_size != (self._config.num_labels,):
            self.task = OTHER  # its config is not this graph's
        notes = make_notes(self._files, self.task, self._config, self.setup)
        return add_score_activation(notes, self.task, self._config, self.setup)

    def apply(
        self,
        definition: Definition,
        max_length: int | None,
        prompts: tuple[dict[str, str], str | None],
    ) -> tuple[Definition, ModelMetadata]:
        """`prompts` is as `parse_prompts` gives it."""
        names = set(definition.input_names)
        if names == {PIXEL_VALUES}:
            self.task = OTHER if self.task.pools_tokens else self.task
            notes = replace(self._make_notes(definition), preprocessing=self._preprocessing)
            return definition, ModelMetadata(notes)
        if not (names <= TOKENIZER_INPUTS.keys() and self._files.find_file("tokenizer.json")):
            self._announce(
                "The file takes arrays: text needs a tokenizer.json that gives every input."
            )
            return definition, ModelMetadata()
        if self.task.pools_tokens and not (self.setup.files or _POOLED in definition.output_names):
            self.setup = self._find_original_setup()
        if prompts[0]:
            self.task.check_takes_prompts()
            self.setup.prompts |= prompts[0]
            self.setup.prompt_name = prompts[1] or self.setup.prompt_name
        if self.task.pools_tokens:
            pooled = self._add_pooling(definition)
            definition, self.task = (pooled, self.task) if pooled else (definition, OTHER)
        settings, length = (
            self._files.read_json("tokenizer_config.json"),
            definition.graph.inputs[0].shape[-1],
        )
        if isinstance(length, int):
            self._announce(f"The file takes arrays, since the graph reads exactly {length} tokens.")
            return definition, ModelMetadata(self._make_notes(definition))
        limit = self._find_length_limit(settings, max_length, definition.ranges[str(length)][1])
        splits = bool(settings.get("split_special_tokens"))
        notes = replace(self._make_notes(definition), splits_special_tokens=splits)
        pad_token = getattr(self._config, "pad_token_id", None) or 0
        tokenizer = self._store_tokenizer(settings, limit)
        return definition, ModelMetadata(notes, tokenizer, {str(length): limit}, max(pad_token, 0))
