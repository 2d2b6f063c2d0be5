"""New tokens as text, in pieces that never split a character or show the start of a stop string."""

import re
from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
_SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"
_SHORT_WORDS = re.compile(r"(?: [^ ]{0,2})+\Z")  # which may yet become one of `_SPACED`


class TextStream:
    """A token's text can depend on its neighbours, so each is decoded together with the last few.

    `before` is the prompt, if the text continues it. If it `cleans`, spaces before punctuation go,
    as with transformers' `clean_up_tokenization_spaces`.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        before: Sequence[int],
        stops: Sequence[str],
        *,
        cleans: bool = False,
    ) -> None:
        self._cleans, self._unsettled = cleans, ""
        self._decode, self._stops, self._held = decode, stops, ""
        self._tokens = list(before[-_CONTEXT_TOKENS:])
        self._read = len(self._tokens)
        self.pieces: list[str] = []

    def _take_new(self, *, is_last: bool) -> str:
        old, whole = self._decode(self._tokens[: self._read]), self._decode(self._tokens)
        if len(whole) <= len(old) or (whole.endswith(_UNFINISHED) and not is_last):
            return ""
        self._tokens = self._tokens[self._read :]
        self._read = len(self._tokens)
        return whole[len(old) :]

    def _hold_new(self, *, is_last: bool) -> str:
        new = self._take_new(is_last=is_last)
        if self._cleans:
            new = self._unsettled + new
            ending = None if is_last else _SHORT_WORDS.search(new)
            self._unsettled = ending[0] if ending else ""
            new = new.removesuffix(self._unsettled)
            for spaced in _SPACED:
                new = new.replace(spaced, spaced.strip())
        self._held += new
        return self._held

    def _release(self, count: int) -> None:
        self.pieces += [self._held[:count]] * bool(count)
        self._held = self._held[count:]

    def _cut_at_stop(self, text: str) -> bool:
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self._release(min(found))
            self._held = self._unsettled = ""
        return bool(found)

    def add(self, token: int) -> bool:
        """Whether a stop string has come. It, and what follows it, are left out."""
        self._tokens.append(token)
        if self._cut_at_stop(text := self._hold_new(is_last=False)):
            return True
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        self._release(next(starts, len(text)))
        return False

    def finish(self) -> None:
        if not self._cut_at_stop(text := self._hold_new(is_last=True)):
            self._release(len(text))
