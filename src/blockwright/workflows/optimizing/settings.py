"""What `optimize` is asked to do."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from blockwright.core.files import check_writable, refuse_to_replace
from blockwright.formats.texts import Columns


@dataclass(frozen=True)
class OptimizeSettings:
    model: str
    data: Sequence[Path]
    """The first is the typical input. Any others only train."""
    output: Path
    max_drop: float
    seconds: float
    eval: Path | None = None
    keep: Path | None = None
    columns: Columns = Columns()  # noqa: RUF009 (it is frozen)
    split: str | None = None
    candidates: int = 100
    max_length: int | None = None
    prompts: Sequence[str] = ()
    revision: str | None = None
    device: str | None = None
    cascade: bool = True

    @property
    def allows_cascade(self) -> bool:
        """What `keep` saves is one model."""
        return self.cascade and self.keep is None

    def check(self) -> None:
        if not self.seconds > 0:
            raise ValueError("--time must be more than 0")
        check_writable(self.output, ".bwx")
        for path in filter(None, [*self.data, self.eval]):
            if not os.path.exists(path):  # it may be a text, which is too long for a name
                raise FileNotFoundError(
                    f"data must be a file or a folder; {str(path)[-80:]!r} is none"
                )
            refuse_to_replace(path, self.output)
        if self.split is not None and not (self.eval and self.eval.is_dir()):
            raise ValueError("--split is for a BEIR folder as --eval")
        if self.keep and self.output.resolve().is_relative_to(self.keep.resolve()):
            raise ValueError("--keep needs a new or empty folder, so the output cannot be in it")
        if self.keep and self.keep.exists() and (self.keep.is_file() or any(self.keep.iterdir())):
            raise ValueError(f"--keep needs a new or empty folder, and {self.keep} is not one")
        if self.keep:
            self.keep.resolve().parent.stat()
