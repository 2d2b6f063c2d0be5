"""The one loader of Hugging Face models, from the hub or a folder. It never runs a model's code."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils.import_utils import is_peft_available

from blockwright.formats.preprocessing import PIXEL_VALUES
from blockwright.interop import compat
from blockwright.nn.hf.files import HubFiles, describe_hub_error
from blockwright.nn.io.architecture import PLAIN_ATTENTION
from blockwright.nn.io.saving import FILE_IN_FOLDER, load
from blockwright.tasks import TASKS, Task

# In a folder that `blockwright prune` writes: its settings and result, and its checkpoints.
PRUNE_RECORD = "blockwright-prune.json"
PRUNE_CHECKPOINTS = "unfinished"
PROCESSOR_SETTINGS = "preprocessor_config.json"

# transformers takes a file that it fails to fetch for one that the model lacks, so these are
# fetched before it looks for them. It uses the first kind of weights that is there.
_TOKENIZER_SETTINGS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_WEIGHTS = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"


def is_unfinished(folder: Path) -> bool:
    return (folder / PRUNE_RECORD).is_file() and (folder / PRUNE_CHECKPOINTS).is_dir()


def architecture_of(config: Any) -> str:
    return str((config.architectures or [""])[0])


def find_task(architecture: str, config: Any) -> Task | None:
    """The first task that recognises a model class of this name, with this config."""
    for task in TASKS.values():
        table = getattr(modeling_auto, task.architecture_table) if task.architecture_table else {}
        has_head = architecture.endswith(task.text_heads + task.image_heads)
        if (has_head or architecture in table.values()) and task.matches_config(config):
            return task
    return None


def label_names(config: Any) -> tuple[str, ...]:
    return tuple(str(config.id2label[number]) for number in range(config.num_labels))


class _LoadError(ValueError):
    """Already names the model and the cause."""


class ModelLoader:
    """Loads the parts of the model that the user calls `name`. Failures raise `ValueError`."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, folder = name, Path(name).expanduser()
        self.folder = folder if folder.is_dir() else None
        if folder.is_file():
            raise self._error("it is a file, and not a folder")
        if not self.folder and (folder.is_absolute() or name[:1] in ("", ".")):
            raise self._error("there is no such folder")
        if self.folder and revision is not None:
            raise self._error("it is a folder, and --revision is for a model on the hub")
        with self.explain_errors():
            self._hub = None if self.folder else HubFiles(name, revision)
        self.commit = self._hub.commit if self._hub else None
        """The commit on the hub from which every file comes."""

    def _error(self, cause: str) -> ValueError:
        return _LoadError(f"cannot load model {self.name!r}: {cause}")

    @contextmanager
    def explain_errors(self, advice: str = "") -> Iterator[None]:
        """Silence transformers, and turn its many kinds of failure into one short message."""
        logging = transformers.utils.logging
        verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except _LoadError:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__
            if advice and "trust_remote_code" in str(error):
                cause, advice = "it comes with code of its own", "Blockwright never runs such code"
            elif advice and (hub_cause := describe_hub_error(error)):
                cause, advice = hub_cause, ""
            raise self._error(f"{cause}; {advice}" if advice else cause) from error
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()

    def find_file(self, name: str) -> Path | None:
        """A file of the model's, on this machine. None means that the model surely has none."""
        if self._hub is None:
            return file if (file := Path(str(self.folder), name)).is_file() else None
        with self.explain_errors():
            return self._hub.find(name)

    def _load(self, cls: Any, **options: Any) -> Any:
        source = str(self.folder or self.name)
        return cls.from_pretrained(source, revision=self.commit, trust_remote_code=False, **options)

    def load_config(self) -> Any:
        if self.folder and not self.find_file("config.json"):
            raise self._error(
                "its pruning is unfinished; repeat the prune command to resume it"
                if is_unfinished(self.folder)
                else "the folder holds no config.json"
            )
        with self.explain_errors("give the name of a model on the Hugging Face hub, or a folder"):
            return self._load(transformers.AutoConfig)

    def _is_saved(self) -> bool:
        return self.folder is not None and self.find_file(FILE_IN_FOLDER) is not None

    def load_saved(self) -> Any:
        """The model that `bw.save` wrote in the folder, or None. It holds its own config."""
        return load(str(self.folder)) if self._is_saved() else None

    def _check_weights_are_plain(self) -> None:
        patterns = "model*.safetensors", "pytorch_model*"
        if self.folder and self._is_saved() and not any(map(any, map(self.folder.glob, patterns))):
            raise ValueError(f"model {self.name!r} is already pruned; start from the dense model")
        # Without peft, transformers would load the weights and leave the adapter out.
        if not is_peft_available() and self.find_file("adapter_config.json"):
            raise self._error(
                "it has an adapter_config.json; install peft, or merge the adapter into the model"
            )

    def load_dense(
        self, model_class: Any, *, dtype: Any = torch.float32, allows_missing: bool = False
    ) -> Any:
        """The model in eval mode. With `allows_missing`, weights that it lacks are random."""
        self._check_weights_are_plain()
        config = self.load_config()
        config.return_dict = True
        if quantization := getattr(config, "quantization_config", None):
            # Their own arithmetic cannot be traced, and some would be fetched from the hub.
            if (method := quantization.get("quant_method")) not in ("fp8", "mxfp4"):
                raise self._error(
                    f"its quantization_config says that its weights are in {method or 'a narrow'} "
                    "format; start from the model in floating point"
                )
            quantization["dequantize"] = True
        any(map(self.find_file, _WEIGHTS))
        self.find_file("generation_config.json")
        attention = compat.attention_implementation(config)
        with self.explain_errors("its weights must be there, and whole"):
            module, report = self._load(
                model_class,
                config=config,
                dtype=dtype,
                output_loading_info=True,
                # Left to the config or to transformers, these may fetch code from the hub.
                attn_implementation=attention if attention in PLAIN_ATTENTION else None,
                experts_implementation=None,
                use_kernels=False,
            )
        # A masked language model's checkpoint has no pooler, which only a head would need.
        is_bare = module.base_model is module
        missing = [key for key in report["missing_keys"] if not (is_bare and "pooler" in key)]
        if missing and not allows_missing:
            raise self._error(f"its weights lack {len(missing)} tensors, such as {min(missing)}")
        if module.main_input_name == PIXEL_VALUES and len(missing) < len(report["missing_keys"]):
            module.pooler = None  # its random output would be taken for the picture's vector
        return module.eval()

    def load_tokenizer(self, config: Any, options: Mapping[str, Any]) -> Any:
        """It has a token to pad with, which `config` is told of."""
        for name in _TOKENIZER_SETTINGS:
            self.find_file(name)
        is_one_file = self.find_file("tokenizer.json") is not None
        with self.explain_errors("its tokenizer is needed too"):
            tokenizer = self._load(transformers.AutoTokenizer, config=config, **options)
            if self._hub and not is_one_file:  # only its class knows the vocabulary's files
                for name in tokenizer.vocab_files_names.values():
                    self.find_file(name)
                tokenizer = self._load(transformers.AutoTokenizer, config=config, **options)
        # Without its files, transformers makes a tokenizer that knows only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise self._error("it has no tokenizer files")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_token_id
        return tokenizer

    def load_image_processor(self) -> Any:
        """The one that resizes with Pillow, as a program does."""
        if self.find_file(PROCESSOR_SETTINGS) is None:
            raise ValueError(f"it has no {PROCESSOR_SETTINGS}")
        with self.explain_errors(f"its {PROCESSOR_SETTINGS} must be sound"):
            return self._load(transformers.AutoImageProcessor, backend="pil")
