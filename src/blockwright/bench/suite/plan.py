"""From what was asked for to the jobs to run. Whatever is wrong is refused before any starts."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from blockwright.bench.job import BenchmarkJob
from blockwright.bench.results import Problem
from blockwright.bench.suite import settings as kinds
from blockwright.bench.suite.catalog import CATALOG
from blockwright.formats import toml

Choice = dict[str, dict[str, Any]]
"""The settings of each benchmark to run."""

_PACKAGES = {"": [], "torch": ["torch"], "hf": ["torch", "transformers"], "gpu": ["triton"]}
_ON_OUR_KERNELS = "gemm", "linear", "attention", "model", "conv", "lstm", "llm"


def launched_rank() -> int | None:
    """This process's rank, if a launcher such as torchrun started it."""
    is_launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ["RANK"]) if is_launched and int(os.environ["WORLD_SIZE"]) > 1 else None


def _known(name: str, where: str = "") -> str:
    if name not in CATALOG:
        raise ValueError(
            f"{where}{name!r} is not a benchmark; choose from {', '.join(CATALOG)}"
            + ("" if where else ", or give a .toml file")
        )
    return name


def _from_file(path: Path) -> Choice:
    tables = toml.read(path)
    full = {"full": kinds.flag(tables.pop("full"), f"{path}: full")} if "full" in tables else {}
    chosen: Choice = {}
    for name, given in tables.items():
        known = CATALOG[_known(name, f"{path}: ")].settings
        if not isinstance(given, dict):
            raise ValueError(f"{path}: {name} must be a table, as in [{name}]")
        chosen[name] = dict(full)
        for key, value in given.items():
            if key not in known:
                raise ValueError(f"{path}: [{name}] has no {key!r}, only {', '.join(known)}")
            chosen[name][key] = known[key].read(value, f"{path}: {name}.{key}")
    if not chosen:
        raise ValueError(f"{path} names no benchmark; add a table such as [memory]")
    return chosen


def choose(words: Sequence[str], *, full: bool, flags: Mapping[str, Any]) -> Choice:
    """`words` are names and TOML files. `flags` override settings of the same name."""
    given: Choice = {}
    for word in words or [name for name, own in CATALOG.items() if full or own.is_quick]:
        own = _from_file(Path(word)) if word.lower().endswith(".toml") else {_known(word): {}}
        for name, settings in own.items():
            given.setdefault(name, {}).update(settings)
    chosen: Choice = {}
    for name, settings in given.items():
        is_full, known = full or settings.get("full", False), CATALOG[name].settings
        usual = {
            key: s.full if is_full and s.full is not None else s.quick for key, s in known.items()
        }
        flagged = {key: value for key, value in flags.items() if key in known and value is not None}
        chosen[name] = usual | settings | flagged | {"full": is_full}
    for key, value in flags.items():
        if value is not None and not any(key in own for own in chosen.values()):
            raise ValueError(f"--{key} applies to none of {', '.join(chosen)}")
    if (path := chosen.get("disk", {}).get("path")) and not (
        os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)
    ):
        raise ValueError(f"the disk's path must be a folder that can be written to, got {path!r}")
    if launched_rank() is not None and list(chosen) != ["collectives"]:
        raise ValueError("under a launcher such as torchrun, name collectives and nothing else")
    return chosen


def devices(wanted: Sequence[str], gpus: Sequence[str]) -> list[str]:
    if not wanted:
        return [*gpus] if gpus and launched_rank() is not None else ["cpu", *gpus]
    found = [own for name in wanted for own in ((gpus or [name]) if name == "cuda" else [name])]
    for name in found:
        if name != "cpu" and name not in gpus:
            raise ValueError(f"--device {name} is not one of {', '.join(['cpu', *gpus])}")
    return list(dict.fromkeys(found))


def _lacking(name: str, device: str, *extras: str) -> Problem | None:
    for extra in extras:
        for package in _PACKAGES[extra]:
            if find_spec(package) is None:
                remedy = f"install Blockwright's [{extra}] extra"
                return Problem(name, "skipped", f"{package} is not installed", remedy, device)
    return None


def _jobs_of(
    name: str, settings: dict[str, Any], chosen: Sequence[str]
) -> Iterator[BenchmarkJob | Problem]:
    own, gpus = CATALOG[name], tuple(device for device in chosen if device != "cpu")
    if name == "disk":
        remedy = "give a folder on it as --path"
        skipped = Problem(name, "skipped", "no disk was chosen", remedy, "disk")
        yield BenchmarkJob(name, own.on_cpu, settings, ("disk",)) if settings["path"] else skipped
        return
    if "cpu" in chosen:
        yield _lacking(name, "cpu", own.needs) or BenchmarkJob(name, own.on_cpu, settings)
    if settings.get("algorithms") and not gpus:
        reason = "gloo has no choice of algorithm"
        yield Problem("collectives/algorithms", "skipped", reason, "run on GPUs")
    for group in ([gpus] if own.together else [(gpu,) for gpu in gpus]) if gpus else ():
        siblings = {"siblings": [gpu for gpu in gpus if gpu not in group]}
        job = BenchmarkJob(name, own.on_gpu or "", settings | siblings, group)
        yield _lacking(name, job.device, own.needs, "gpu" * (name in _ON_OUR_KERNELS)) or job
        for algorithm in settings.get("algorithms", ()):
            yield replace(job, environment={"NCCL_ALGO": algorithm})


def jobs(choice: Choice, chosen_devices: Sequence[str]) -> tuple[list[BenchmarkJob], list[Problem]]:
    """Repeats come after all the first tries, so that they meet the machine in another mood."""
    found = [own for name in choice for own in _jobs_of(name, choice[name], chosen_devices)]
    first = [own for own in found if isinstance(own, BenchmarkJob)]
    laps = [job.settings.get("processes", 1) for job in first]
    ordered = [
        # One look at the peers is enough, and they take most of the time.
        replace(job, settings=job.settings | {"peers": False}) if lap else job
        for lap in range(max(laps, default=0))
        for job, n in zip(first, laps, strict=True)
        if lap < n
    ]
    is_launched = launched_rank() is not None
    return (
        [
            replace(j, settings=j.settings | {"joins": is_launched * n})
            for n, j in enumerate(ordered, 1)
        ],
        [own for own in found if isinstance(own, Problem)],
    )
