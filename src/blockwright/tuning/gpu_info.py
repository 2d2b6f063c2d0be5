"""What the tile rules and the tuning store need to know of a GPU."""

from typing import NamedTuple


class GpuInfo(NamedTuple):
    isa: str
    """Such as sm_90 or gfx942."""
    shared_bytes: int
    """The most that one program may have."""
    processors: int
    l2_bytes: int
    name: str = ""
    compiler: str = ""

    @property
    def is_amd(self) -> bool:
        return self.isa.startswith("gfx")
