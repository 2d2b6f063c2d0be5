"""Exported language models beside llama.cpp: reading a prompt, decoding, memory and perplexity."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockwright.bench import processes, sampling
from blockwright.bench.models.llama_peer import LlamaCpp
from blockwright.bench.results import Finding, Problem, Result
from blockwright.core.integers import ceil_div
from blockwright.cpu.attention.pages import PAGE_TOKENS
from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.probes.peaks import ReadProbe
from blockwright.formats.generation_settings import GenerationSettings
from blockwright.runtime import load
from blockwright.runtime.generating.choosing import Sampler, TokenRules
from blockwright.runtime.generating.decoding import Decoding
from blockwright.runtime.generating.stepper import STEP_TOKENS, Part, Stepper, TokenSequence
from blockwright.tasks.measures import token_losses
from blockwright.tasks.programs import ProgramModel

WINDOW, SEQUENCES = 512, 8
_PAUSE_SECONDS = 0.05  # for the last contender's threads to go to sleep


class Lengths(NamedTuple):
    prompt: int = 512
    new: int = 128
    depth: int = 4096
    windows: int = 16


class OurGenerator:
    """It takes the likeliest token, never stops early, and makes no drafts."""

    def __init__(self, file: Path, threads: int | None = None, cache: str | None = None) -> None:
        self.name, self.file_bytes = file.name, file.stat().st_size
        self.model = ProgramModel(load(file, threads=threads), cache=cache)
        self._arguments, self._random = (str(file), threads, cache), np.random.default_rng(0)
        self.stepper = self.model.scheduler.stepper
        self._deep = self._draw(self.stepper.context)

    def _draw(self, count: int) -> list[int]:
        return list(self._random.integers(self.stepper.vocabulary, size=count).tolist())

    def _generate(self, prompts: Sequence[list[int]], new: int) -> list[float]:
        """When it began, and when each token came."""
        times, scheduler = [time.perf_counter()], self.model.scheduler

        def on_token(_: int) -> bool:
            times.append(time.perf_counter())
            return False

        requests = [
            Decoding(ids, TokenRules(GenerationSettings(), len(ids), new), Sampler(), on_token)
            for ids in prompts
        ]
        for request in requests:
            scheduler.submit(request)
        scheduler.run_until(lambda: all(request.has_ended for request in requests))
        for error in filter(None, (request.error for request in requests)):
            raise error
        return times

    def time(self, prompt: int, new: int, depth: int, sequences: int = 1) -> float:
        """A prompt is new each time. The first `depth` tokens are not timed, and are reused."""
        if prompt:
            start, end = self._generate([self._draw(prompt)], 1)
            return end - start
        prompts = [self._deep[:depth] or self._draw(1) for _ in range(sequences)]
        times = self._generate(prompts, new + 1)
        return times[-1] - times[sequences]

    def perplexity(self, text: Path, window: int, windows: int) -> float:
        """As llama.cpp takes it: on the second half of each window, through the cache."""
        ids = self.model.plain_ids(text.read_text("utf-8-sig"))
        ids, start, losses = self.model.start_ids + ids, self.model.start_ids, []
        if len(ids) < window * windows:
            raise ValueError(f"{text} has {len(ids):,} tokens, and {window * windows:,} are needed")
        stepper = Stepper(self.model.program, self._arguments[2], window)
        for first in range(0, window * windows, window):
            tokens, logits = start + ids[first + len(start) : first + window], []
            sequence = TokenSequence([], np.arange(stepper.width))
            for sequence.cached in range(0, window, STEP_TOKENS):
                part = tokens[sequence.cached :][:STEP_TOKENS]
                wanted = len(part) * (sequence.cached >= window // 2)
                logits += stepper.step([Part(sequence, part, wanted)])
            losses.append(token_losses(np.concatenate(logits), np.array(tokens[window // 2 :])))
        return float(np.exp(np.mean(losses)))

    def spare_bytes(self, lengths: Lengths) -> int:
        """A new process's peak memory, beyond the file and the cache in use."""
        peak = processes.in_new_process(generate_once, *self._arguments, *lengths[:2])
        pages = ceil_div(lengths.prompt + lengths.new, PAGE_TOKENS)
        return int(peak - self.file_bytes - pages * self.stepper.page_bytes)


def generate_once(file: str, threads: int | None, cache: str | None, prompt: int, new: int) -> int:
    ours = OurGenerator(Path(file), threads, cache)
    if ours.model.takes_raw_input:
        ours.model.plain_ids("The tokenizer takes memory too.")
    ours._generate([ours._draw(prompt)], new)
    return processes.resident_bytes(peak=True)


def _time_read(probe: ReadProbe) -> float:
    probe()
    start = time.perf_counter()
    probe()
    return time.perf_counter() - start


def _time_case(
    case: str,
    ours: Sequence[OurGenerator],
    peers: Sequence[LlamaCpp],
    lengths: Lengths,
    rounds: int,
) -> Iterator[Finding]:
    sizes = (
        (lengths.prompt, 0, 0)
        if case == "prompt"
        else (0, lengths.new, lengths.depth * (case == "deep"))
    )
    if sum(sizes) + 1 >= (context := min(one.stepper.context for one in ours)):
        yield Problem(
            f"llm/{case}", "skipped", f"the model takes {context:,} tokens", "choose fewer"
        )
        return
    runs: dict[Any, Callable[[], float]] = {}
    for one in ours:
        runs[one, ""] = partial(one.time, *sizes, SEQUENCES if case == "batch" else 1)
        if case == "batch":
            runs[one, "alone"] = partial(one.time, *sizes)
        if case == "decoding":
            machine = this_machine(one.model.program.threads)
            runs[one, "read"] = partial(_time_read, ReadProbe(machine, one.file_bytes))
    runs |= {(peer, ""): partial(peer.time, *sizes) for peer in peers if case != "batch"}
    pauses = dict.fromkeys(runs, _PAUSE_SECONDS)
    times = sampling.measure(runs, rounds=rounds, pauses=pauses, timer=lambda run, _: run())  # type: ignore[arg-type,return-value]
    tokens = sum(sizes[:2]) * (SEQUENCES if case == "batch" else 1)
    for (one, role), seconds in times.items():
        if not role:
            result = sampling.as_result(f"llm/{one.name}/{case}", seconds, tokens, "tokens/s")
            facts: dict[str, float] = dict(zip(Lengths._fields, sizes, strict=False))
            if alone := times.get((one, "alone")):
                facts["over_one_sequence"] = SEQUENCES * alone / seconds
            if read := times.get((one, "read")):
                facts["share_of_bandwidth"] = tokens * read / seconds
            yield replace(result, facts=facts)


def measure(
    ours: Sequence[OurGenerator],
    peers: Sequence[LlamaCpp],
    cases: Sequence[str],
    lengths: Lengths,
    text: Path | None,
    rounds: int,
    on_case: Callable[[str], object],
) -> Iterator[Finding]:
    everyone: list[OurGenerator | LlamaCpp] = [*ours, *peers]
    for one in everyone:
        yield Result(f"llm/{one.name}/size", "B", [one.file_bytes])
    if text is not None:
        on_case("perplexity")
        if (context := min(one.stepper.context for one in ours)) < WINDOW:
            raise ValueError(f"perplexity needs windows of {WINDOW} tokens, and not {context}")
        for one in everyone:
            value = one.perplexity(text, WINDOW, lengths.windows)
            yield Result(f"llm/{one.name}/perplexity", "", [value])
    for case in cases:
        on_case(case)
        if case != "memory":
            yield from _time_case(case, ours, peers, lengths, rounds)
            continue
        for own in ours:
            fitting = min(lengths.prompt, own.stepper.context // 2)
            shorter = lengths._replace(prompt=fitting, new=min(lengths.new, fitting))
            yield Result(f"llm/{own.name}/memory", "B", [own.spare_bytes(shorter)])
