"""New tokens as text, in pieces that never split a character or show the start of a stop string."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4


class TextStream:
    """A token's text can depend on its neighbours, so each is decoded together with the last few.

    `before` is the prompt, if the text continues it.
    """

    def __init__(
        self, decode: Callable[[Sequence[int]], str], before: Sequence[int], stops: Sequence[str]
    ) -> None:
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

    def _release(self, count: int) -> None:
        self.pieces += [self._held[:count]] * bool(count)
        self._held = self._held[count:]

    def add(self, token: int) -> bool:
        """Whether a stop string has come. It, and what follows it, are left out."""
        self._tokens.append(token)
        text = self._held = self._held + self._take_new(is_last=False)
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self._release(min(found))
            self._held = ""
            return True
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        self._release(next(starts, len(text)))
        return False

    def finish(self) -> None:
        self._held += self._take_new(is_last=True)
        self._release(len(self._held))
