"""Where a request's time went, as a table and as a Chrome trace."""

import json
from collections import Counter
from dataclasses import dataclass

from blockwright.core.files import PathLike, write_bytes
from blockwright.core.units import format_seconds
from blockwright.runtime.plan import Timed

_SPANS = "cond", "while", "streams"


@dataclass(frozen=True)
class Profile:
    kernels: list[Timed]
    """A kernel in a loop appears once, with its last turn."""

    @property
    def seconds(self) -> float:
        ends = [time for own in self.kernels for time in (own.started, own.ended)]
        return max(ends, default=0) - min(ends, default=0)

    def table(self, *, by_layer: bool = False) -> str:
        """The slowest come first. A branch or loop includes its kernels, which are listed too."""
        seconds: dict[str, float] = {}
        calls: Counter[str] = Counter()
        for own in self.kernels:
            name = f"{own.operator} {own.layer}" if by_layer else own.operator
            name = name + " (with its kernels)" if own.operator in _SPANS else name
            seconds[name] = seconds.get(name, 0) + own.ended - own.started
            calls[name] += 1
        total = self.seconds or 1
        lines = [f"{'time':>9} {'share':>6} {'calls':>6}  operator"]
        for name in sorted(seconds, key=seconds.__getitem__, reverse=True):
            time, shown = format_seconds(seconds[name]), repr(name)[1:-1]
            lines.append(f"{time:>9} {seconds[name] / total:>6.1%} {calls[name]:>6}  {shown}")
        return "\n".join([*lines, f"{format_seconds(self.seconds):>9} {'':>13}  in all"])

    def __str__(self) -> str:
        return self.table()

    def save_trace(self, path: PathLike) -> None:
        """For Perfetto, or chrome://tracing. Each stream is a thread there."""
        start = min((own.started for own in self.kernels), default=0)
        events = [
            {
                "name": own.layer or own.operator,
                "cat": own.operator,
                "ph": "X",
                "ts": (own.started - start) * 1e6,
                "dur": (own.ended - own.started) * 1e6,
                "pid": 0,
                "tid": own.stream,
            }
            for own in self.kernels
        ]
        write_bytes(path, json.dumps({"traceEvents": events}).encode())
