"""Figures that others measured, each beside the results that are of the same work."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from blockwright.bench.machine import cases
from blockwright.bench.report.tables import ReportTable
from blockwright.bench.results import MachineResults, Result, format_count
from blockwright.core.units import format_quantity

CREDIT = (
    "From Microsoft's Azure AI benchmarking guide (github.com/Azure/AI-benchmarking-guide). Its "
    "figures were measured with other tools than ours, and we have not checked them. Where several "
    "results match a case, the lowest at the largest size is shown."
)

# Each first word is as a GPU's name has it. With the date of their figures.
_DATES = {
    **dict.fromkeys(("A100 80GB", "H100 SXM", "H200"), "September 2024"),
    **dict.fromkeys(("MI300X", "GB200"), "July 2025"),
}
_KIB, _MIB, _GIB = 2**10, 2**20, 2**30


class _Case(NamedTuple):
    title: str
    pattern: str
    """For a result's name, a colon and its variant."""
    sizes: range | tuple[int | None, ...] | None
    scale: float
    figures: tuple[float, ...]
    """In the order of `_DATES`, with 0 for none."""
    has_settings: Callable[[Mapping[str, str]], bool] = lambda settings: True

    def matches(self, result: Result) -> bool:
        is_range = isinstance(self.sizes, range)
        has_size = (
            self.sizes is None or ((result.size or 0) if is_range else result.size) in self.sizes
        )
        return (
            result.device != "cpu"
            and has_size
            and re.fullmatch(self.pattern, f"{result.name}:{result.variant}") is not None
            and self.has_settings(result.settings)
            and result.direction == "higher"
        )


# By shape: the A100 in FP16, and then the others in FP8.
_PRODUCTS = {
    1024: (119, 274, 291, 278, 349),
    2048: (222, 1011, 1013, 727, 1676),
    4096: (228, 1217, 1249, 1085, 2695),
    8192: (254, 1290, 1301, 1223, 2782),
    16384: (257, 1377, 1366, 1081, 2820),
    32768: (0, 1382, 1350, 1142, 2755),
    "1024x2145x1024": (133, 411, 408, 396, 627),
    "6144x12288x12288": (251, 1351, 1318, 1149, 2799),
    "802816x192x768": (158, 664, 718, 647, 1483),
}
_MEMORY = {
    "copy": (1.61, 2.90, 4.01, 4.15),
    "scale": (1.61, 2.90, 4.00, 4.28),
    "add": (1.70, 2.97, 4.15, 4.13),
    "triad": (1.70, 2.97, 4.15, 4.10),
    "dot": (1.75, 3.18, 4.48, 4.00),
}
_ATTENTION = {
    ("plain", 64): (46, 0, 0, 146),
    ("plain", 128): (0, 145, 162, 0, 148),
    ("flash", 64): (180, 0, 0, 329),
    ("flash", 128): (0, 328, 329, 0, 374),
}
# The guide has 6.27 GB/s from an A100 to its host, which looks like a misprint and is left out.
# In TransferBench's matrix, the CPU drives a copy from the host, and in the guide the GPU does.
_LINKS = {
    "Host to GPU": ("host_to_device", "host_to_device", "", (26.28, 51, 52, 55, 201)),
    "GPU to host": (
        "device_to_host",
        "device_to_host",
        r"GPU \d+ -> CPU \d+",
        (0, 52, 52, 56, 193),
    ),
    "GPU to GPU, both ways": (
        "device_both_ways",
        "device_to_device_bidirectional",
        "",
        (423, 672, 671, 0, 1530),
    ),
}
_ALL_REDUCE = {
    (8, _MIB): (36, 44, 53, 22),
    (8, _GIB): (228, 466, 468, 314),
    (8, 8 * _GIB): (232, 479, 480, 317),
    (4, _MIB): (0, 0, 0, 0, 80),
    (4, _GIB): (0, 0, 0, 0, 647),
    (4, 8 * _GIB): (0, 0, 0, 0, 680),
}
_DISK = {
    ("read", _MIB): (9.3, 55.3, 55.4, 55.9),
    ("read", 512 * _KIB): (9.3, 55.4, 55.6, 57.7),
    ("read", _KIB): (0.4, 1.61, 1.56, 0.9),
    ("randread", _KIB): (0.4, 1.27, 1.26, 1.0),
    ("write", _MIB): (8.2, 33.9, 33.8, 52.1),
    ("write", 512 * _KIB): (8.2, 33.9, 33.9, 52.7),
    ("write", _KIB): (0.39, 0.39, 0.39, 0.5),
    ("randwrite", _KIB): (0.35, 0.37, 0.37, 0.3),
}
_LLAMA_3 = {"8B": (828, 2640, 2758), "70B": (492, 1078, 1145)}
# On so many GB200s, at each of the lengths in `cases.TOKEN_LENGTHS`.
_LLAMA_IN_FP8 = {
    ("3.1", "8B", 1): (41058, 46703, 39809, 33836, 27944, 20341),
    ("3", "70B", 4): (13715, 21626, 21374, 18279, 12376, 10642),
}


def _is_on_one_node(settings: Mapping[str, str]) -> bool:
    return "nodes" not in settings


def _is_guides_fio_job(way: str, settings: Mapping[str, str]) -> bool:
    """fio's text tells neither the files' size nor whether the cache was bypassed."""
    is_whole = settings.get("size", "").lower() in ("10g", "10gb", str(10 * _GIB))
    is_alike = "size" not in settings or (is_whole and settings.get("direct") == "1")
    return is_alike and {"rw": way, "iodepth": "255", "numjobs": "4"}.items() <= settings.items()


def _is_fp8_split_by_tensor(settings: Mapping[str, str]) -> bool:
    return settings.get("Quantization") == "FP8" and "PP Size" not in settings


def _list_cases() -> Iterator[_Case]:
    rates: tuple[float, ...]
    for shape, (first, *others) in _PRODUCTS.items():
        title, variant, size = (
            (f"{shape} cubed", "", shape) if isinstance(shape, int) else (shape, shape, None)
        )
        for dtype, figures in {"float16": (first,), "float8": (0, *others)}.items():
            yield _Case(
                f"GEMM in {dtype}, {title}", f"compute/{dtype}:{variant}", (size,), 1e12, figures
            )
    for kernel, rates in _MEMORY.items():
        yield _Case(f"GPU memory, {kernel}", f"memory/{kernel}:", range(_GIB, 2**63), 1e12, rates)
    for (form, size), rates in _ATTENTION.items():
        pattern = f"dense_attention/{form}/both:batch 2, head size {size}"
        yield _Case(
            f"{form.capitalize()} attention, head size {size}", pattern, (8192,), 1e12, rates
        )
    for title, (ours, theirs, cell, rates) in _LINKS.items():
        pattern = f"transfer/{ours}:.*|transferbench/one_way:{cell}"
        yield _Case(title, pattern, range(256 * _MIB, 2**63), 1e9, rates)
        pattern = f"nvbandwidth/{theirs}_memcpy(_read)?_sm(_total)?:.*"
        yield _Case(f"{title}, by nvbandwidth", pattern, None, 1e9, rates)
    for (ranks, size), rates in _ALL_REDUCE.items():
        title = f"All-reduce on {ranks} GPUs, {format_quantity(size, 'B', binary=True)}"
        pattern = f"collectives/all_reduce/in_place:{ranks} ranks"
        yield _Case(title, pattern, (size,), 1e9, rates, _is_on_one_node)
        algorithm, named = ("NVLS", (0, *rates[1:3])) if ranks == 8 else ("Ring", rates)
        title, pattern = f"{title}, {algorithm}", f"{pattern}, {algorithm}"
        yield _Case(title, pattern, (size,), 1e9, named, _is_on_one_node)
    for (way, size), rates in _DISK.items():
        title = f"Disk {way}, {format_quantity(size, 'B', binary=True)} requests"
        is_alike = partial(_is_guides_fio_job, way)
        yield _Case(title, "disk/.*/bandwidth:", (size,), 1e9, rates, is_alike)
    for weights, rates in _LLAMA_3.items():
        pattern = f"(?i)throughput/[^/]*llama-3-{weights}[^/]*/128 in, 8 out/output tokens:.*"
        title = f"Llama 3 {weights}{' on 8 GPUs' * (weights == '70B')}, 64 at once, 128 in, 8 out"
        yield _Case(title, pattern, (64,), 1, rates)
    for (version, weights, gpus), rates in _LLAMA_IN_FP8.items():
        for lengths, rate in zip(cases.TOKEN_LENGTHS, rates, strict=True):
            model, case = re.escape(f"llama-{version}-{weights}"), cases.name_lengths(*lengths)
            pattern = f"(?i)throughput/[^/]*{model}[^/]*/{case}/output tokens:"
            name, setup = f"Llama {version} {weights}", f"in FP8 on {format_count(gpus, 'GPU')}"
            title, rates = f"{name} {setup}, {case}", (0, 0, 0, 0, rate)
            yield _Case(title, f"{pattern}TP={gpus}", None, 1, rates, _is_fp8_split_by_tensor)
            # A server tells neither its types nor its GPUs.
            title = f"{name}, {case}; alike only if the server ran it {setup}"
            yield _Case(title, pattern, range(cases.SATURATING_CLIENTS, 2**63), 1, rates)


def compare_with(machine: MachineResults, *, binary: bool) -> ReportTable:
    """Against the guide's machine with the same GPU, or else against each of them."""
    words = re.findall(r"\w+", str(machine.machine.get("gpus")))
    same_gpus = {name for name in _DATES if name.split()[0] in words}
    rows = []
    for case in _list_cases():
        if matching := list(filter(case.matches, machine.results)):
            lowest = min(matching, key=lambda result: (-(result.size or 0), result.value))
            for (gpu, date), figure in zip(_DATES.items(), case.figures, strict=False):
                if figure and gpu in (same_gpus or _DATES):
                    values = lowest.value, figure * case.scale
                    texts = [format_quantity(value, lowest.unit, binary=binary) for value in values]
                    rows.append((case.title, f"{values[0] / values[1]:.0%}", *texts, gpu, date))
    headings = "case", "share reached", "measured", "published", "on", "date"
    return ReportTable("Beside published figures", headings, rows, (0, 4, 5))
