"""A user's own program on their own data: quality, latency and throughput. It needs no PyTorch."""

import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.formats import labels, texts
from blockwright.formats.texts import Columns, Texts
from blockwright.runtime import Program, load
from blockwright.runtime.sources import TENSOR_KINDS, Source, kind_of
from blockwright.runtime.text import is_text

_MOST_TIMED_RECORDS = 2048
_LEAST_SAMPLES = 3


def _on_labels(program: Program, found: Texts) -> tuple[str, float]:
    task, names = program._definition.notes.task, program.labels
    read: Any = {"label": labels.classes, "labels": labels.class_sets}.get(task)
    wanted = np.array(read(found, names) if read else labels.scores(found))
    logits = np.stack([next(iter(own.values())) for own in program.map(found.texts)])
    if task == "label":
        return "accuracy", float((logits.argmax(1) == wanted).mean())
    if task == "labels":
        either = (logits > 0).sum() + wanted.sum()
        return "micro F1", float(2 * ((logits > 0) & wanted).sum() / either) if either else 1.0
    with np.errstate(all="ignore"):
        return "correlation", float(np.nan_to_num(np.corrcoef(logits[:, 0], wanted)[0, 1]))


def _perplexity(program: Program, found: Texts) -> float:
    """Of each text on its own."""
    place = list(program.inputs).index("input_ids")
    items = [tuple(program._tokenizer.one(*own)) for own in found.texts]
    total, count = 0.0, 0
    for item, outputs in zip(items, program.map(items), strict=True):
        logits, following = next(iter(outputs.values()))[:-1].astype(float), item[place][1:]
        logits -= logits.max(1, keepdims=True)
        total += (np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), following]).sum()
        count += len(following)
    return float(np.exp(total / max(count, 1)))


def _quality(program: Program, data: Path, columns: Columns) -> dict[str, Any] | None:
    """None unless the data is text, with labels if the model needs them."""
    task, is_table = (
        program._definition.notes.task,
        kind_of(data) not in (*TENSOR_KINDS, "tfrecord"),
    )
    if (
        not is_table
        or program._definition.tokenizer is None
        or task in ("embedding", "tokens", "other")
    ):
        return None
    found = texts.read_texts(data, columns, wants_labels=task != "next_token")
    if task != "next_token" and found.labels is None:
        return None
    measure, value = (
        ("perplexity", _perplexity(program, found))
        if found.labels is None
        else _on_labels(program, found)
    )
    return {"measure": measure, "value": value, "records": len(found.texts)}


def _timed(
    program: Program, items: Sequence[Any], batch_size: int, seconds: float
) -> dict[str, Any]:
    """One batch at a time, of records in the file's order, from text to results."""
    stream = itertools.cycle(items)
    batches: list[list[Any]] = []
    # A first pass plans each new shape, and finds how many batches fit in the time.
    deadline = time.perf_counter() + seconds
    while len(batches) < _LEAST_SAMPLES or time.perf_counter() < deadline:
        batches.append(list(itertools.islice(stream, batch_size)))
        list(program.map(batches[-1], batch_size=batch_size))
    samples = []
    for batch in batches:
        start = time.perf_counter()
        list(program.map(batch, batch_size=batch_size))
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
    file: Path,
    data: Path,
    columns: Columns,
    batch_sizes: Sequence[int],
    threads: Sequence[int],
    seconds: float,
    progress: Callable[[str, float], object],
) -> dict[str, Any]:
    program = load(file)
    items = list(
        itertools.islice(Source(program._definition, data, columns).items, _MOST_TIMED_RECORDS)
    )
    if not items:
        raise FormatError(f"{data} is empty: it holds no records")
    progress("Scoring", 0)
    quality = _quality(program, data, columns) if is_text(items[0]) else None
    progress("Scoring", 1)
    cells = list(itertools.product(threads or sorted({1, program.threads}), batch_sizes))
    timings: list[dict[str, Any]] = []
    for count, size in cells:
        progress("Timing", len(timings) / len(cells))
        timings.append(_timed(Program(program._definition, count), items, size, seconds))
    progress("Timing", 1)
    return {"quality": quality, "timings": timings}
