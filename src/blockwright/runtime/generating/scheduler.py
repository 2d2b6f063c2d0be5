"""The running batch. Requests join it and leave it between steps.

It has no thread of its own. Whoever waits for a request runs the next step for all of them, unless
another thread is doing so. A request is let in only when the cache has room for all that it may
come to need, so none ever has to give way.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from blockwright.core.integers import ceil_div
from blockwright.cpu.attention.pages import PAGE_TOKENS
from blockwright.runtime.generating.decoding import Decoding
from blockwright.runtime.generating.pages import PagePool, digest_page
from blockwright.runtime.generating.stepper import (
    MOST_SEQUENCES,
    STEP_TOKENS,
    Part,
    Source,
    Stepper,
    TokenSequence,
)

_MOST_IDLE_TOKENS = 8192
_PAGES_IN_A_STEP = STEP_TOKENS // PAGE_TOKENS + 1
_MOST_DRAFTING = 2  # sequences; with more, a step is no longer bound by reading the weights
_RECHECK_SECONDS = 0.1  # in case the thread that should wake this one is interrupted


class Scheduler:
    def __init__(self, stepper: Stepper) -> None:
        self.stepper, self._changed, self._stepping = (
            stepper,
            threading.Condition(),
            threading.Lock(),
        )
        self._waiting: deque[Decoding] = deque()
        self._running: dict[Decoding, int] = {}
        """With the pages that are set aside for each."""
        self.pool = PagePool(stepper.pages, _MOST_IDLE_TOKENS // PAGE_TOKENS)
        self._sources: dict[Decoding, Source] = {}
        self._was_interrupted = False

    @property
    def tokens_in_use(self) -> int:
        return self.pool.in_use * PAGE_TOKENS

    def _pages_needed(self, request: Decoding) -> int:
        stepper, mask = self.stepper, request.sequences[0].mask if request.sequences else None
        pages = ceil_div(request.rules.prompt_length + request.rules.most_new, PAGE_TOKENS)
        if stepper.window:
            pages = min(pages, ceil_div(stepper.window, PAGE_TOKENS) + _PAGES_IN_A_STEP)
        if mask:
            pages = min(pages, mask.most_pages + _PAGES_IN_A_STEP)
        source = stepper.source_length(request.source) if request.source else 0
        return pages * request.width + ceil_div(source, PAGE_TOKENS)

    def submit(self, request: Decoding) -> None:
        if (needed := self._pages_needed(request)) > self.stepper.pages:
            raise ValueError(
                f"this needs room for {needed * PAGE_TOKENS:,} tokens, but the cache holds "
                f"{self.stepper.pages * PAGE_TOKENS:,}; ask for fewer, or raise cache_tokens "
                "(--cache-tokens in a command)"
            )
        self._waiting.append(request)

    def run_until(self, is_done: Callable[[], object]) -> None:
        while not is_done():
            self.step_or_wait(is_done)

    def step_or_wait(self, is_done: Callable[[], object] = lambda: False) -> None:
        if not self._try(self._step):
            with self._changed:
                if self._stepping.locked() and not is_done():
                    self._changed.wait(_RECHECK_SECONDS)

    def cancel(self, request: Decoding) -> None:
        """Its pages are freed now, or else after the step that is running."""
        request.is_cancelled = True
        self._try(self._retire)

    def _try(self, action: Callable[[], None]) -> bool:
        if not self._stepping.acquire(blocking=False):
            return False
        try:
            if self._was_interrupted:
                self._start_again()
            self._was_interrupted = True
            action()
            self._was_interrupted = False
        finally:
            self._stepping.release()
            with self._changed:
                self._changed.notify_all()
        return True

    def _start_again(self) -> None:
        """After a Ctrl-C, the counts may be half changed. The tokens are enough to rebuild all."""
        self.pool, self._sources = (
            PagePool(self.stepper.pages, _MOST_IDLE_TOKENS // PAGE_TOKENS),
            {},
        )
        self._waiting.extendleft(one for one in reversed(self._running) if one not in self._waiting)
        self._running.clear()

    # Pages

    def fork(self, sequence: TokenSequence) -> TokenSequence:
        for page in sequence.pages[sequence.pages >= 0].tolist():
            self.pool.share(page)
        copies = sequence.tokens.copy(), sequence.pages.copy()
        return replace(sequence, tokens=copies[0], pages=copies[1], digests=[*sequence.digests])

    def drop(self, sequence: TokenSequence) -> None:
        self.pool.release(sequence.pages)

    def _next_digest(self, sequence: TokenSequence) -> bytes:
        first, previous = len(sequence.digests) * PAGE_TOKENS, b"".join(sequence.digests[-1:])
        return digest_page(previous, sequence.tokens[first : first + PAGE_TOKENS])

    def _place(self, sequence: TokenSequence, source: Source | None) -> None:
        """Give it any pages that hold its beginning. Its last token must still run, for logits."""
        sequence.pages, sequence.source = np.full(self.stepper.width, -1, np.int64), source
        sequence.cached, sequence.digests, sequence.logits = 0, [], None
        while not (source or sequence.mask) and sequence.cached + PAGE_TOKENS < len(
            sequence.tokens
        ):
            if (page := self.pool.find(digest := self._next_digest(sequence))) is None:
                break
            sequence.pages[len(sequence.digests)] = self.pool.share(page)
            sequence.digests.append(digest)
            sequence.cached += PAGE_TOKENS
            self._tidy(sequence)

    def _make_room(self, sequence: TokenSequence, count: int) -> None:
        end = ceil_div(sequence.cached + count, PAGE_TOKENS)
        for place in range(sequence.cached // PAGE_TOKENS, end):
            if (page := int(sequence.pages[place])) < 0 or self.pool.is_shared(page):
                shared, sequence.pages[place] = np.array([page]), self.pool.take()
                if page >= 0:
                    self.stepper.copy_page(page, sequence.pages[place])
                    self.pool.release(shared)

    def _tidy(self, sequence: TokenSequence) -> None:
        """Offer its full pages to later prompts, and give up those that it will not read again."""
        full, window = sequence.cached // PAGE_TOKENS, self.stepper.window
        while len(sequence.digests) < full and not (sequence.source or sequence.mask):
            digest = self._next_digest(sequence)
            self.pool.remember(int(sequence.pages[len(sequence.digests)]), digest)
            sequence.digests.append(digest)
        if window and sequence.cached >= window:
            self.pool.release(sequence.pages[: (sequence.cached - window + 1) // PAGE_TOKENS])
        if sequence.mask:
            unread = np.flatnonzero(sequence.mask.last_reader[:full] < full)
            self.pool.release(sequence.pages[unread])
            sequence.pages[unread] = -1

    # Steps

    def _retire(self) -> None:
        for request in [request for request in self._running if request.has_ended]:
            del self._running[request]
            for sequence in request.sequences:
                self.drop(sequence)
            if source := self._sources.pop(request, None):
                self.pool.release(source.pages)

    def _admit(self, request: Decoding) -> None:
        if request.source:
            length = self.stepper.source_length(request.source)
            pages = np.full(self.stepper.source_width, -1, np.int64)
            count = ceil_div(length, PAGE_TOKENS)
            pages[:count] = [self.pool.take() for _ in range(count)]
            self._sources[request] = Source(pages, length)
        for sequence in request.sequences:
            self._place(sequence, self._sources.get(request))
        request.reused_tokens = min(request.sequences[0].cached, request.rules.prompt_length)
        try:
            if request.source:
                self.stepper.encode(request.source, self._sources[request])
        except ValueError as error:
            request.error = error

    def _admit_those_that_fit(self) -> None:
        while self._waiting:
            if not (request := self._waiting[0]).has_ended:
                needed, beams = self._pages_needed(request), sum(one.width for one in self._running)
                has_pages = sum(self._running.values()) + needed <= self.stepper.pages
                if not has_pages or beams + request.width > MOST_SEQUENCES:
                    return
                self._running[request] = needed
                self._admit(request)
            self._waiting.popleft()

    def _choose_parts(self) -> list[Part]:
        """Those with the least to read go first, so a long prompt only fills what is left."""
        pending = [
            (request, sequence)
            for request in self._running
            for sequence in request.sequences
            if sequence.logits is None and not request.has_ended
        ]
        pending.sort(key=lambda pair: len(pair[1].tokens) - pair[1].cached)
        parts, room = [], STEP_TOKENS
        for request, sequence in pending:
            if tokens := sequence.tokens[sequence.cached : sequence.cached + room]:
                is_whole = sequence.cached + len(tokens) == len(sequence.tokens)
                may_draft = is_whole and len(tokens) == 1 and len(pending) <= _MOST_DRAFTING
                draft = request.make_draft(is_wanted=may_draft)
                parts.append(Part(sequence, tokens + draft, is_whole + len(draft)))
                room -= len(tokens) + len(draft)
        return parts

    def _run_parts(self, parts: list[Part]) -> None:
        for part in parts:
            self._make_room(part.sequence, len(part.tokens))
        for (sequence, tokens, wanted), logits in zip(parts, self.stepper.step(parts), strict=True):
            sequence.cached += len(tokens) - max(wanted - 1, 0)
            sequence.logits = logits if wanted else None

    def _step(self) -> None:
        self._retire()
        self._admit_those_that_fit()
        try:
            if parts := self._choose_parts():
                self._run_parts(parts)
        except (ValueError, MemoryError) as error:
            for request in self._running:
                request.error = error
        for request in [request for request in self._running if not request.has_ended]:
            if all(sequence.logits is not None for sequence in request.sequences):
                try:
                    request.advance(self)
                except (ValueError, IndexError) as error:
                    request.error = error
                for sequence in request.sequences:
                    sequence.logits = None
            for sequence in request.sequences:
                self._tidy(sequence)
        self._retire()
