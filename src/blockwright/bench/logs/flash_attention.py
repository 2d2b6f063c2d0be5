"""The output of FlashAttention's `benchmark_flash_attention.py`."""

import re
from collections.abc import Iterator

from blockwright.bench.logs.log_text import Log
from blockwright.bench.machine.cases import describe_attention
from blockwright.bench.results import Finding, MachineResults, Problem, Result

TOOL = "FlashAttention's benchmark"
MARK = re.compile(
    r"### causal=(True|False), headdim=(\d{1,9}), batch_size=(\d{1,9}), seqlen=(\d{1,9}) ###"
)

_ROW = re.compile(
    r"(\S{1,99}) fwd: (\S{1,30}) TFLOPs/s, bwd: (\S{1,30}) TFLOPs/s, "
    r"fwd \+ bwd: (\S{1,30}) TFLOPs/s"
)
_METHODS = {"Flash2": "flash", "Pytorch": "plain"}


def find_faults(log: Log) -> Iterator[Problem]:
    return log.find_faults("dense_attention", "gpu", failed=r"^Traceback \(most recent call")


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    case, awaited_since = None, 0
    for number, line in log.lines():
        if title := MARK.search(line):
            head_size, batch, length = map(int, title.groups()[1:])
            case = describe_attention(batch, length, head_size, causal=title[1] == "True")
            awaited_since = number
        elif " fwd: " in line or "causal=" in line:
            if not (case and (row := _ROW.search(line[-300:]))):
                raise log.error(number, "this line is cut short, or has no title above it")
            name, awaited_since = f"dense_attention/{_METHODS.get(row[1], row[1])}", 0
            for passes, word in zip(("forward", "backward", "both"), row.groups()[1:], strict=True):
                if rate := log.read_figure(number, word):
                    yield Result(f"{name}/{passes}", "FLOP/s", [rate * 1e12], device="gpu", **case)
                else:
                    yield Problem(name, "skipped", "a case did not fit in memory", device="gpu")
    if awaited_since:
        raise log.error(awaited_since, "the log is cut short, before this case's results")
