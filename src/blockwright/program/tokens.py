"""The tokens of one line of a program's text, and the sizes and types that they spell."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from blockwright.program import sizes
from blockwright.program.graph import MAX_NESTING, Type, require
from blockwright.program.sizes import Size

Parsed = TypeVar("Parsed")

_TOKEN = re.compile(
    r'"(?:[^"\\]|\\.)*+"|#.*|[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?|[%@]?\w+|>=|\S', re.ASCII
)
_MAX_DIGITS = 19


class TokenReader:
    def __init__(self, text: str, size_names: Collection[str]) -> None:
        self._tokens = [token for token in _TOKEN.findall(text)[::-1] if token[0] != "#"]
        self._size_names = size_names

    def peek(self, offset: int = 0) -> str:
        return self._tokens[-1 - offset] if offset < len(self._tokens) else ""

    def take(self) -> str:
        require(self._tokens, "it ends too soon")
        return str(self._tokens.pop())

    def skip(self, token: str) -> bool:
        return self.peek() == token and bool(self.take())

    def expect(self, token: str) -> None:
        require(self.skip(token), f"expected {token!r}, but found {self.peek()[:40]!r}")

    def end(self) -> None:
        require(not self._tokens, f"expected no more, but found {self.peek()[:40]!r}")

    def read_separated(self, read: Callable[[], Parsed]) -> list[Parsed]:
        """One or more, with commas between them."""
        items = [read()]
        while self.skip(","):
            items.append(read())
        return items

    def read_bracketed(self, brackets: str, read: Callable[[], Parsed]) -> list[Parsed]:
        self.expect(brackets[0])
        items = [] if self.peek() == brackets[1] else self.read_separated(read)
        self.expect(brackets[1])
        return items

    def name(self) -> str:
        token = self.take()
        is_name = token.isidentifier() and token.isascii()
        require(is_name, f"expected a name, but found {token[:40]!r}")
        return token

    def string(self) -> str:
        require(self.peek()[:1] == '"', f"expected a string, but found {self.peek()[:40]!r}")
        return str(json.loads(self.take()))

    def boolean(self) -> bool:
        require(self.peek() in ("true", "false"), "expected true or false")
        return self.take() == "true"

    def json(self) -> Any:
        text, self._tokens = "".join(reversed(self._tokens)), []
        try:
            return json.loads(text)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def real(self) -> float:
        return float("-" * self.skip("-") + self.take())

    def integer(self) -> int:
        sign, token = -1 if self.skip("-") else 1, self.take()
        is_whole = token.isascii() and token.isdecimal() and len(token) <= _MAX_DIGITS
        fits = is_whole and -(2**63) <= sign * int(token) < 2**63
        require(fits, f"{token[:40]!r} is no 64-bit integer")
        return sign * int(token)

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
            arguments = self.read_bracketed("()", lambda: self.size(depth + 1))
            require(len(arguments) == 2, f"{name} takes two sizes")
            return sizes.call(name, *arguments)
        require(name in self._size_names, f"the size {name[:40]!r} was not declared")
        return sizes.size_named(name)

    def type(self) -> Type:
        return Type(self.name(), tuple(self.read_bracketed("[]", self.size)))
