"""Where each token lies in its text, and which word it is of, for `tokenizers` 1.

The tokens' bytes are matched against the normalised text. The tokenizer's own normaliser and
splitter say what that text is, and where its words end. A token that does not match is an error.
"""

import bisect
import functools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_MARKED_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SPACE = ord(" ")
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary spells these bytes as themselves, and the others from U+0100 on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(number): byte
    for number, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE_BYTES}), 256)
}
_JOINING = re.compile("[\u1160-\u11ff\uff9e\uff9f]")  # Hangul's later letters, and kana's voicing
_SPACES = re.compile(rb"(?:\s|\xc2[\x85\xa0]|\xe2\x80[\x80-\x8a\xa8\xa9\xaf]|\xe3\x80\x80)*")
_CHARACTER = re.compile(rb".[\x80-\xbf]*", re.DOTALL)
_WORD_CONTEXT = 48  # characters


class Alignment(NamedTuple):
    offsets: list[tuple[int, int]]
    words: list[int]


def _end_of(pattern: re.Pattern[bytes], normal: bytes, at: int) -> int:
    return found.end() if (found := pattern.match(normal, at)) else at


def _split_into_clusters(text: str) -> Iterator[tuple[int, int]]:
    """A character and its marks, which a normaliser may compose."""
    starts = [
        place
        for place, char in enumerate(text)
        if not place or not (unicodedata.category(char)[0] == "M" or _JOINING.match(char))
    ]
    return zip(starts, [*starts[1:], len(text)], strict=False)


class Aligner:
    def __init__(self, library: Any, settings: Any, stored: bytes) -> None:
        """`settings` is the library's `Tokenizer` of `stored`."""
        spelt = {f"<0x{byte:02X}>": byte for byte in range(256)}
        normaliser = library.Tokenizer(library.models.BPE(spelt, [], byte_fallback=True))
        counter = library.Tokenizer(library.models.WordLevel({"?": 0}, "?"))
        normaliser.normalizer = counter.normalizer = settings.normalizer
        if type(settings.piece_normalizer).__name__ == "Metaspace":  # and not an added space
            counter.piece_normalizer = settings.piece_normalizer
        counter.pre_tokenizer = settings.pre_tokenizer
        self._normaliser, self._counter, self._byte_tokens = (
            normaliser.compile(),
            counter.compile(),
            spelt,
        )
        self._normalise = functools.lru_cache(1 << 14)(self._normalise_cluster)

        saved = json.loads(stored)
        model, splitting = saved["model"], json.dumps(saved.get("pre_tokenizer"))
        self._added = {token["content"] for token in saved.get("added_tokens") or ()}
        self._prefix = model.get("continuing_subword_prefix") or ""
        self._suffix = model.get("end_of_word_suffix") or ""
        self._is_byte_level = bool(model.get("byte_level")) or '"ByteLevel"' in splitting
        self._drops_spaces = bool(re.search('"(BertPreTokenizer|Whitespace(Split)?)"', splitting))
        self._trims = '"trim_offsets": true' in json.dumps(saved.get("post_processor"))
        self._loses_whole_words = type(settings.model).__name__ in ("WordPiece", "WordLevel")
        number = model.get("unk_id")
        self.unknown_token = model.get("unk_token") if number is None else model["vocab"][number][0]

    def _normalise_cluster(self, cluster: str) -> bytes:
        if cluster.isspace():  # a normaliser may strip it, as the end of a text
            plain = self._normalise_cluster(f"a{cluster}a")
            return plain[plain.find(b"a") + 1 : -1]
        normal = bytes(self._normaliser.encode(cluster).ids).decode()
        is_prepended = normal.startswith(_MARKED_SPACE) and cluster != _MARKED_SPACE
        return normal[is_prepended:].replace(_MARKED_SPACE, self._space).encode()

    @property
    def _space(self) -> str:
        return _MARKED_SPACE if self._is_byte_level else " "

    def _count_words(self, text: str) -> int:
        return len(self._counter.encode(text))

    def _spell(self, token: str, is_first: bool) -> bytes:
        if self._is_byte_level:
            return (
                token.encode() if token in self._added else bytes(map(_BYTE_OF.__getitem__, token))
            )
        if token in self._byte_tokens:
            return bytes([self._byte_tokens[token]])
        bare = (token if is_first else token.removeprefix(self._prefix)).removesuffix(self._suffix)
        return (bare or token).replace(_MARKED_SPACE, " ").encode()

    def _find_word_end(self, text: str, start: int) -> int:
        """Where the next word begins."""

        def is_past(end: int) -> bool:
            return self._count_words(text[start:end]) > 1

        end = start + 1
        while end < len(text) and not is_past(end):
            end = min(start + 2 * (end - start), len(text))
        return start + bisect.bisect(range(start + 1, end + 1), False, key=is_past)

    def _normalise_text(self, text: str) -> tuple[bytes, list[tuple[int, int]]]:
        """With the characters that each byte came from."""
        normal, origins = bytearray(), list[tuple[int, int]]()
        for start, end in _split_into_clusters(text):
            whole, apart = (
                self._normalise(text[start:end]),
                [*map(self._normalise, text[start:end])],
            )
            normal += whole
            if whole == b"".join(apart):
                origins += [(i, i + 1) for i, piece in enumerate(apart, start) for _ in piece]
            else:
                origins += [(start, end)] * len(whole)
        return bytes(normal), [*origins, (len(text), len(text))]

    def _match(self, token: str, normal: bytes, at: int) -> tuple[int, int] | None:
        """The bytes that it covers. A space that a splitter added covers none."""
        spelt, after = self._spell(token, at == 0), _end_of(_SPACES, normal, at)
        if not self._drops_spaces and normal.startswith(spelt, at):
            return at, at + len(spelt)
        if not normal.startswith(bare := spelt.lstrip(b" "), after):
            return None
        has_space = bare != spelt and after > at and not self._drops_spaces
        return after - has_space, after + len(bare)

    def _skip_unknown(self, normal: bytes, at: int, following: str | None) -> int:
        """Unknown characters in a row are one token, unless the following one is unknown too."""
        while (at := _end_of(_CHARACTER, normal, at)) < len(normal) and normal[at] != _SPACE:
            is_space = self._drops_spaces and _end_of(_SPACES, normal, at) > at
            if is_space or following == self.unknown_token:
                break
            if following and normal.startswith(self._spell(following, False), at):
                break
        return at

    def _find_offsets(self, text: str, tokens: Sequence[str]) -> Iterator[tuple[int, int]]:
        (normal, origins), at = self._normalise_text(text), 0
        for token, following in zip(tokens, [*tokens[1:], None], strict=False):
            start = origins[first := _end_of(_SPACES, normal, at)][0]
            is_unknown = token == self.unknown_token and at < len(normal)
            if token in self._added and text.startswith(token, start):
                at = bisect.bisect_left(origins, (start + len(token), 0), first)
            elif is_unknown and self._loses_whole_words:
                at = bisect.bisect_left(origins, (self._find_word_end(text, start), 0), first)
                at = first + len(normal[first:at].rstrip())
            elif is_unknown:
                first = first if self._drops_spaces or normal[at] == _SPACE else at
                at = self._skip_unknown(normal, first, following)
            elif found := self._match(token, normal, at):
                first, at = found
            else:
                raise ValueError(
                    f"cannot find where the token {token!r} lies in {text[start:][:40]!r}; an "
                    "older library says so itself: pip install 'tokenizers<1'"
                )
            yield origins[first][0], origins[max(at - 1, first)][1]

    def _number_words(
        self, text: str, tokens: Sequence[str], offsets: Sequence[tuple[int, int]]
    ) -> Iterator[int]:
        """A word begins where a cut would make no more words. An added token is one."""
        word, word_start, last_end = -1, 0, 0
        are_added = [
            token.strip() in self._added and token.strip() == text[start:end].strip()
            for token, (start, end) in zip(tokens, offsets, strict=True)
        ]
        are_added, marks_words = [True, *are_added, True], self._count_words("a a") > 1
        for number, (start, end) in enumerate(offsets):
            was_added, is_added, ends_piece = are_added[number : number + 3]
            before = text[max(word_start, start - _WORD_CONTEXT) : start]
            # A splitter leaves the last of some spaces to what follows them.
            after = text[start : end + (text[start:end].isspace() and not ends_piece)]
            apart = self._count_words(before) + self._count_words(after)
            is_cut = start >= last_end and self._count_words(before + after) >= apart
            is_marked = marks_words and tokens[number].startswith(_MARKED_SPACE)
            if is_added or was_added or is_cut or is_marked:
                word, word_start = word + 1, start
            last_end = end
            yield word

    def align(self, text: str, tokens: Sequence[str]) -> Alignment:
        offsets = list(self._find_offsets(text, tokens))
        words = list(self._number_words(text, tokens, offsets))
        for number, (start, end) in enumerate(offsets if self._trims else ()):
            start = end - len(text[start:end].lstrip(" "))
            offsets[number] = start, start + len(text[start:end].rstrip(" "))
        return Alignment(offsets, words)
