"""A user's own program on their own data: quality, latency and throughput."""

import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blockwright.formats.texts import Columns
from blockwright.runtime import Program
from blockwright.runtime.text import as_texts, is_text
from blockwright.runtime.truncation import describe_cuts
from blockwright.tasks.datasets import DataOptions
from blockwright.tasks.files import evaluation
from blockwright.tasks.programs import ProgramModel
from blockwright.tasks.scores import Score

_MOST_TIMED_RECORDS = 2048
_LEAST_SAMPLES = 3


def _time_requests(
    program: Program, items: Sequence[Any], batch_size: int, seconds: float
) -> dict[str, Any]:
    """One batch at a time, of records in the file's order, from text to results."""
    stream, model = itertools.cycle(items), ProgramModel(program, batch_size)
    batches: list[list[Any]] = []
    # A first pass plans each new shape, and finds how many batches fit in the time.
    deadline = time.perf_counter() + seconds
    while len(batches) < _LEAST_SAMPLES or time.perf_counter() < deadline:
        batches.append(list(itertools.islice(stream, batch_size)))
        for _ in range(1 if program.device == "cpu" else 2):  # a GPU captures it the second time
            list(model.map(batches[-1]))
    samples = []
    for batch in batches:
        start = time.perf_counter()
        list(model.map(batch))
        samples.append(time.perf_counter() - start)
    median, p99 = map(float, np.percentile(samples, [50, 99]))
    return {
        "threads": program.threads,
        "batch_size": batch_size,
        "samples": len(samples),
        "seconds": samples,
        "median_seconds": median,
        "p99_seconds": p99,
        "requests_per_second": len(samples) / sum(samples),
        "records_per_second": batch_size * len(samples) / sum(samples),
    }


def measure(
    program: Program,
    data: Path,
    columns: Columns,
    batch_sizes: Sequence[int],
    threads: Sequence[int],
    seconds: float,
    progress: Callable[[str, float], object],
    announce: Callable[[str], object],
) -> tuple[Score | None, list[dict[str, Any]]]:
    """The quality, if it can be measured, and a timing for each thread count and batch size."""
    is_on_cpu, quality = program.device == "cpu", None
    dataset = evaluation.read_dataset(program, data, DataOptions(columns))
    announce(dataset.summary)
    items = dataset.items[:_MOST_TIMED_RECORDS]
    progress("Scoring", 0)
    if dataset.quality:
        quality = evaluation.evaluate(program, dataset).quality[0]
    if quality is None:
        for item in filter(is_text, items):
            program._tokenizer.encode(*as_texts(item))
    if program.truncated_texts:
        announce(describe_cuts(program.truncated_texts))
    progress("Scoring", 1)
    counts = threads or sorted({1 if is_on_cpu else program.threads, program.threads})
    cases = list(itertools.product(counts, batch_sizes))
    timings: list[dict[str, Any]] = []
    for count, size in cases:
        progress("Timing", len(timings) / len(cases))
        timed = Program(program._definition, count) if is_on_cpu else program
        timings.append(_time_requests(timed, items, size, seconds))
    progress("Timing", 1)
    return quality, timings
