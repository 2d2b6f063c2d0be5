"""Reading what sentence-transformers saves beside a model. A setting is honoured, or refused."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from blockwright.formats.model_files import ModelFiles

_POOLING_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ENCODER_FAMILIES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
_TOKENIZER_OPTIONS = (
    "add_bos_token",
    "add_eos_token",
    "add_prefix_space",
    "do_lower_case",
    "padding_side",
    "split_special_tokens",
    "truncation_side",
)


class SavedModule(NamedTuple):
    """One that follows the pooling."""

    kind: str
    """Dense, LayerNorm or Normalize."""
    folder: str = ""
    settings: tuple[Any, ...] = ()
    """A `Dense` has its inputs, outputs, bias, activation and residual; a `LayerNorm` its size."""
    weights: Path | None = None


@dataclass
class Pooling:
    """From the tokens' states to a vector. The defaults are for an encoder that says nothing."""

    modes: Sequence[str] = ("mean",)
    includes_prompt: bool = True
    modules: list[SavedModule] = field(default_factory=list)
    truncate_dim: int | None = None


@dataclass
class SentenceSetup:
    """The defaults stand for a model that sentence-transformers did not save."""

    pooling: Pooling = field(default_factory=Pooling)
    is_embedder: bool = False
    """Whether modules.json lists a pooling, which outranks the architecture in the config."""
    max_length: int | None = None
    lowers_case: bool = False
    tokenizer_options: dict[str, Any] = field(default_factory=dict)
    prompts: dict[str, str] = field(default_factory=dict)
    prompt_name: str = ""
    """Of the prompt that every text gets, if there is one."""
    similarity: str = ""
    score_activation: str | None = None
    """A reranker's, as the path of a class."""
    files: dict[str, Path] = field(default_factory=dict)
    """Those that it was read from, by their names in the model's folder."""

    def copy_to(self, folder: Path) -> None:
        for name, file in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)


class _Settings:
    """A JSON object, from which each known setting is taken, so that those left can be refused."""

    def __init__(self, file: str, values: Any) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"its {file} must hold a JSON object")
        self.file, self._left = file, {k: v for k, v in values.items() if v not in (None, {})}

    def refuse(self, key: str, value: Any) -> ValueError:
        shown = json.dumps(value)
        shown = shown if len(shown) <= 200 else shown[:200] + "..."
        return ValueError(f"its {self.file} sets {key} to {shown}, which is not supported")

    def take(self, key: str, expected: type | tuple[type, ...], default: Any = None) -> Any:
        if (value := self._left.pop(key, None)) is None:
            return default
        if not isinstance(value, expected) or (type(value) is int and value < 1):
            raise self.refuse(key, value)
        return value

    def take_choice(self, key: str, *choices: Any) -> Any:
        """The first is the default."""
        if (value := self._left.pop(key, choices[0])) not in choices:
            raise self.refuse(key, value)
        return value

    def skip(self, *keys: str) -> None:
        """For those that change no result in float32."""
        self._left = {key: value for key, value in self._left.items() if key not in keys}

    @contextmanager
    def section(self, *keys: str) -> Iterator["_Settings"]:
        """A nested object, under the first of these names that is there."""
        given = [self.take(key, dict) for key in keys]
        with _Settings(self.file, next(filter(None, given), {})) as nested:
            yield nested

    def __enter__(self) -> "_Settings":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None and self._left:
            raise self.refuse(*next(iter(self._left.items())))


class _SetupReader:
    def __init__(self, loader: ModelFiles) -> None:
        self._loader, self.setup = loader, SentenceSetup()

    def _find_file(self, name: str) -> Path | None:
        if ".." in Path(name).parts or Path(name).anchor:
            raise ValueError(f"its modules.json points outside the model, at {name!r}")
        if file := self._loader.find_file(name):
            self.setup.files[name] = file
        return file

    def _read_json(self, name: str) -> Any:
        file = self._find_file(name)
        try:
            return file and json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"its {name} is not JSON: {error}") from None

    def _open(self, name: str, *, is_optional: bool = False) -> _Settings:
        if (values := self._read_json(name)) is None and not is_optional:
            raise ValueError(f"its modules.json lists a module whose {name} is missing")
        return _Settings(name, {} if values is None else values)

    def read(self) -> None:
        if (listed := self._read_json("modules.json")) is not None:
            self._read_modules(self._check_modules(listed))
            return
        # sentence-transformers would need modules.json, but these two are clear without it.
        if self._find_file("1_Pooling/config.json"):
            self._read_pooling("1_Pooling")
        self._read_encoder(_ENCODER_FAMILIES[:1])

    def _check_modules(self, listed: Any) -> list[tuple[str, str]]:
        """The class and the folder of each."""
        if not isinstance(listed, list) or not all(
            isinstance(module, dict) and isinstance(module.get(key), str)
            for module in listed
            for key in ("type", "path")
        ):
            raise ValueError("its modules.json must list modules, each with a type and a path")
        for module in listed:
            if not module["type"].startswith("sentence_transformers."):
                raise ValueError(
                    f"its module {module['type']} is code of its own, which Blockwright never runs"
                )
        return [(module["type"].rpartition(".")[2], module["path"]) for module in listed]

    def _read_modules(self, modules: Sequence[tuple[str, str]]) -> None:
        setup, is_reranker = self.setup, self._read_model_type() == "CrossEncoder"
        after_pooling = {
            "Dense": self._read_dense,
            "LayerNorm": self._read_layer_norm,
            "Normalize": self._read_normalize,
        }
        for place, (name, folder) in enumerate(modules):
            if place == 0 and name == "Transformer":
                if PurePosixPath(folder).parts:
                    raise ValueError(
                        f"its Transformer module is in the subfolder {folder}; load it and save "
                        "it again with sentence-transformers, which puts it at the top"
                    )
                self._read_encoder(_ENCODER_FAMILIES, is_reranker)
            elif place == 1 and name == "Pooling" and not is_reranker:
                self._read_pooling(folder)
                setup.is_embedder = True
            elif setup.is_embedder and name in after_pooling:
                setup.pooling.modules.append(after_pooling[name](folder))
            elif not (setup.is_embedder and name == "Dropout"):
                raise ValueError(f"its module {name}, number {place + 1}, is not supported")
        if not (setup.is_embedder or is_reranker):
            raise ValueError("its modules.json lists no Pooling module, so it makes no embedding")
        self._read_model_settings(is_reranker)

    def _read_model_type(self) -> str:
        settings = self._open("config_sentence_transformers.json", is_optional=True)
        return str(settings.take_choice("model_type", "SentenceTransformer", "CrossEncoder"))

    def _read_model_settings(self, is_reranker: bool) -> None:
        setup = self.setup
        with self._open("config_sentence_transformers.json", is_optional=True) as settings:
            settings.skip("model_type", "__version__", "requirements", "keep_in_fp32_modules")
            prompts = settings.take("prompts", dict, {})
            if not all(isinstance(text, str | None) for text in prompts.values()):
                raise settings.refuse("prompts", prompts)
            if any(prompts.values()):
                setup.prompts = {name: text or "" for name, text in prompts.items()}
            default = settings.take_choice("default_prompt_name", "", *prompts, "query", "document")
            setup.prompt_name = default if setup.prompts.get(default) else ""
            if is_reranker:
                setup.score_activation = settings.take("activation_fn", str)
            else:
                setup.pooling.truncate_dim = settings.take("truncate_dim", int)
                setup.similarity = settings.take("similarity_fn_name", str, "")

    def _read_encoder(self, families: Sequence[str], is_reranker: bool = False) -> None:
        names = [f"sentence_{family}_config.json" for family in families]
        setup, name = self.setup, next(filter(self._read_json, names), names[0])
        task, output, result = (
            ("sequence-classification", "logits", "scores")
            if is_reranker
            else ("feature-extraction", "last_hidden_state", "token_embeddings")
        )
        with self._open(name, is_optional=True) as settings:
            settings.take_choice("transformer_task", task)
            settings.take_choice("module_output_name", result)
            plain_text = {"text": {"method": "forward", "method_output_name": output}}
            settings.take_choice("modality_config", plain_text)
            settings.skip("unpad_inputs")
            setup.lowers_case = settings.take("do_lower_case", bool, False)
            setup.max_length = settings.take("max_seq_length", int)
            with settings.section("model_args", "model_kwargs") as options:
                options.skip("trust_remote_code", "attn_implementation", "dtype", "torch_dtype")
            with settings.section("config_args", "config_kwargs") as options:
                options.skip("trust_remote_code")
            with settings.section("tokenizer_args", "processor_kwargs") as options:
                options.skip("trust_remote_code", "use_fast")
                setup.max_length = options.take("model_max_length", int, setup.max_length)
                given = {key: options.take(key, (str, bool)) for key in _TOKENIZER_OPTIONS}
                setup.tokenizer_options = {k: v for k, v in given.items() if v is not None}
            with settings.section("processing_kwargs") as calls, calls.section("text") as options:
                options.take_choice("truncation", True, "longest_first")
                options.take_choice("padding", True, "longest")
                setup.max_length = options.take("max_length", int, setup.max_length)

    def _read_pooling(self, folder: str) -> None:
        with self._open(_in_folder(folder, "config.json")) as settings:
            settings.skip("embedding_dimension", "word_embedding_dimension")
            flagged = [
                mode
                for mode, flag in _POOLING_FLAGS.items()
                if settings.take(f"pooling_mode_{flag}", bool)
            ]
            named = settings.take("pooling_mode", (str, list), [])
            modes = ([named] if isinstance(named, str) else named) or flagged or ["mean"]
            if not all(mode in list(_POOLING_FLAGS) for mode in modes):
                raise settings.refuse("pooling_mode", named)
            self.setup.pooling = Pooling(modes, settings.take("include_prompt", bool, True))

    def _open_module(self, folder: str, *, is_optional: bool = False) -> _Settings:
        settings = self._open(_in_folder(folder, "config.json"), is_optional=is_optional)
        for key in ("module_input_name", "module_output_name"):
            settings.take_choice(key, "sentence_embedding")
        return settings

    def _find_weights(self, folder: str) -> Path:
        names = (_in_folder(folder, name) for name in ("model.safetensors", "pytorch_model.bin"))
        if (file := next(filter(None, map(self._find_file, names)), None)) is None:
            raise ValueError(f"its module {folder} has no weights")
        return file

    def _read_dense(self, folder: str) -> SavedModule:
        with self._open_module(folder) as settings:
            path = settings.take("activation_function", str, "torch.nn.Tanh")
            if not path.startswith("torch."):
                raise settings.refuse("activation_function", path)
            arguments = (
                settings.take("in_features", int, 1),
                settings.take("out_features", int, 1),
                settings.take("bias", bool, True),
                path.rpartition(".")[2],
                settings.take("use_residual", bool, False),
            )
        return SavedModule("Dense", folder, arguments, self._find_weights(folder))

    def _read_layer_norm(self, folder: str) -> SavedModule:
        with self._open_module(folder) as settings:
            size = settings.take("dimension", int, 1)
        return SavedModule("LayerNorm", folder, (size,), self._find_weights(folder))

    def _read_normalize(self, folder: str) -> SavedModule:
        with self._open_module(folder, is_optional=True):
            return SavedModule("Normalize")


def _in_folder(folder: str, name: str) -> str:
    return str(PurePosixPath(folder, name))


def read_sentence_setup(loader: ModelFiles) -> SentenceSetup:
    reader = _SetupReader(loader)
    with loader.explain_errors():
        reader.read()
    return reader.setup
