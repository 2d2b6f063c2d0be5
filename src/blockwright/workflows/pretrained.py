"""Loading a text model and its tokenizer from the Hugging Face hub or from a folder."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto
from transformers.utils.hub import cached_file

from blockwright.nn.io.saving import FILE_IN_FOLDER
from blockwright.workflows.output_folder import is_unfinished
from blockwright.workflows.sentences import SentenceSetup

Output = Literal["label", "labels", "score", "next_token", "embedding"]

_MAX_TOKENS = 128
_LONGEST = 1 << 20


@dataclass(frozen=True)
class TextModel:
    module: nn.Module
    tokenizer: Any
    output: Output
    """What the first of the module's outputs stands for."""
    max_tokens: int
    sentences: SentenceSetup
    """How an embedding is made from the tokens' states."""

    def encode(self, sentences: Sequence[str]) -> dict[str, Tensor]:
        return dict(
            self.tokenizer(
                list(sentences),
                padding=True,
                truncation=True,
                max_length=self.max_tokens,
                return_attention_mask=True,
                return_tensors="pt",
            )
        )

    def batches(self, sentences: Sequence[str], size: int) -> list[dict[str, Tensor]]:
        """The sentences in batches of similar length, which need little padding."""
        ordered = sorted(sentences, key=len)
        return [self.encode(ordered[at : at + size]) for at in range(0, len(ordered), size)]


def located(name: str) -> tuple[str, Any]:
    """What to load the model from, and its config."""
    folder = Path(name).expanduser()
    if folder.is_dir() and not (folder / "config.json").is_file():
        cause = "the folder holds no config.json"
        if is_unfinished(folder):
            cause = "its pruning is unfinished; repeat the prune command to resume it"
        raise ValueError(f"cannot load model {name!r}: {cause}")
    if not folder.is_dir() and (folder.is_absolute() or folder.is_file() or name[:1] in ("", ".")):
        cause = "it is a file, and not a folder" if folder.is_file() else "there is no such folder"
        raise ValueError(f"cannot load model {name!r}: {cause}")
    source = str(folder) if folder.is_dir() else name
    with _loading(name, "give the name of a model on the Hugging Face hub, or a folder"):
        return source, transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)


def load_tokenizer(name: str, source: str, config: Any) -> Any:
    """It pads on the right, with a token that `config` is told of."""
    with _loading(name, "its tokenizer is needed too"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, config=config, trust_remote_code=False
        )
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"cannot load model {name!r}: it has no tokenizer files")
    tokenizer.padding_side = "right"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id
    return tokenizer


def _has_dense_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*"))


def load_weights(name: str, source: str, model_class: Any) -> nn.Module:
    if (Path(source) / FILE_IN_FOLDER).is_file() and not _has_dense_weights(Path(source)):
        raise ValueError(f"model {name!r} is already pruned; start from the dense model")
    with _loading(name, "its weights must be there, and whole"):
        module, loaded = model_class.from_pretrained(
            source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    # A masked language model's checkpoint has no pooler, and no embedding here is made with one.
    if missing := sorted(key for key in loaded["missing_keys"] if "pooler" not in key):
        raise ValueError(
            f"cannot load model {name!r}: its weights lack {len(missing)} tensors, "
            f"such as {missing[0]}"
        )
    return module.eval()  # type: ignore[no-any-return]


def sentence_setup(name: str, source: str) -> SentenceSetup:
    with _loading(name, "its sentence-transformers files must be sound"):
        return SentenceSetup.read(source)


def image_size(name: str, source: str) -> tuple[int, int] | None:
    """The height and width that the model's image processor gives, if it has one that says."""
    # Not through AutoImageProcessor, which needs Pillow or torchvision.
    with _loading(name, "its preprocessor_config.json must be sound"):
        file = cached_file(
            source,
            "preprocessor_config.json",
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            _raise_exceptions_for_gated_repo=False,
        )
        settings = json.loads(Path(file).read_bytes()) if file else {}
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


def longest_text(module: Any, tokenizer: Any, asked: int | None) -> int:
    """In tokens. Raises if `asked` is more, or too few."""
    positions = getattr(module.config, "max_position_embeddings", None) or _LONGEST
    table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    # RoBERTa and its relatives number their positions from after the padding's.
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1
    most = int(min(n for n in (tokenizer.model_max_length, positions, _LONGEST) if n > 0))
    least = tokenizer.num_special_tokens_to_add(pair=True) + 2
    if asked is not None and not least <= asked <= most:
        raise ValueError(f"--max-length must be from {least} to {most} here, got {asked}")
    return most


def load_text_model(name: str, max_tokens: int | None = None) -> TextModel:
    """A classifier, causal language model or encoder, in fp32. Runs no code that comes with it."""
    source, config = located(name)
    auto_class, output = _task_of(name, config)
    module = load_weights(name, source, auto_class)
    tokenizer = load_tokenizer(name, source, module.config)
    most = longest_text(module, tokenizer, max_tokens)
    setup = sentence_setup(name, source) if output == "embedding" else SentenceSetup()
    return TextModel(module, tokenizer, output, max_tokens or min(most, _MAX_TOKENS), setup)


def kind_of_classifier(config: Any) -> Output:
    if config.problem_type == "multi_label_classification":
        return "labels"
    return "score" if config.num_labels == 1 or config.problem_type == "regression" else "label"


def is_causal(architecture: str) -> bool:
    return architecture in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def _task_of(name: str, config: Any) -> tuple[Any, Output]:
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        return transformers.AutoModelForSequenceClassification, kind_of_classifier(config)
    if is_causal(architecture):
        return transformers.AutoModelForCausalLM, "next_token"
    # Taking only the encoder of these would throw away what they were trained for.
    has_other_head = architecture.endswith(
        ("Classification", "QuestionAnswering", "MultipleChoice")
    )
    if config.is_encoder_decoder or has_other_head or not hasattr(config, "vocab_size"):
        raise ValueError(
            f"model {name!r} is a {architecture or config.model_type}; "
            "a text classifier, a text encoder or a causal language model is needed"
        )
    return transformers.AutoModel, "embedding"


@contextmanager
def _loading(name: str, advice: str) -> Iterator[None]:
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
        raise ValueError(f"cannot load model {name!r}: {cause}; {advice}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
