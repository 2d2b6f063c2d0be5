"""Where a request's time went, as a table and as a Chrome trace."""

import json
from collections import Counter
from dataclasses import dataclass

from blockwright.core.files import PathLike, write_bytes
from blockwright.core.units import format_seconds
from blockwright.runtime.plan import Timed

_OPERATORS_WITH_KERNELS = "cond", "while", "streams"


@dataclass(frozen=True)
class Profile:
    """The time that each kernel of one request took. Printing it gives its `table()`.

    Args:
        kernels: As the attribute.

    Attributes:
        kernels: A record for each kernel. One in a loop appears once, with its last turn.
    """

    kernels: list[Timed]

    @property
    def seconds(self) -> float:
        """The time from the start of the first kernel to the end of the last."""
        ends = [time for kernel in self.kernels for time in (kernel.started, kernel.ended)]
        return max(ends, default=0) - min(ends, default=0)

    def table(self, *, by_layer: bool = False) -> str:
        """Format each operator's time, share of the request and calls, with the slowest first.

        The row of a branch or a loop includes the time of its kernels, which have rows too.

        Args:
            by_layer: Whether each layer of the model has separate rows.

        Returns:
            The table, as lines of text.
        """
        seconds: dict[str, float] = {}
        calls: Counter[str] = Counter()
        for kernel in self.kernels:
            name = f"{kernel.operator} {kernel.layer}" if by_layer else kernel.operator
            name += " (with its kernels)" * (kernel.operator in _OPERATORS_WITH_KERNELS)
            seconds[name] = seconds.get(name, 0) + kernel.ended - kernel.started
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
        """Write a Chrome trace, for Perfetto or `chrome://tracing`. A stream shows as a thread.

        Args:
            path: The JSON file to write. An existing one is replaced atomically.

        Raises:
            OSError: If the file cannot be written.
        """
        start = min((kernel.started for kernel in self.kernels), default=0)
        events = [
            {
                "name": kernel.layer or kernel.operator,
                "cat": kernel.operator,
                "ph": "X",
                "ts": (kernel.started - start) * 1e6,
                "dur": (kernel.ended - kernel.started) * 1e6,
                "pid": 0,
                "tid": kernel.stream,
            }
            for kernel in self.kernels
        ]
        write_bytes(path, json.dumps({"traceEvents": events}).encode())
