"""A tokenizer of `tokenizers` 1, with those members of the earlier interface that we use."""

import operator
from collections.abc import Sequence
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

from blockwright.core.caching import cached_property
from blockwright.runtime.tokenizing.alignment import Aligner, Alignment


class Encoding:
    def __init__(self, owner: "CompiledTokenizer", parts: Sequence[str], encoded: Any) -> None:
        self._owner, self._parts, self._encoded = owner, parts, encoded
        self.ids: list[int] = encoded.ids

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def attention_mask(self) -> list[int]:
        return list(self._encoded.attention_mask)

    @property
    def type_ids(self) -> list[int]:
        return list(self._encoded.type_ids)

    @property
    def tokens(self) -> list[str]:
        return list(map(self._owner.id_to_token, self.ids))

    @cached_property
    def _places(self) -> list[range]:
        """Of each text's tokens."""
        before, between, after = self._owner.special_counts[len(self._parts)]
        end = len(self) - after
        if len(self._parts) == 1:
            return [range(before, end)]
        middle = before + len(self._owner.encode(self._parts[0], add_special_tokens=False))
        return [range(before, middle), range(middle + between, end)]

    def _spread(self, rows: Sequence[Sequence[Any]], special: Any) -> list[Any]:
        found = [special] * len(self)
        for places, row in zip(self._places, rows, strict=True):
            found[places.start : places.stop] = row
        return found

    @property
    def sequence_ids(self) -> list[int | None]:
        return self._spread([[n] * len(places) for n, places in enumerate(self._places)], None)

    @cached_property
    def _alignments(self) -> list[Alignment]:
        tokens = self.tokens
        return [
            self._owner.aligner.align(part, tokens[places.start : places.stop])
            for part, places in zip(self._parts, self._places, strict=True)
        ]

    @property
    def offsets(self) -> list[tuple[int, int]]:
        return self._spread([alignment.offsets for alignment in self._alignments], (0, 0))

    @property
    def word_ids(self) -> list[int | None]:
        return self._spread([alignment.words for alignment in self._alignments], None)


def _count_shared(first: Sequence[int], second: Sequence[int]) -> int:
    """At their starts."""
    return sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))


class CompiledTokenizer:
    def __init__(self, library: Any, compiled: Any, stored: bytes, splits_special: bool) -> None:
        self._library, self._compiled = library, compiled
        self._stored, self._splits_special = stored, splits_special
        self.decode, self.get_vocab_size = compiled.decode, compiled.get_vocab_size
        self.id_to_token, self.token_to_id = compiled.id_to_token, compiled.token_to_id

    def get_added_tokens_decoder(self) -> dict[int, Any]:
        return dict(self._compiled.added_tokens)

    def encode(self, *parts: str, add_special_tokens: bool = True) -> Encoding:
        encoded = self._compiled.encode(
            parts if len(parts) > 1 else parts[0],
            add_special_tokens=add_special_tokens,
            encode_special_tokens=self._splits_special,
        )
        return Encoding(self, parts, encoded)

    def encode_batch(self, items: Sequence[Any], **options: bool) -> list[Encoding]:
        return [self.encode(*([x] if isinstance(x, str) else x), **options) for x in items]

    encode_batch_fast = encode_batch

    @cached_property
    def special_counts(self) -> dict[int, tuple[int, int, int]]:
        """The special tokens before, between and after one text, and two."""
        return {texts: self._count_special_tokens(texts) for texts in (1, 2)}

    def _count_special_tokens(self, texts: int) -> tuple[int, int, int]:
        blanks = [""] * (texts - 1)
        bare, first, last = (
            self.encode(*parts).ids for parts in (["", *blanks], ["a", *blanks], [*blanks, "a"])
        )
        before = _count_shared(bare, first)
        after = min(_count_shared(bare[::-1], last[::-1]), len(bare) - before)
        return before, len(bare) - before - after, after

    @cached_property
    def _settings(self) -> Any:
        """Read again, since they take much memory and few tasks need them."""
        return self._library.Tokenizer.from_str(self._stored.decode())

    @cached_property
    def aligner(self) -> Aligner:
        return Aligner(self._library, self._settings, self._stored)

    @property
    def model(self) -> SimpleNamespace:
        return SimpleNamespace(unk_token=self.aligner.unknown_token)

    @property
    def decoder(self) -> SimpleNamespace | None:
        return None if self._settings.decoder is None else SimpleNamespace(decode=self._join)

    def _join(self, pieces: Sequence[str]) -> str:
        """The library decodes only ids, and these need not be in the vocabulary."""
        ids = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
        joiner = self._library.Tokenizer(self._library.models.WordLevel(ids))
        joiner.decoder = self._settings.decoder
        return str(joiner.compile().decode([ids[piece] for piece in pieces]))
