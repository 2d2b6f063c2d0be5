"""What `optimize` found, as data and as text."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from blockwright.bench.report.tables import ReportTable, as_lines
from blockwright.core.extras import require
from blockwright.core.files import PathLike
from blockwright.core.units import format_bytes, format_seconds


@dataclass(frozen=True)
class Quality:
    """A file's quality beside the original model's, on one part of the data.

    Args:
        measure, examples, unit, original, value, drop, interval, is_share: As the attributes.
        is_relative: As the attribute.

    Attributes:
        measure: Its name. One that begins with "expected" needs no labels.
        examples, unit: How many examples were scored, and what they are.
        original, value: The measure for the original in float32, and for this file.
        drop: How much worse this file is. A negative drop is a gain.
        interval: The drop's 95% bootstrap interval.
        is_share: Whether the measure is usually given as a percentage.
        is_relative: Whether `drop` is a share of `original`, as for a perplexity.
    """

    measure: str
    examples: int
    unit: str
    original: float
    value: float
    drop: float
    interval: tuple[float, float]
    is_share: bool
    is_relative: bool


@dataclass(frozen=True)
class Cascade:
    """Two candidates in one file. The first defers doubtful items to the second, or short ones.

    Args:
        first, second, defers_below, deferred, defers_shorter_than: As the attributes.

    Attributes:
        first, second: The stages, as indices into the report's `candidates`.
        defers_below: The least probability of its own answer with which the first stage keeps it.
            It is 0 for an embedder.
        deferred: The share of the validation set's items that go to the second stage. An
            embedder's made-up queries do not count.
        defers_shorter_than: An embedder's texts of fewer tokens go to the second stage. It is 0
            for any other model.
    """

    first: int
    second: int
    defers_below: float
    deferred: float
    defers_shorter_than: int = 0


@dataclass(frozen=True)
class Candidate:
    """One file that `optimize` made and measured.

    Args:
        precision, layers, quality, is_within_budget, latency, throughput: As the attributes.
        file_bytes, training_seconds, cascade: As the attributes.

    Attributes:
        precision: The type in which its layers multiply, such as "int8".
        layers: For each attention and feed-forward network in order: its last layer's name,
            "heads" or "neurons", how many it has, and how many it had. For a convolutional
            network, each row counts a layer's "weights". It is empty unless pruned, and for a
            cascade.
        quality: On the validation set.
        is_within_budget: Whether that drop and its margin are within `max_drop`.
        latency: The mean seconds for one item alone, or for a language model to decode one token.
        throughput: Items a second in batches, or a language model's tokens a second.
        file_bytes: The size of the file.
        training_seconds: How long it was trained, with the candidates that it came from.
        cascade: What it is made of, if it is a cascade of two others.
    """

    precision: str
    layers: tuple[tuple[str, str, int, int], ...]
    quality: Quality
    is_within_budget: bool
    latency: float
    throughput: float
    file_bytes: int
    training_seconds: float = 0.0
    cascade: Cascade | None = None


def candidate_from_dict(stored: dict[str, Any]) -> Candidate:
    quality = Quality(**stored["quality"] | {"interval": tuple(stored["quality"]["interval"])})
    stored = stored | {"quality": quality, "layers": tuple(map(tuple, stored["layers"]))}
    stored["cascade"] = stored["cascade"] and Cascade(**stored["cascade"])
    return Candidate(**stored)


def describe_model(candidate: Candidate) -> str:
    if cascade := candidate.cascade:
        tokens, share = cascade.defers_shorter_than, f"{cascade.deferred:.0%}"
        deferred = f"texts under {tokens} tokens" if tokens else share
        return f"cascade of {cascade.first + 1}, then {cascade.second + 1} for {deferred}"
    parts = []
    for units, whole in (
        ("heads", "attention layer"),
        ("neurons", "feed-forward layer"),
        ("weights", "layer"),
    ):
        rows = [(kept, had) for _, kind, kept, had in candidate.layers if kind == units]
        if gone := sum(had - kept for kept, had in rows):
            emptied = sum(not kept for kept, _ in rows)
            layers = f" ({emptied} whole {whole}{'s' * (emptied > 1)})" * bool(emptied)
            parts.append(f"{gone / sum(had for _, had in rows):.0%} of {units}{layers}")
    return f"without {', '.join(parts)}" if parts else "whole"


def _format_value(quality: Quality, value: float) -> str:
    return f"{100 * value:.2f}" if quality.is_share else f"{value:#.4g}"


def _format_drop(quality: Quality) -> str:
    low, high = (100 * end for end in quality.interval)
    return f"{100 * quality.drop:.2f}{'%' * quality.is_relative} ({low:.2f} to {high:.2f})"


def describe_candidate(candidate: Candidate, unit: str) -> str:
    verdict = "within" if candidate.is_within_budget else "over"
    return (
        f"{candidate.precision}, {describe_model(candidate)}: "
        f"{candidate.throughput:,.1f} {unit} a second, drop {_format_drop(candidate.quality)}, "
        f"{verdict} the budget"
    )


@dataclass(frozen=True)
class OptimizeReport:
    """What `bw.optimize` tried, and what it wrote. It prints as a table with its conclusions.

    Args:
        model, path, max_drop, seconds, threads, unit, candidates, chosen: As the attributes.
        quality, can_mix_vectors, notes: As the attributes.

    Attributes:
        model, path, max_drop: As they were asked for, with `max_drop` as a fraction.
        seconds: The wall time that it took, with that of any run which it resumed.
        threads: How many threads the files were timed with.
        unit: What a throughput counts: "items" or "tokens".
        candidates: Every file that was measured, in order. The first is the original in float32.
            There are none if there was no data to measure on.
        chosen: The candidate that is at `path`, or None if there are none.
        quality: That file's on the test set, or None likewise.
        can_mix_vectors: For an embedder, whether search stays within the budget if new vectors are
            used beside the original model's. Otherwise it is None.
        notes: Sentences on anything else that the user should know.
    """

    model: str
    path: str
    max_drop: float
    seconds: float
    threads: int
    unit: str = "items"
    candidates: tuple[Candidate, ...] = ()
    chosen: Candidate | None = None
    quality: Quality | None = None
    can_mix_vectors: bool | None = None
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to plain data, ready for JSON.

        Returns:
            A dict of its attributes.
        """
        return asdict(self)

    def save_html(self, path: PathLike) -> None:
        """Write a page that plots speed against quality, and draws what is left of each layer.

        It needs the `[report]` extra. The page needs no other file and no network.

        Args:
            path: The file. An existing one is replaced atomically.
        """
        for package in ("matplotlib", "jinja2"):
            require(package, extra="report", purpose="the page of optimize's report")
        from blockwright.workflows.optimizing.page import write_page

        write_page(self.model, self._conclude(), self._tabulate(), self, path)

    def _tabulate(self) -> list[ReportTable]:
        if not self.candidates:
            return []
        first = self.candidates[0]
        rows = [
            (
                f"{number}{' *' * (candidate is self.chosen)}",
                candidate.precision,
                describe_model(candidate),
                _format_value(candidate.quality, candidate.quality.value),
                _format_drop(candidate.quality),
                "yes" if candidate.is_within_budget else "no",
                format_seconds(candidate.latency),
                f"{candidate.throughput:,.1f}",
                f"{candidate.throughput / first.throughput:.2f}x",
                format_bytes(candidate.file_bytes),
            )
            for number, candidate in enumerate(self.candidates, 1)
        ]
        headings = (
            *("", "type", "model", first.quality.measure, "drop (95% interval)", "in budget"),
            *("latency", f"{self.unit}/s", "speed", "size"),
        )
        title = (
            f"The candidates, on a validation set of {first.quality.examples:,} "
            f"{first.quality.unit} and {self.threads} threads. The one with a star was chosen."
        )
        return [ReportTable(title, headings, rows, (0, 1, 2))]

    def _conclude(self) -> Iterator[str]:
        if (chosen := self.chosen) and (quality := self.quality):
            first, int8 = (chosen.throughput / one.throughput for one in self.candidates[:2])
            gain = f"{chosen.precision}, {first:.2f}x as fast as float32"
            gain += f" and {int8:.2f}x as fast as dense int8" * (chosen is not self.candidates[1])
            gain = "the original in float32" if chosen is self.candidates[0] else gain
            yield f"Wrote {self.path}, {format_bytes(chosen.file_bytes)}: {gain}."
            if chosen is self.candidates[1] and len(self.candidates) > 2:
                yield "Nothing beat dense int8 within the budget, so that is what it holds."
            before, after = (_format_value(quality, x) for x in (quality.original, quality.value))
            yield (
                f"On a test set of {quality.examples:,} {quality.unit}, {quality.measure} "
                f"goes from {before} to {after}: a drop of {_format_drop(quality)}."
            )
            if quality.interval[0] > self.max_drop:
                yield "That is over the budget. Is --data like the data that this was measured on?"
        if self.can_mix_vectors is not None:
            yield (
                "Its vectors can be mixed with the original model's."
                if self.can_mix_vectors
                else "Do not mix its vectors with the original model's: embed the documents again."
            )
        yield from self.notes

    def __str__(self) -> str:
        return "\n".join(as_lines([*self._tabulate(), *self._conclude()]))
