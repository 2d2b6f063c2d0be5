"""Texts as a program's inputs, by the tokenizer that it carries."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockwright.core.errors import FormatError, MissingExtraError
from blockwright.core.extras import require
from blockwright.program.definition import Definition

TOKENIZER_INPUTS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
}
"""The inputs that a tokenizer gives, with its names for them."""


def is_text(given: Any) -> bool:
    if isinstance(given, np.ndarray):
        return given.dtype.kind in "UTO" and given.ndim < 2 and is_text(given.tolist())
    is_list = isinstance(given, list | tuple) and len(given) > 0
    return isinstance(given, str) or (is_list and all(isinstance(text, str) for text in given))


def as_texts(given: Any) -> list[str]:
    given = given.tolist() if isinstance(given, np.ndarray) else given
    return [str(given)] if isinstance(given, str) else list(map(str, given))


class Tokenizer:
    """It cuts a text at the length limit that was stored with it."""

    def __init__(self, definition: Definition) -> None:
        if definition.tokenizer is None or not set(definition.input_names) <= set(TOKENIZER_INPUTS):
            raise TypeError(
                f"this program has no tokenizer, so it takes no text, but {definition.signature}"
            )
        tokenizers = require("tokenizers", extra="text", purpose="running a program on text")
        if not tokenizers.__version__.startswith("0."):
            raise MissingExtraError(
                "running a program on text needs tokenizers below version 1, and this is "
                f"{tokenizers.__version__}; install Blockwright with its [text] extra"
            )
        self._names, self._padding = definition.input_names, definition.notes.padding
        try:
            self._inner = tokenizers.Tokenizer.from_buffer(definition.tokenizer.tobytes())
        except BaseException as error:  # a panic in Rust is no Exception
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            raise FormatError(f"the program's tokenizer is damaged: {error}") from None
        self._inner.no_padding()

    def encode(self, *parts: str, names: Sequence[str] = ()) -> list[np.ndarray]:
        """The program's inputs for a text or a pair, or else the inputs of these `names`."""
        # A lone surrogate, as from a bad byte in an argument, is no UTF-8.
        encoding = self._inner.encode(*[part.encode(errors="replace").decode() for part in parts])
        if not encoding.ids:
            raise ValueError(f"the text {parts[0][:40]!r} makes no tokens")
        return [
            np.array(getattr(encoding, TOKENIZER_INPUTS[name]), np.int64)
            for name in names or self._names
        ]

    def encode_batch(self, *given: Any) -> list[np.ndarray]:
        """From a text or a list of them, and perhaps as many second texts."""
        columns = list(map(as_texts, given))
        if len(columns) > 2 or len(set(map(len, columns))) > 1:
            raise ValueError("give one list of texts, or two of equal length for pairs")
        rows = [self.encode(*parts) for parts in zip(*columns, strict=True)]
        longest = max(len(row[0]) for row in rows)
        if not self._padding and any(len(row[0]) < longest for row in rows):
            raise ValueError("this model cannot pad texts to one length; use program.map")
        fills = [self._padding.get(name, 0) for name in self._names]
        return [
            np.stack([pad_to_length(row[i], longest, fill, 0) for row in rows])
            for i, fill in enumerate(fills)
        ]

    def decode_token(self, token_id: int) -> str:
        return str(self._inner.decode([token_id], skip_special_tokens=False))


def pad_to_length(array: np.ndarray, length: int, fill: int, axis: int) -> np.ndarray:
    if array.shape[axis] == length:
        return array
    padded = np.full((*array.shape[:axis], length, *array.shape[axis + 1 :]), fill, array.dtype)
    padded[(slice(None),) * axis + (slice(array.shape[axis]),)] = array
    return padded
