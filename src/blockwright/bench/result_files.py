"""Reading results from files and folders, ours or another tool's, and writing them."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from blockwright.bench import result_json
from blockwright.bench.logs import readers
from blockwright.bench.logs.log_text import UnknownLogError
from blockwright.bench.report import result_tables
from blockwright.bench.report.tables import as_markdown
from blockwright.bench.results import MachineResults, group_by, join_first
from blockwright.core.errors import FormatError
from blockwright.core.files import write_bytes

SUFFIXES = ".json", ".csv", ".md"
_NOT_RESULTS = ".html", ".svg", ".png", ".toml", ".unfinished"


def write(machine_results: MachineResults, path: Path, *, binary: bool = False) -> None:
    suffix = path.suffix.lower()
    if suffix == ".json":
        text = json.dumps(result_json.as_data(machine_results), allow_nan=False) + "\n"
    elif suffix == ".csv":
        text = result_tables.to_csv(machine_results)
    else:
        text = as_markdown(result_tables.as_parts(machine_results, binary=binary))
    write_bytes(path, text.encode(errors="replace"))


def _should_be_result(file: Path) -> bool:
    suffix = file.suffix.lower()
    return readers.is_table_log(file) if suffix in (".csv", ".md") else suffix not in _NOT_RESULTS


def _read_each(path: Path) -> list[MachineResults]:
    """A file, or each file at any depth of a folder."""
    if not path.is_dir():
        return [readers.read(path)]
    per_file = []
    for file in sorted(path.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        if file.is_file() and not is_hidden and _should_be_result(file):
            try:
                per_file.append(readers.read(file))
            except UnknownLogError as error:
                # Not passed over, since it may be all that a broken machine left.
                raise FormatError(f"{error}. If it is no result, move it out of {path}") from None
    if not per_file:
        raise FormatError(f"{path} holds no results")
    return per_file


def _merge_notes(files: Sequence[MachineResults]) -> Iterator[str]:
    """A driver leaves hundreds of logs, and what is said of one is often said of all."""
    causes = {
        note: re.sub(r"^, line \d+", "", note.removeprefix(file.source))
        for file in files
        for note in file.notes
    }
    for first, *others in group_by(causes, causes.__getitem__).values():
        yield f"{first} The same holds in {len(others)} more." if others else first


def _merge(files: Sequence[MachineResults], source: Path) -> MachineResults:
    first = files[0]
    has_one_cpu = all(file.machine.get("cpu") == first.machine.get("cpu") for file in files[1:])
    machine = first.machine if has_one_cpu else {}
    merged = MachineResults("", first.tool, first.started, machine, source=str(source))
    for host in dict.fromkeys(host for file in files for host in file.hosts):
        merged.add_host(host)
    results = [result for file in files for result in file.results]
    problems = [problem for file in files for problem in file.problems]
    return merged.add([*results, *problems, *_merge_notes(files)])


def read(path: Path, *, one_machine: bool = False) -> MachineResults:
    """A folder's files count as repeats. With `one_machine`, they must not name several hosts."""
    files = _read_each(path)
    if one_machine and len(hosts := sorted({file.host for file in files} - {""})) > 1:
        raise ValueError(
            f"{path} holds results of several machines, such as {hosts[0]} and {hosts[1]}; "
            "name one machine's files, or give the folder to `blockwright compare`"
        )
    return files[0] if len(files) == 1 else _merge(files, path)


def split_name(word: Path) -> tuple[str, Path]:
    """From NAME=PATH. A path that is there, or that has no such beginning, has no name."""
    name, _, rest = str(word).partition("=")
    return (name, Path(rest)) if name and rest and not word.exists() else ("", word)


def read_variants(words: Sequence[Path], *, one_machine: bool = False) -> list[MachineResults]:
    """Each path, or each NAME=PATH. Paths with one name count as repeats, and go by that name."""
    named = [(*split_name(word), number) for number, word in enumerate(words)]
    variants = []
    for group in group_by(named, lambda one: one[0] or one[2]).values():
        files = [read(path, one_machine=one_machine) for _, path, _ in group]
        variants.append(_merge(files, Path(group[0][0])) if group[0][0] else files[0])
    return variants


def describe_mixed_hosts(machine_results: MachineResults) -> Iterator[str]:
    """A warning, since the runs of all the hosts count as repeats."""
    if machine_results.other_hosts:
        hosts = join_first(machine_results.hosts)
        yield f"{machine_results.source} holds runs on several hosts: {hosts}."


def _are_one_run(files: Sequence[MachineResults]) -> bool:
    """One run repeats no result, though a few of its files may differ only in a setting.

    If most files have the same result, they are several machines whatever their settings.
    """
    results = [result.key_and_settings for file in files for result in file.results]
    counts = Counter(key for file in files for key in {result.key for result in file.results})
    is_in_most = any(count > max(1, len(files) / 2) for count in counts.values())
    return len(set(results)) == len(results) and not is_in_most


def read_machines(path: Path) -> list[MachineResults]:
    """A subfolder is one machine. So are other files that share a host and make up one run."""
    by_folder: dict[str, list[MachineResults]] = {}
    by_host: dict[str, list[MachineResults]] = {}
    for file in _read_each(path):
        parts = Path(file.source).relative_to(path).parts
        groups, name = (by_folder, parts[0]) if len(parts) > 1 else (by_host, file.host)
        groups.setdefault(name, []).append(file)
    machines = [
        replace(_merge(files, path / name), host=name, other_hosts=[])
        for name, files in by_folder.items()
    ]
    for host, files in by_host.items():
        if len(files) > 1 and _are_one_run(files):
            files = [_merge(files, path)]
        for file in files:
            name = host if len(files) == 1 else host and f"{host} ({file.source})"
            file.host = name or file.source
        machines += files
    return machines
