"""Calling a program's `step` and `encode` on one cache.

Counts are rounded up to a few sizes, and the tables keep their shapes, so a few plans serve every
call. A filler token belongs to no sequence.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.core.integers import ceil_div, next_power_of_two, round_up
from blockwright.cpu.attention.pages import PAGE_TOKENS
from blockwright.program import stepping
from blockwright.program.definition import Definition
from blockwright.program.notes import MASK
from blockwright.program.operators import PagedAttention
from blockwright.runtime.generating.page_masks import PageMask
from blockwright.runtime.state import State

STEP_TOKENS = 256
"""The most in one call. More would read the weights less often, but push activations out of L2."""
MOST_SEQUENCES = 64

_USUAL_CACHE_BYTES = 1 << 31
_ALL_VISIBLE = np.full((1, 1), -1, np.int64)
_SOURCE_STEP = 16


class StatefulProgram(Protocol):
    """What is needed of a `Program`, which cannot be imported here, since it looks up its task."""

    @property
    def _definition(self) -> Definition: ...
    def _new_state(self, entries: Mapping[str, Definition], sizes: Mapping[str, int]) -> State: ...


class Source(NamedTuple):
    """What an encoder made of one input."""

    pages: np.ndarray
    length: int


@dataclass(eq=False)
class TokenSequence:
    tokens: list[int]
    pages: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """Its row of the table."""
    cached: int = 0
    """How many of the tokens have their keys and values there."""
    digests: list[bytes] = field(default_factory=list)
    """Of its full pages."""
    logits: np.ndarray | None = None
    """Once it is all cached: after its last token, and after each of a draft's."""
    source: Source | None = None
    mask: PageMask | None = None


class Part(NamedTuple):
    """Tokens that follow a sequence's cached ones. The last `wanted` of them get logits."""

    sequence: TokenSequence
    tokens: list[int]
    wanted: int


def _round_count(count: int) -> int:
    """To 1, 2, 3, 4, 6, 8, 12 and so on."""
    return round_up(count, max(next_power_of_two(count) // 4, 1))


def _limit_of(definition: Definition, name: str) -> int:
    return definition.ranges[str(definition.inputs[name].shape[1])][1]


class Stepper:
    """`cache` is a dtype in place of the file's, and `cache_tokens` the room for all sequences."""

    def __init__(
        self, program: StatefulProgram, cache: str | None = None, cache_tokens: int | None = None
    ) -> None:
        definition, entries = program._definition, program._definition.entries
        try:
            entries = stepping.with_cache_type(entries, cache) if cache else entries
            self._step, self._encode = entries[stepping.STEP], entries.get(stepping.ENCODE)
            self.context = _limit_of(
                definition, stepping.DECODER_IDS if self._encode else "input_ids"
            )
            self.vocabulary = int(self._step.outputs["logits"].dims[1])
            self.source_limit = self._find_source_limit()
            given = self._step.graph.inputs[: -len(self._step.state)]
            if [x.dtype for x in given] != ["int64"] * (8 if self._encode else 6):
                raise TypeError
        except (LookupError, TypeError):
            raise FormatError("its entries are not those that generating needs") from None
        self.width = ceil_div(self.context, PAGE_TOKENS)
        self.source_width = ceil_div(self.source_limit, PAGE_TOKENS)
        caches = (
            self._step.inputs[name].bind_sizes({stepping.PAGES: 1}) for name in self._step.state
        )
        self.page_bytes = sum(given.nbytes for given in caches)
        usual = min(
            _USUAL_CACHE_BYTES // self.page_bytes, MOST_SEQUENCES * (self.width + self.source_width)
        )
        self.pages = ceil_div(cache_tokens, PAGE_TOKENS) if cache_tokens else max(usual, 1)
        self._state = program._new_state(entries, {stepping.PAGES: self.pages})
        self._own_caches = [
            x for name, x in self._state.buffers.items() if name.startswith(stepping.CACHE)
        ]
        attention = [node for node in self._step.graph.nodes if isinstance(node.op, PagedAttention)]
        windows = [node.op.window for node in attention if node.inputs[1].node]  # type: ignore[attr-defined,union-attr]
        self.window: int | None = max(windows) if all(windows) and windows else None
        """How far back any of its layers looks, if they all have a limit."""

    def _find_source_limit(self) -> int:
        if self._encode is None:
            return 0
        (length,) = self._encode.inputs["owners"].shape
        return length if isinstance(length, int) else self._encode.ranges[str(length)][1]

    def source_length(self, given: Mapping[str, np.ndarray]) -> int:
        return len(given["input_ids"]) if "input_ids" in given else self.source_limit

    def encode(self, given: Mapping[str, np.ndarray], source: Source) -> None:
        """`given` is one item's inputs."""
        assert self._encode is not None
        count = min(round_up(source.length, _SOURCE_STEP), self.source_limit)
        is_real = np.arange(count) < source.length
        inputs = {name: array[None] for name, array in given.items()}
        if "input_ids" in given:
            inputs["input_ids"] = np.pad(inputs["input_ids"], ((0, 0), (0, count - source.length)))
            inputs[MASK] = is_real[None].astype(np.int64)
        self._state.run(stepping.ENCODE, **inputs, owners=is_real - 1, table=source.pages[None])

    def copy_page(self, page: int, to: int) -> None:
        for cache in self._own_caches:
            cache[to] = cache[page]

    def _find_visible(self, parts: Sequence[Part], count: int) -> np.ndarray:
        if not any(part.sequence.mask for part in parts):
            return _ALL_VISIBLE
        visible, first = np.full((count, self.width), -1, np.int64), 0
        for sequence, tokens, _ in parts:
            for offset in range(len(tokens)) if sequence.mask else ():
                visible[first + offset] = sequence.mask.words(sequence.cached + offset, self.width)  # type: ignore[union-attr]
            first += len(tokens)
        return visible

    def step(self, parts: Sequence[Part]) -> list[np.ndarray]:
        """Each part's wanted logits. Its sequence must have the pages for its tokens."""
        count = _round_count(sum(len(part.tokens) for part in parts))
        ids, positions, owners, ends = np.zeros((4, count), np.int64)
        table, sources = (
            np.empty((MOST_SEQUENCES, n), np.int64) for n in (self.width, self.source_width)
        )
        wanted, end = list[int](), 0
        for owner, (sequence, tokens, rows) in enumerate(parts):
            own = slice(end, end := end + len(tokens))
            ids[own], owners[own], table[owner] = tokens, owner, sequence.pages
            positions[own] = range(sequence.cached, sequence.cached + len(tokens))
            wanted += range(end - rows, end)
            if sequence.source:
                sources[owner], ends[own] = sequence.source.pages, sequence.source.length - 1
        owners[end:] = -1
        picked = np.array(wanted + [0] * (_round_count(len(wanted) or 1) - len(wanted)), np.int64)
        inputs = [ids, positions, owners, table, self._find_visible(parts, count), picked]
        (logits,) = self._state._run(stepping.STEP, inputs + [sources, ends] * bool(self._encode))
        edges = accumulate((part.wanted for part in parts), initial=0)
        return [logits[first:end] for first, end in pairwise(edges)]
