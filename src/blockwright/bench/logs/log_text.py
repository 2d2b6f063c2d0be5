"""A log as its tool wrote it, without what terminals, launchers and editors added."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockwright.bench.results import Problem
from blockwright.core.errors import FormatError

MAX_FILE_BYTES = 2**28

# Every repeat is bounded, so that no line takes more than linear time.
_COLOUR = re.compile(r"\x1b(?:\[[0-9;?]{0,32}[ -/]{0,4}[@-~]|\(B)")
_PREFIXES = (
    r"\[[^]\n]{1,99}\]<std(?:out|err)>: ?",  # Open MPI
    r"\[(?:rank|default)?\d{1,9}\]:? ?",  # MPICH, torchrun
    r"\[pod/[^]\n]{1,255}\] ",  # kubectl
    r" {0,9}\d{1,9}:(?: |$)",  # srun
    r"[A-Za-z][A-Za-z_-]{0,32}\d[\w.-]{0,99} \d{1,9}:(?: |$)",  # PALS
    r"\([\w.:]{0,99} ?pid=\d{1,9}[^)\n]{0,99}\) ?",  # Ray
    r"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[-+]\d\d:?\d\d)?\]?:?(?: |$)",
    r"\[\d\d:\d\d:\d\d(?:\.\d{1,9})?\] ?",
    r"[\w.-]{1,99} {1,32}\|(?: |$)",  # Docker Compose
)
_PREFIX = re.compile(f"^(?:{'|'.join(_PREFIXES)}){{1,4}}", re.MULTILINE)
_HOST = re.compile(r"^(?!Copy|Scale|Add|Triad)(\[?[\w.-]{1,99}[]:]:?)(?: |$)", re.MULTILINE)
_JSON_START = re.compile(r'^[ \t]{0,99}\{\s{0,99}"(?=[^"\n]{0,99}"\s{0,9}:)', re.MULTILINE)
_NUMBER = re.compile(r"\d{1,20}(?:\.\d{0,20})?(?:[eE][-+]?\d{1,2})?")
# How Open MPI, MPICH, Slurm, a shell and ROCm say that a process died.
_CRASHES = (
    "exited with non-zero status|exited on signal|MPI_ABORT was invoked"
    "|time limit for job execution|BAD TERMINATION OF|srun: error: [^:\n]{1,255}: task"
    "|CANCELLED AT |Segmentation fault|core dumped|terminate called|Memory access fault by GPU"
)


class UnknownLogError(FormatError):
    """No reader recognises the file."""


def is_number(word: str) -> bool:
    return _NUMBER.fullmatch(word) is not None and word.isascii()


def count_decimals(word: str) -> int:
    return len(word.partition(".")[2])


def _split_by_host(text: str) -> dict[str, str]:
    """pdsh starts every line with "host: ". A tool starts only a few with any one word."""
    counts, lines = Counter(_HOST.findall(text)), text.split("\n")
    least = max(min(4, sum(map(bool, lines))), 2)
    by_host: dict[str, list[str]] = {word: [] for word, count in counts.items() if count >= least}
    if 2 * sum(counts[word] for word in by_host) <= text.count("\n"):
        return {"": text}
    current = next(iter(by_host.values()))
    for line in lines:
        if (match := _HOST.match(line)) and match[1] in by_host:
            current, line = by_host[match[1]], line[match.end() :]
        current.append(line)
    return {word.strip("[]:"): "\n".join(own) for word, own in by_host.items()}


@dataclass(frozen=True)
class Log:
    name: str
    text: str
    hosts: tuple[str, ...] = ()
    """If several wrote it. Their lines are then in `text` one host after another."""

    @classmethod
    def read(cls, path: Path) -> "Log":
        is_long = path.is_file() and path.stat().st_size > MAX_FILE_BYTES
        with path.open("rb") as file:
            data = b"" if is_long else file.read(MAX_FILE_BYTES + 1)
        if is_long or len(data) > MAX_FILE_BYTES:
            raise FormatError(f"{path} is over the limit of {MAX_FILE_BYTES} bytes")
        if data.startswith((b"\x1f\x8b", b"PK\x03\x04")):
            raise FormatError(f"{path} is compressed; unpack it first")
        text = data.decode(json.detect_encoding(data), "replace").lstrip("\ufeff").rstrip("\x1a")
        text = re.sub(r"\r{1,9}\n|\r", "\n", _COLOUR.sub("", text)).replace("\xa0", " ")
        by_host = _split_by_host(_PREFIX.sub("", text))
        return cls(str(path), "\n".join(by_host.values()), tuple(by_host) * (len(by_host) > 1))

    def lines(self) -> Iterator[tuple[int, str]]:
        return enumerate(map(str.strip, self.text.split("\n")), 1)

    def find_json_objects(self) -> list[tuple[int, dict[str, Any]]]:
        """The JSON objects among other lines, each with the line that it starts on."""
        objects, start, end, line = [], 0, 0, 1
        while match := _JSON_START.search(self.text, end):
            previous, start = start, self.text.index("{", match.start())
            line += self.text.count("\n", previous, start)
            try:
                data, end = json.JSONDecoder().raw_decode(self.text, start)
            except json.JSONDecodeError as error:
                cause = f"the JSON is cut short or damaged: {error.msg}"
                raise self.error(error.lineno, cause) from None
            except (RecursionError, ValueError):
                raise self.error(line, "the JSON is too deep, or has too long a number") from None
            objects.append((line, data))
        return objects

    def find_faults(
        self, name: str, device: str, *, wrong: str = "", failed: str = ""
    ) -> Iterator[Problem]:
        """The first line that tells of a wrong value, and the first that tells of a failure.

        The patterns are for the tool's own words. Those of launchers are always looked for.
        """
        patterns: Any = {"wrong": wrong, "failed": "|".join(filter(None, (failed, _CRASHES)))}
        for kind, pattern in patterns.items():
            if match := pattern and re.search(pattern, self.text, re.MULTILINE):
                start = max(self.text.rfind("\n", 0, match.start()) + 1, match.start() - 100)
                line = " ".join(self.text[start : start + 240].partition("\n")[0].split())
                number = self.text.count("\n", 0, start) + 1
                yield Problem(name, kind, f"{self.name}, line {number}: {line}", device=device)

    def read_figure(self, line: int, word: str, decimals: int = 0) -> float:
        """A number that its tool prints with so many decimals. With fewer, it was cut."""
        if not is_number(word) or count_decimals(word) < decimals:
            raise self.error(line, f"{word[:40]!r} is cut short, or is no number")
        return float(word)

    @property
    def last_line(self) -> int:
        return self.text.rstrip().count("\n") + 1

    def error(self, line: int, cause: str) -> FormatError:
        return FormatError(f"{self.name}, line {line}: {cause}")
