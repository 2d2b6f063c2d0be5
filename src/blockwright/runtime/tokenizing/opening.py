"""A stored `tokenizer.json` as a tokenizer that neither pads nor cuts."""

import json
from typing import Any

from blockwright.core.errors import FormatError
from blockwright.core.extras import require
from blockwright.runtime.tokenizing.compiled import CompiledTokenizer
from blockwright.runtime.truncation import Truncation

_OUR_STRATEGY = "longest_first"  # any other is left to the library


def store_with_limit(saved: dict[str, Any], max_tokens: int, side: str) -> bytes:
    """It is edited as JSON, since `tokenizers` 1 writes what earlier ones cannot read."""
    cutting = {"max_length": max_tokens, "strategy": "LongestFirst", "stride": 0}
    limited = saved | {"padding": None, "truncation": cutting | {"direction": side.capitalize()}}
    return json.dumps(limited, ensure_ascii=False, separators=(",", ":")).encode()


def _open_version_0(library: Any, stored: bytes, splits: bool) -> tuple[Any, Truncation | None]:
    tokenizer, truncation = library.Tokenizer.from_buffer(stored), None
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = splits
    if (saved := tokenizer.truncation) and saved["strategy"] == _OUR_STRATEGY:
        truncation = Truncation(saved["max_length"], saved["direction"])
        tokenizer.no_truncation()
    return tokenizer, truncation


def _open_version_1(library: Any, stored: bytes, splits: bool) -> tuple[Any, Truncation | None]:
    settings, truncation = library.Tokenizer.from_str(stored.decode()), None
    settings.padding = None
    if (saved := settings.truncation) and saved.strategy == _OUR_STRATEGY:
        truncation, settings.truncation = Truncation(saved.max_length, saved.direction), None
    return CompiledTokenizer(library, settings.compile(), stored, splits), truncation


def open_tokenizer(stored: bytes, *, splits_special_tokens: bool) -> tuple[Any, Truncation | None]:
    """With the length limit that was stored in it."""
    library = require("tokenizers", extra="text", purpose="running a program on text")
    opener = _open_version_0 if library.__version__.startswith("0.") else _open_version_1
    try:
        return opener(library, stored, splits_special_tokens)
    except BaseException as error:  # a panic in Rust is no Exception
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        raise FormatError(
            f"the tokenizer is damaged, or tokenizers {library.__version__} cannot read it: {error}"
        ) from None
