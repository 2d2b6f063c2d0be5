"""The summaries of vLLM's throughput, serving and latency benchmarks. They name no model."""

import re
from collections.abc import Iterator

from blockwright.bench.logs.log_text import Log
from blockwright.bench.machine import cases
from blockwright.bench.results import Finding, MachineResults, Problem, Result, settings_as_facts

TOOL = "vLLM's benchmarks"
MARK = re.compile(
    r"Throughput: [\d.]{1,20} requests/s|= Serving Benchmark Result ="
    r"|Avg latency: [\d.]{1,30} seconds"
)

_OFFLINE = re.compile(
    r"Throughput: (\S{1,30}) requests/s, (\S{1,30}) (?:total tokens/s, (\S{1,30}) output )?tokens/s"
)
_LATENCY = re.compile(r"Avg latency: (\S{1,30}) seconds")
# Older versions print one rate of tokens, which counts the prompts too.
_RATES = (
    ("requests", "requests/s"),
    (cases.TOTAL_TOKENS, "tokens/s"),
    (cases.OUTPUT_TOKENS, "tokens/s"),
)
_SERVING = {
    "request throughput (req/s)": ("requests", "requests/s", 1),
    "input token throughput (tok/s)": (cases.INPUT_TOKENS, "tokens/s", 1),
    "output token throughput (tok/s)": (cases.OUTPUT_TOKENS, "tokens/s", 1),
    "total token throughput (tok/s)": (cases.TOTAL_TOKENS, "tokens/s", 1),
    "median ttft (ms)": (cases.FIRST_TOKEN, "s", 1e-3),
    "p99 ttft (ms)": (f"p99 {cases.FIRST_TOKEN}", "s", 1e-3),
    "median tpot (ms)": (cases.BETWEEN_TOKENS, "s", 1e-3),
    "p99 tpot (ms)": (f"p99 {cases.BETWEEN_TOKENS}", "s", 1e-3),
}
_SETTINGS = {
    "successful requests": "requests",
    "maximum request concurrency": "concurrency",
    "request rate configured (rps)": "rate",
    "total input tokens": "input_tokens",
    "total generated tokens": "output_tokens",
    "total num prompt tokens": "input_tokens",
    "total num output tokens": "output_tokens",
}


def find_faults(log: Log) -> Iterator[Problem]:
    failed = r"^Failed requests: {1,99}[1-9]|^Traceback \(most recent call"
    return log.find_faults("throughput", "gpus", failed=failed)


def _find_figures(log: Log) -> Iterator[tuple[str, str, str, float, dict[str, str]]]:
    """Each one's benchmark, name, unit, value and settings. Some of those follow the figure."""
    settings, whole_lines = dict[str, str](), log.text.count("\n")  # a count may be cut short
    for number, line in log.lines():
        label, _, text = (part.strip() for part in line.lower().partition(":"))
        if "Throughput: " in line and " requests/s" in line:
            if not (row := _OFFLINE.search(line[-300:])):
                raise log.error(number, "this line is cut short")
            settings = {}
            for (figure, unit), word in zip(_RATES, row.groups(), strict=True):
                yield "offline", figure, unit, log.read_figure(number, word or "0"), settings
        elif row := _LATENCY.search(line[-99:]):
            yield "offline", "latency", "s", log.read_figure(number, row[1]), {}
        elif "Serving Benchmark Result" in line:
            settings = {}
        elif label in _SETTINGS and number <= whole_lines:
            settings[_SETTINGS[label]] = text
        elif label in _SERVING:
            figure, unit, scale = _SERVING[label]
            yield "serving", figure, unit, log.read_figure(number, text, 2) * scale, settings


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    for benchmark, figure, unit, value, settings in list(_find_figures(log)):
        if value:
            name = cases.name_throughput("vllm", benchmark, figure)
            yield Result(name, unit, [value], device="gpus", facts=settings_as_facts(settings))
