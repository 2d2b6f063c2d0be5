"""Reading results from files and folders, ours or another tool's, and writing them."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from blockwright.bench import logs, result_json
from blockwright.bench.logs.cleaning import UnknownLogError
from blockwright.bench.report import result_tables
from blockwright.bench.results import MachineResults
from blockwright.core.errors import FormatError
from blockwright.core.files import write_bytes

SUFFIXES = ".json", ".csv", ".md"
_NOT_RESULTS = ".csv", ".md", ".html", ".svg", ".png", ".toml"


def write(run: MachineResults, path: Path, *, binary: bool = False) -> None:
    suffix = path.suffix.lower()
    if suffix == ".json":
        text = json.dumps(result_json.as_data(run), allow_nan=False) + "\n"
    elif suffix == ".csv":
        text = result_tables.to_csv(run)
    else:
        text = result_tables.to_markdown(run, binary=binary)
    write_bytes(path, text.encode(errors="replace"))


def read_each(path: Path) -> list[MachineResults]:
    """A file, or each file at any depth of a folder."""
    if not path.is_dir():
        return [logs.read(path)]
    runs = []
    for file in sorted(path.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        if file.is_file() and not is_hidden and file.suffix.lower() not in _NOT_RESULTS:
            try:
                runs.append(logs.read(file))
            except UnknownLogError as error:
                # Not passed over, since it may be all that a broken machine left.
                raise FormatError(f"{error}. If it is no result, move it out of {path}") from None
    if not runs:
        raise FormatError(f"{path} holds no results")
    return runs


def joined(runs: Iterable[MachineResults], source: str) -> MachineResults:
    first, *others = runs
    together = MachineResults(first.host, first.tool, first.started, first.machine, source=source)
    if any(own.machine.get("cpu") != first.machine.get("cpu") for own in others):
        together.machine = {}
    return together.add(found for own in (first, *others) for found in own.findings)


def read(path: Path) -> MachineResults:
    """A folder's files count as repeats of one run."""
    runs = read_each(path)
    return runs[0] if len(runs) == 1 else joined(runs, str(path))


def read_one_machine(path: Path) -> MachineResults:
    runs = read_each(path)
    if len(hosts := sorted({own.host for own in runs} - {""})) > 1:
        raise ValueError(
            f"{path} holds results of several machines, such as {hosts[0]} and {hosts[1]}; "
            "name one machine's files, or give the folder to `blockwright compare`"
        )
    return runs[0] if len(runs) == 1 else joined(runs, str(path))


def read_machines(path: Path) -> list[MachineResults]:
    """A subfolder is one machine. So are other files that share a host but no result."""
    folders: dict[str, list[MachineResults]] = {}
    hosts: dict[str, list[MachineResults]] = {}
    for run in read_each(path):
        inner = Path(run.source).relative_to(path).parts
        groups, name = (folders, inner[0]) if len(inner) > 1 else (hosts, run.host)
        groups.setdefault(name, []).append(run)
    machines = [
        replace(joined(runs, str(path / name)), host=name) for name, runs in folders.items()
    ]
    for host, runs in hosts.items():
        keys = [own.key for run in runs for own in run.results]
        if len(runs) > 1 and len(set(keys)) == len(keys):
            runs = [joined(runs, str(path))]
        for run in runs:
            run.host = (host if len(runs) == 1 else host and f"{host} ({run.source})") or run.source
        machines += runs
    return machines
