"""The words of one line of a program's text, and the sizes and types that they spell."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from blockwright.program import sizes
from blockwright.program.graph import MAX_NESTING, Type, require
from blockwright.program.sizes import Size

Item = TypeVar("Item")

_TOKEN = re.compile(
    r'"(?:[^"\\]|\\.)*+"|#.*|[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?|[%@]?\w+|>=|\S', re.ASCII
)
_MOST_DIGITS = 19


class Line:
    def __init__(self, text: str, size_names: Collection[str]) -> None:
        self._words = [word for word in reversed(_TOKEN.findall(text)) if word[0] != "#"]
        self._size_names = size_names

    def peek(self, ahead: int = 0) -> str:
        return self._words[-1 - ahead] if ahead < len(self._words) else ""

    def take(self) -> str:
        require(self._words, "it ends too soon")
        return str(self._words.pop())

    def skip(self, word: str) -> bool:
        return self.peek() == word and bool(self.take())

    def expect(self, word: str) -> None:
        require(self.skip(word), f"expected {word!r}, but found {self.peek()[:40]!r}")

    def end(self) -> None:
        require(not self._words, f"expected no more, but found {self.peek()[:40]!r}")

    def several(self, read: Callable[[], Item]) -> list[Item]:
        items = [read()]
        while self.skip(","):
            items.append(read())
        return items

    def between(self, brackets: str, read: Callable[[], Item]) -> list[Item]:
        self.expect(brackets[0])
        items = [] if self.peek() == brackets[1] else self.several(read)
        self.expect(brackets[1])
        return items

    def name(self) -> str:
        word = self.take()
        require(word.isidentifier() and word.isascii(), f"expected a name, but found {word[:40]!r}")
        return word

    def string(self) -> str:
        require(self.peek()[:1] == '"', f"expected a string, but found {self.peek()[:40]!r}")
        return str(json.loads(self.take()))

    def boolean(self) -> bool:
        require(self.peek() in ("true", "false"), "expected true or false")
        return self.take() == "true"

    def json(self) -> Any:
        text, self._words = "".join(reversed(self._words)), []
        try:
            return json.loads(text)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def real(self) -> float:
        return float("-" * self.skip("-") + self.take())

    def integer(self) -> int:
        sign, word = -1 if self.skip("-") else 1, self.take()
        is_whole = word.isascii() and word.isdecimal() and len(word) <= _MOST_DIGITS
        require(
            is_whole and -(2**63) <= sign * int(word) < 2**63, f"{word[:40]!r} is no 64-bit integer"
        )
        return sign * int(word)

    def size(self, depth: int = 0) -> Size:
        require(depth <= 2 * MAX_NESTING, "a size is nested too deeply")
        total: Size = 0
        sign = -1 if self.skip("-") else 1
        while True:
            term = sign * self._factor(depth)
            while self.skip("*"):
                term = term * self._factor(depth)
                require(not isinstance(term, int) or abs(term) < 2**63, "a size is too large")
            total = total + term
            if self.peek() not in ("+", "-"):
                return total
            sign = -1 if self.take() == "-" else 1

    def _factor(self, depth: int) -> Size:
        if self.peek()[:1].isdigit():
            return self.integer()
        name = self.name()
        if self.peek() == "(":
            arguments = self.between("()", lambda: self.size(depth + 1))
            require(len(arguments) == 2, f"{name} takes two sizes")
            return sizes.call(name, *arguments)
        require(name in self._size_names, f"the size {name[:40]!r} was not declared")
        return sizes.size_named(name)

    def type(self) -> Type:
        return Type(self.name(), tuple(self.between("[]", self.size)))
