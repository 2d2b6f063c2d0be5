"""The one loader of Hugging Face models, from the hub or a folder. It never runs a model's code."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils.import_utils import is_peft_available

from blockwright.formats.model_files import PROCESSOR_SETTINGS, PYTORCH_WEIGHTS, ModelFiles
from blockwright.formats.preprocessing import PIXEL_VALUES
from blockwright.interop import compat
from blockwright.nn.io.architecture import PLAIN_ATTENTION
from blockwright.nn.io.saving import FILE_IN_FOLDER, load
from blockwright.tasks import Task, recognise_task

# In a folder that `blockwright prune` writes: its settings and result, and its checkpoints.
PRUNE_RECORD = "blockwright-prune.json"
PRUNE_CHECKPOINTS = "unfinished"

# transformers takes a file that it fails to fetch for one that the model lacks, so these are
# fetched before it looks for them.
_TOKENIZER_SETTINGS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"


def is_unfinished(folder: Path) -> bool:
    return (folder / PRUNE_RECORD).is_file() and (folder / PRUNE_CHECKPOINTS).is_dir()


def architecture_of(config: Any) -> str:
    return str((config.architectures or [""])[0])


def find_task(architecture: str, config: Any) -> Task | None:
    return recognise_task(architecture, config, lambda name: getattr(modeling_auto, name).values())


class ModelLoader(ModelFiles):
    """Loads a model's parts with transformers."""

    @contextmanager
    def explain_errors(self, advice: str = "") -> Iterator[None]:
        """It silences transformers too."""
        logging = transformers.utils.logging
        verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            with super().explain_errors(advice):
                yield
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()

    def _load(self, cls: Any, **options: Any) -> Any:
        source = str(self.folder or self.name)
        return cls.from_pretrained(source, revision=self.commit, trust_remote_code=False, **options)

    def load_config(self) -> Any:
        if self.folder and not self.find_file("config.json"):
            raise self.error(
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
            raise self.error(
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
                raise self.error(
                    f"its quantization_config says that its weights are in {method or 'a narrow'} "
                    "format; start from the model in floating point"
                )
            quantization["dequantize"] = True
        any(map(self.find_file, PYTORCH_WEIGHTS))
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
            raise self.error(f"its weights lack {len(missing)} tensors, such as {min(missing)}")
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
            raise self.error("it has no tokenizer files")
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
