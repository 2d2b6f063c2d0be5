"""Texts as a program's inputs, by the tokenizer that it carries."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from blockwright.program.notes import Notes
from blockwright.runtime.tokenizing.opening import open_tokenizer
from blockwright.runtime.truncation import encode_whole, encode_within
from blockwright.runtime.windows import WindowedText, split_into_windows

TOKENIZER_INPUTS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
}
"""The inputs that a tokenizer gives, with its names for them."""
POOLING_MASK = "pooling_mask"
"""The input of an embedding model that leaves its prompt out of the pooling: 1 for what counts."""


def is_text(given: Any) -> bool:
    if isinstance(given, np.ndarray):
        return given.dtype.kind in "UTO" and given.ndim < 2 and is_text(given.tolist())
    is_list = isinstance(given, list | tuple) and len(given) > 0
    return isinstance(given, str) or (is_list and all(isinstance(text, str) for text in given))


def as_texts(given: Any) -> list[str]:
    given = given.tolist() if isinstance(given, np.ndarray) else given
    return [str(given)] if isinstance(given, str) else list(map(str, given))


def _return_freed_memory() -> None:
    """Parsing a tokenizer frees over half as much memory as it keeps, and glibc would hold that."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Tokenizer:
    """It adds the prompt, and cuts a text at the length limit that was stored with it."""

    def __init__(self, stored: bytes, input_names: Sequence[str], notes: Notes) -> None:
        self._names, self._padding = input_names, notes.padding
        self._inner, self.truncation = open_tokenizer(
            stored, splits_special_tokens=notes.splits_special_tokens
        )
        _return_freed_memory()
        self._prompt, self._pools_prompt = (
            notes.prompts.get(notes.prompt_name, ""),
            notes.pools_prompt,
        )
        self._unpooled_tokens = functools.lru_cache(64)(self._count_unpooled_tokens)
        self.truncated_texts = 0

    def _count_unpooled_tokens(self, prompt: str) -> int:
        if prompt and not self._pools_prompt and POOLING_MASK not in self._names:
            raise ValueError(
                "this model leaves its prompt out of the pooling, which needs an input that the "
                "file lacks; export it again with --prompt"
            )
        if not prompt or POOLING_MASK not in self._names:
            return 0
        (ids,), _ = self._encode([prompt], ["input_ids"])
        added = self._inner.get_added_tokens_decoder()
        return len(ids) - int(ids[-1] in added and added[ids[-1]].special)

    def _encode(
        self, parts: Sequence[str], names: Sequence[str], side: str | None = None
    ) -> tuple[list[np.ndarray], bool]:
        """With whether anything was cut."""
        if self.truncation is None:
            encoding, kept = encode_whole(self._inner, parts), None
        else:
            truncation = self.truncation._replace(side=side) if side else self.truncation
            encoding, kept = encode_within(self._inner, parts, truncation)
        if not len(encoding):
            raise ValueError(f"the text {parts[0][:40]!r} makes no tokens")
        arrays = []
        for name in names:
            field = TOKENIZER_INPUTS["attention_mask" if name == POOLING_MASK else name]
            array = np.array(getattr(encoding, field), np.int64)
            arrays.append(array if kept is None else array[kept])
        return arrays, kept is not None

    def encode(
        self, text: str, *second: str, prompt: str | None = None, is_counted: bool = True
    ) -> list[np.ndarray]:
        """The program's inputs for a text or a pair. `prompt` takes the default's place."""
        arrays, is_cut = self.encode_and_cut([text, *second], prompt)
        self.truncated_texts += is_cut and is_counted
        return arrays

    def encode_and_cut(
        self, parts: Sequence[str], prompt: str | None, side: str | None = None
    ) -> tuple[list[np.ndarray], bool]:
        """With whether tokens were lost. `side` is where, in place of the stored one."""
        prompt = self._prompt if prompt is None else prompt
        arrays, is_cut = self._encode([prompt + parts[0], *parts[1:]], self._names, side)
        if unpooled := self._unpooled_tokens(prompt):
            arrays[self._names.index(POOLING_MASK)][:unpooled] = 0
        return arrays, is_cut

    def inputs_for_ids(self, ids: Sequence[int]) -> list[np.ndarray]:
        """The program's inputs for exactly these tokens."""
        size = self._inner.get_vocab_size()
        if not ids or min(ids) < 0 or max(ids) >= size:
            raise ValueError(f"token ids must be this model's, which are from 0 to {size - 1}")
        fills = {"input_ids": ids, "token_type_ids": 0}
        return [np.full(len(ids), fills.get(name, 1), np.int64) for name in self._names]

    def split(self, parts: Sequence[str], which: int, length: int, overlap: int) -> WindowedText:
        """All of `parts[which]`, in windows of `length` tokens that each hold the other part."""
        fields = {name: TOKENIZER_INPUTS[name] for name in self._names}
        return split_into_windows(self._inner, parts, which, fields, length, overlap)

    def whole_ids(self, text: str, *, adds_special: bool = False) -> list[int]:
        """With no prompt and no limit."""
        return list(encode_whole(self._inner, [text], add_special_tokens=adds_special).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(ids)))

    @property
    def start_ids(self) -> list[int]:
        """The special tokens that come before a text."""
        encoding = self._inner.encode("a")
        return list(encoding.ids[: [*encoding.sequence_ids, 0].index(0)])

    def join_tokens(self, tokens: Sequence[str]) -> str:
        decoder = self._inner.decoder
        return " ".join(tokens) if decoder is None else str(decoder.decode(list(tokens)))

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
