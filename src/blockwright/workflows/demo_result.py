"""What the demo measured, in seconds and bytes, and how that is shown."""

from dataclasses import dataclass
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from blockwright.core.units import format_bytes, format_seconds
from blockwright.tasks import measures_by_name


@dataclass(frozen=True)
class Latency:
    sentences: int
    tokens_per_sentence: int
    dense_seconds: float
    sparse_seconds: float
    exported_seconds: float


@dataclass(frozen=True)
class StoredSize:
    dense_bytes: int
    sparse_bytes: int


@dataclass(frozen=True)
class Agreement:
    measure: str
    value: float
    sentences: int


@dataclass(frozen=True)
class ExportSummary:
    file_bytes: int
    error: float
    """Against the sparse model in PyTorch, as a share of the outputs' size."""
    text: str
    answer: dict[str, Any]


@dataclass(frozen=True)
class DemoResult:
    model: str
    block: tuple[int, int]
    sparsity: float
    """Over the pruned layers."""
    pruned_layers: int
    dense_layers: int
    calibration_sentences: int
    pruning_seconds: float
    threads: int
    latencies: list[Latency]
    model_size: StoredSize
    pruned_layers_size: StoredSize
    agreement: Agreement
    exported: ExportSummary

    def __rich__(self) -> Group:
        summary = (
            f"{self.model}\n"
            f"Removed {self.sparsity:.0%} of the weights of {self.pruned_layers} linear layers, in "
            f"{self.block[0]}x{self.block[1]} blocks; {self.dense_layers} left dense.\n"
            f"Refitted the rest on {self.calibration_sentences} sentences in "
            f"{format_seconds(self.pruning_seconds)}. Threads: {self.threads}.\n"
        )
        wording = measures_by_name()[self.agreement.measure].wording
        agreement = wording.format(**vars(self.agreement))
        export = self.exported
        exported = (
            f"Exported: one file of {format_bytes(export.file_bytes)}, which needs no PyTorch."
        )
        if export.answer:
            exported += f"\nFor {export.text!r} it gives {next(iter(export.answer.values()))!r}."
        return Group(
            Text(summary), self._make_table(), Text(f"\nAgreement: {agreement}.\n{exported}")
        )

    def _make_table(self) -> Table:
        table = Table("", box=None, pad_edge=False)
        for heading in ("dense", "sparse", "gain", "exported", "gain"):
            table.add_column(heading, justify="right")
        for latency in self.latencies:
            dense, sparse = latency.dense_seconds, latency.sparse_seconds
            table.add_row(
                f"Latency, {latency.sentences} x {latency.tokens_per_sentence} tokens",
                format_seconds(dense),
                format_seconds(sparse),
                f"{dense / sparse:.2f}x",
                format_seconds(latency.exported_seconds),
                f"{dense / latency.exported_seconds:.2f}x",
            )
        for label, size in (
            ("Size, pruned layers", self.pruned_layers_size),
            ("Size, whole model", self.model_size),
        ):
            dense, sparse = size.dense_bytes, size.sparse_bytes
            table.add_row(
                label, format_bytes(dense), format_bytes(sparse), f"{dense / sparse:.2f}x"
            )
        return table
