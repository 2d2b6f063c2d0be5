"""The input of a benchmark in the suite. Each is a function from a job to its findings."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class BenchmarkJob:
    name: str
    function: str
    """Within `blockwright.bench`, as module:name."""
    settings: dict[str, Any] = field(default_factory=dict)
    devices: tuple[str, ...] = ("cpu",)
    environment: dict[str, str] = field(default_factory=dict)
    scratch: str = ""
    """A folder for this job alone, which is removed however the job ends."""

    @property
    def device(self) -> str:
        return self.devices[0] if len(self.devices) == 1 else "gpus"

    def __getitem__(self, setting: str) -> Any:
        return self.settings[setting]
