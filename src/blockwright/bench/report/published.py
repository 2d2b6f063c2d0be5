"""Figures that others measured, for reference."""

from blockwright.bench.report.tables import ReportTable
from blockwright.core.units import format_quantity

CREDIT = (
    "From Microsoft's Azure AI benchmarking guide (github.com/Azure/AI-benchmarking-guide), as "
    "published in September 2024 for machines with eight GPUs. They were measured with other tools "
    "than ours, and we have not checked them. The guide gives 6.27 GB/s from an A100 to its host, "
    "which looks like a misprint."
)

_FIGURES = (
    ("GEMM, 1024 cubed (FP16 on the A100, else FP8)", "FLOP/s", 1e12, 119, 274, 291),
    ("GEMM, 4096 cubed", "FLOP/s", 1e12, 228, 1217, 1249),
    ("GEMM, 8192 cubed", "FLOP/s", 1e12, 254, 1290, 1301),
    ("HBM copy", "B/s", 1e12, 1.61, 2.90, 4.01),
    ("HBM triad", "B/s", 1e12, 1.70, 2.97, 4.15),
    ("HBM dot", "B/s", 1e12, 1.75, 3.18, 4.48),
    ("Plain attention", "FLOP/s", 1e12, 46, 145, 162),
    ("FlashAttention 2", "FLOP/s", 1e12, 180, 328, 329),
    ("Host to GPU", "B/s", 1e9, 26.28, 51, 52),
    ("GPU to host", "B/s", 1e9, 6.27, 52, 52),
    ("GPU to GPU, both ways at once", "B/s", 1e9, 423, 672, 671),
    ("All-reduce bus bandwidth, 1 MiB", "B/s", 1e9, 36, 44, 53),
    ("All-reduce bus bandwidth, 8 GiB", "B/s", 1e9, 232, 479, 480),
    ("Disk read, 1 MiB requests", "B/s", 1e9, 9.3, 55.3, 55.4),
    ("Disk write, 1 MiB requests", "B/s", 1e9, 8.2, 33.9, 33.8),
    ("Llama 3 8B, batch 64, 128 in, 8 out", "tokens/s", 1, 828, 2640, 2758),
    ("Llama 3 70B, on eight GPUs", "tokens/s", 1, 492, 1078, 1145),
)


def as_table(*, binary: bool) -> ReportTable:
    return ReportTable(
        "Published figures",
        ("test", "A100 80GB", "H100", "H200"),
        [
            (name, *(format_quantity(scale * figure, unit, binary=binary) for figure in values))
            for name, unit, scale, *values in _FIGURES
        ],
    )
