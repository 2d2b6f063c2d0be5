"""multichase's output under -v, and the table by CPU and node that its script prints.

Without -v it prints a lone number, which says nothing of where it came from.
"""

import re
import statistics
from collections.abc import Iterator

from blockwright.bench.logs.log_text import Log, is_number
from blockwright.bench.results import Finding, MachineResults, Problem, Result, settings_as_facts

TOOL = "multichase"
MARK = re.compile(r"tlb_locality = \d|CPU[ \t]{1,16}NODE\d")

_SETTING = re.compile(
    r"(nr_threads|total_memory|stride|tlb_locality) = (\d{1,18})\b|(chase) = (\S+)"
)
_HEADER = re.compile(r"CPU(?:\s{1,16}NODE\d{1,4}){1,999}$")


def find_faults(log: Log) -> Iterator[Problem]:
    return log.find_faults("latency", "cpu", failed=r"^(?:mmap: |error: more threads than cpus)")


def _read_runs(log: Log) -> Iterator[Result]:
    settings, samples = dict[str, str](), list[float]()
    for number, line in log.lines():
        if setting := _SETTING.match(line):
            settings[setting[1] or setting[3]] = setting[2] or setting[4]
        elif settings and "avg=" in line:
            samples.append(log.read_figure(number, line.partition("avg=")[2]))
        elif samples and (words := line.split()) and all(map(is_number, words)):
            time = log.read_figure(number, words[-1], 3 if float(words[-1]) < 100 else 1)
            # A sample's line that is cut looks like this one, which has the best or the mean.
            is_mean = abs(time - statistics.fmean(samples)) <= (1e-3 if time < 100 else 0.1)
            if not time or not (time == min(samples) or is_mean):
                raise log.error(number, "this is neither the best of the samples, nor their mean")
            named = {"stride": settings.get("stride"), "window": settings.get("tlb_locality")}
            named["chase"] = settings.get("chase", "").replace("simple", "")
            threads, size = int(settings.get("nr_threads", 1)), int(settings.get("total_memory", 0))
            variant, facts = f"{threads} threads" * (threads > 1), settings_as_facts(named)
            yield Result(
                "latency/chase", "s", [time * 1e-9], None, "cpu", variant, size, facts=facts
            )
            settings, samples = {}, []
    if settings:
        raise log.error(log.last_line, "the log is cut short, before its result")


def _read_table(log: Log) -> Iterator[Result]:
    nodes = list[str]()
    for number, line in log.lines():
        words = line.split()
        words = words[1:] if words and words[0].endswith(":") else words  # a host, in a short log
        if _HEADER.match(" ".join(words)):
            nodes = [word.removeprefix("NODE") for word in words[1:]]
        elif nodes and words and words[0].isdigit() and all(map(is_number, words)):
            if len(words) != 1 + len(nodes):
                raise log.error(number, f"this row is cut short: {len(nodes)} cells are needed")
            for node, word in zip(nodes, words[1:], strict=True):
                if time := log.read_figure(number, word, 1) * 1e-9:
                    yield Result(
                        "latency/numa", "s", [time], variant=f"node {node} to CPU {words[0]}"
                    )


def read(log: Log, machine_results: MachineResults) -> Iterator[Finding]:
    yield from _read_runs(log)
    yield from _read_table(log)
