"""The summaries of TensorRT-LLM's `trtllm-bench`."""

import re
from collections.abc import Iterator

from blockwright.bench.logs.log_text import Log
from blockwright.bench.machine import cases
from blockwright.bench.results import Finding, MachineResults, Problem, Result, settings_as_facts

TOOL = "trtllm-bench"
MARK = re.compile(r"= (?:PERFORMANCE OVERVIEW|WORLD \+ RUNTIME INFORMATION)")

_LENGTHS = "Average Input Length (tokens)", "Average Output Length (tokens)"
_SETTINGS = (
    *("Dtype", "KV Cache Dtype", "Quantization", "PP Size", "EP Size", "Number of requests"),
    *("Max Runtime Batch Size", "Max Runtime Tokens"),
)
_FIGURES = {
    "Token Throughput (tokens/sec)": (cases.OUTPUT_TOKENS, "tokens/s", 1),  # its older name
    "Total Output Throughput (tokens/sec)": (cases.OUTPUT_TOKENS, "tokens/s", 1),
    "Total Token Throughput (tokens/sec)": (cases.TOTAL_TOKENS, "tokens/s", 1),
    "Request Throughput (req/sec)": ("requests", "requests/s", 1),
    "Average request latency (ms)": ("latency", "s", 1e-3),
    "Average time-to-first-token [TTFT] (ms)": (cases.FIRST_TOKEN, "s", 1e-3),
    "Average time-per-output-token [TPOT] (ms)": (cases.BETWEEN_TOKENS, "s", 1e-3),
}


def find_faults(log: Log) -> Iterator[Problem]:
    return log.find_faults("throughput", "gpus", failed=r"^Traceback \(most recent call")


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    given, lengths = dict[str, str](), dict[str, int]()
    for number, line in log.lines():
        label, _, text = (part.strip() for part in line.partition(":"))
        if label in _LENGTHS:
            lengths[label] = round(log.read_figure(number, text, 4))
        elif label == "Model":  # a run's first line
            given, lengths = {label: text}, {}
        elif label in (*_SETTINGS, "TP Size"):
            given[label] = text
        elif label in _FIGURES and (value := log.read_figure(number, text, 4)):
            if len(lengths) < len(_LENGTHS):
                raise log.error(number, "the average lengths must come before this figure")
            figure, unit, scale = _FIGURES[label]
            case = cases.name_lengths(*(lengths[name] for name in _LENGTHS))
            name = cases.name_throughput(given.get("Model") or TOOL, case, figure)
            chosen = {
                key: given[key] for key in _SETTINGS if given.get(key, "1") not in ("None", "1")
            }
            variant, facts = f"TP={given.get('TP Size', '?')}", settings_as_facts(chosen)
            yield Result(name, unit, [value * scale], None, "gpus", variant, facts=facts)
