"""The one loader of Hugging Face models, from the hub or a folder. It never runs a model's code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from blockwright.interop import compat
from blockwright.nn.io.saving import FILE_IN_FOLDER, load
from blockwright.tasks import TASKS, Task

# In a folder that `blockwright prune` writes: its settings and result, and its checkpoints.
PRUNE_RECORD = "blockwright-prune.json"
PRUNE_CHECKPOINTS = "unfinished"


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


class ModelLoader:
    """Loads the parts of the model that the user calls `name`. Failures raise `ValueError`."""

    def __init__(self, name: str) -> None:
        self.name, self._folder = name, Path(name).expanduser()
        self._source = str(self._folder) if self._folder.is_dir() else name

    def _error(self, cause: str) -> ValueError:
        return ValueError(f"cannot load model {self.name!r}: {cause}")

    @contextmanager
    def explain_errors(self, advice: str) -> Iterator[None]:
        """Silence transformers, and turn its many kinds of failure into one short message."""
        logging = transformers.utils.logging
        verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__
            if "trust_remote_code" in str(error):
                cause, advice = "it comes with code of its own", "Blockwright never runs such code"
            raise self._error(f"{cause}; {advice}") from error
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()

    def find_file(self, name: str) -> Path | None:
        """A file of the model's, on this machine, or None if it cannot be had."""
        path = compat.find_model_file(self._source, name)
        return Path(path) if path else None

    def load_config(self) -> Any:
        folder = self._folder
        if folder.is_dir():
            if not (folder / "config.json").is_file():
                raise self._error(
                    "its pruning is unfinished; repeat the prune command to resume it"
                    if is_unfinished(folder)
                    else "the folder holds no config.json"
                )
        elif folder.is_file():
            raise self._error("it is a file, and not a folder")
        elif folder.is_absolute() or self.name[:1] in ("", "."):
            raise self._error("there is no such folder")
        with self.explain_errors("give the name of a model on the Hugging Face hub, or a folder"):
            return transformers.AutoConfig.from_pretrained(self._source, trust_remote_code=False)

    def load_saved(self) -> Any:
        """The model that `bw.save` wrote in the folder, or None. It holds its own config."""
        return load(self._folder) if (self._folder / FILE_IN_FOLDER).is_file() else None

    def load_dense(
        self, model_class: Any, *, dtype: Any = torch.float32, allows_missing: bool = False
    ) -> Any:
        """The model in eval mode. With `allows_missing`, weights that it lacks are random."""
        patterns = "model*.safetensors", "pytorch_model*"
        if (self._folder / FILE_IN_FOLDER).is_file() and not any(
            any(self._folder.glob(pattern)) for pattern in patterns
        ):
            raise ValueError(f"model {self.name!r} is already pruned; start from the dense model")
        with self.explain_errors("its weights must be there, and whole"):
            module, report = model_class.from_pretrained(
                self._source, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
        # A masked language model's checkpoint has no pooler, and no embedding here needs one.
        missing = [key for key in report["missing_keys"] if "pooler" not in key]
        if missing and not allows_missing:
            raise self._error(f"its weights lack {len(missing)} tensors, such as {min(missing)}")
        return module.eval()

    def load_tokenizer(self, config: Any) -> Any:
        """It pads on the right, with a token that `config` is told of."""
        with self.explain_errors("its tokenizer is needed too"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._source, config=config, trust_remote_code=False
            )
        # Without its files, transformers makes a tokenizer that knows only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise self._error("it has no tokenizer files")
        tokenizer.padding_side = "right"
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_token_id
        return tokenizer
