"""From what was asked for to the jobs to run. Whatever is wrong is refused before any starts."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from blockwright.bench.job import BenchmarkJob
from blockwright.bench.results import Problem
from blockwright.bench.suite import presets
from blockwright.bench.suite import settings as readers
from blockwright.bench.suite.catalog import CATALOG
from blockwright.core.extras import install_advice
from blockwright.formats import toml

SettingsByBenchmark = dict[str, dict[str, Any]]
"""The settings of each benchmark to run."""

_PACKAGES = {"": [], "torch": ["torch"], "hf": ["torch", "transformers"], "gpu": ["triton"]}
_PACKAGES["serve"] = ["fastapi", "uvicorn"]
_NEED_TRITON = "gemm", "linear", "attention", "dense_attention", "model", "conv", "lstm", "llm"


def launched_rank() -> int | None:
    """This process's rank, if a launcher such as torchrun started it."""
    is_launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ["RANK"]) if is_launched and int(os.environ["WORLD_SIZE"]) > 1 else None


def _check_name(name: str, where: str = "") -> str:
    if name not in CATALOG:
        raise ValueError(
            f"{where}{name!r} is not a benchmark; choose from {', '.join(CATALOG)}"
            + ("" if where else ", or give a .toml file")
        )
    return name


def _read_settings_file(path: Path) -> SettingsByBenchmark:
    tables = toml.read(path)
    full = {"full": readers.flag(tables.pop("full"), f"{path}: full")} if "full" in tables else {}
    chosen: SettingsByBenchmark = {}
    for name, table in tables.items():
        known = CATALOG[_check_name(name, f"{path}: ")].settings
        if not isinstance(table, dict):
            raise ValueError(f"{path}: {name} must be a table, as in [{name}]")
        chosen[name] = dict(full)
        for key, value in table.items():
            if key not in known:
                raise ValueError(f"{path}: [{name}] has no {key!r}, only {', '.join(known)}")
            chosen[name][key] = known[key].read(value, f"{path}: {name}.{key}")
    if not chosen:
        raise ValueError(f"{path} names no benchmark; add a table such as [memory]")
    return chosen


def choose_benchmarks(
    words: Sequence[str], *, full: bool, flags: Mapping[str, Any], preset: str | None = None
) -> SettingsByBenchmark:
    """`words` are names and TOML files. Those override the preset, and `flags` override all."""
    requested: SettingsByBenchmark = {}
    preset_settings = presets.settings_of(preset) if preset else {}
    usual = list(preset_settings) or [
        name for name, spec in CATALOG.items() if full or spec.is_quick
    ]
    for word in words or usual:
        if word.lower().endswith(".toml"):
            for name, settings in _read_settings_file(Path(word)).items():
                requested.setdefault(name, {}).update(settings)
        else:
            requested.setdefault(_check_name(word), {})
    chosen: SettingsByBenchmark = {}
    for name, settings in requested.items():
        is_full, known = full or settings.get("full", False), CATALOG[name].settings
        defaults = {
            key: s.full if is_full and s.full is not None else s.quick for key, s in known.items()
        }
        flagged = {key: value for key, value in flags.items() if key in known and value is not None}
        chosen[name] = (
            defaults | preset_settings.get(name, {}) | settings | flagged | {"full": is_full}
        )
    for key, value in flags.items():
        if value is not None and not any(key in settings for settings in chosen.values()):
            raise ValueError(f"--{key} applies to none of {', '.join(chosen)}")
    path = chosen.get("disk", {}).get("path")
    if path and not (os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)):
        raise ValueError(f"the disk's path must be a folder that can be written to, got {path!r}")
    generator = chosen.get("throughput", {}).get("generator")
    if generator and "://" not in generator and not os.path.isfile(generator):
        raise ValueError(f"the generator must be a .bwx file or an address, got {generator!r}")
    if launched_rank() is not None and list(chosen) != ["collectives"]:
        raise ValueError("under a launcher such as torchrun, name collectives and nothing else")
    return chosen


def choose_devices(names: Sequence[str], gpus: Sequence[str]) -> list[str]:
    if not names:
        return [*gpus] if gpus and launched_rank() is not None else ["cpu", *gpus]
    devices: list[str] = []
    for name in names:
        devices += gpus if gpus and name == "cuda" else [name]
    for name in devices:
        if name != "cpu" and name not in gpus:
            raise ValueError(f"--device {name} is not one of {', '.join(['cpu', *gpus])}")
    return list(dict.fromkeys(devices))


def _skip_if_missing(job: BenchmarkJob, *extras: str) -> BenchmarkJob | Problem:
    for extra in extras:
        for package in _PACKAGES[extra]:
            if find_spec(package) is None:
                remedy = install_advice(extra)
                return Problem(
                    job.name, "skipped", f"{package} is not installed", remedy, job.device
                )
    return job


def _make_jobs_for(
    name: str, settings: dict[str, Any], devices: Sequence[str]
) -> Iterator[BenchmarkJob | Problem | str]:
    benchmark, gpus = CATALOG[name], tuple(device for device in devices if device != "cpu")
    smaller, how = presets.scale_down(name, settings)
    job = BenchmarkJob(name, benchmark.function, smaller)
    if name == "disk":
        remedy = "give a folder on it as --path"
        skipped = Problem(name, "skipped", "no disk was chosen", remedy, "disk")
        job = replace(job, settings=settings if gpus else smaller, devices=("disk",))
        yield job if settings["path"] else skipped
        if how and settings["path"] and not gpus:
            yield f"With no GPU, disk is scaled down to {how}."
        return
    if name == "throughput":
        if not settings["generator"]:
            remedy = "give a .bwx file or a server's address as --generator"
            yield Problem(name, "skipped", "no model was chosen", remedy)
        elif "://" in settings["generator"]:
            yield replace(job, devices=("server",))
        else:
            yield _skip_if_missing(job, "serve")
        return
    if "cpu" in devices:
        yield _skip_if_missing(job, benchmark.extra, "torch" * bool(settings.get("shapes")))
        if how:
            yield f"On the CPU, {name} is scaled down to {how}."
    if settings.get("algorithms") and not gpus:
        reason = "gloo has no choice of algorithm"
        yield Problem("collectives/algorithms", "skipped", reason, "run on GPUs")
    function = benchmark.gpu_function or benchmark.function
    for group in ([gpus] if benchmark.shares_gpus else [(gpu,) for gpu in gpus]) if gpus else ():
        siblings = {"siblings": [gpu for gpu in gpus if gpu not in group]}
        job = BenchmarkJob(name, function, settings | siblings, group)
        yield _skip_if_missing(job, benchmark.extra, "gpu" * (name in _NEED_TRITON))
        for algorithm in settings.get("algorithms", ()):
            yield replace(job, environment={"NCCL_ALGO": algorithm})


def make_jobs(
    benchmarks: SettingsByBenchmark, devices: Sequence[str]
) -> tuple[list[BenchmarkJob], list[Problem | str]]:
    """The jobs in order, and what must be skipped or scaled down.

    Repeats come after all the first tries, so that they meet the machine in another state.
    """
    planned: list[BenchmarkJob | Problem | str] = []
    for name, settings in benchmarks.items():
        planned += _make_jobs_for(name, settings, devices)
    first_tries = [job for job in planned if isinstance(job, BenchmarkJob)]
    jobs: list[BenchmarkJob] = []
    for repeat in range(max((job.settings.get("processes", 1) for job in first_tries), default=0)):
        for job in first_tries:
            if repeat < job.settings.get("processes", 1):
                # One look at the peers is enough, and they take most of the time.
                changes: dict[str, Any] = {"peers": False} if repeat else {}
                # Under a launcher, the job's number names the process group that it forms.
                changes["launched_job"] = 0 if launched_rank() is None else len(jobs) + 1
                jobs.append(replace(job, settings=job.settings | changes))
    return jobs, [remark for remark in planned if not isinstance(remark, BenchmarkJob)]


def estimate_seconds(job: BenchmarkJob) -> float:
    """From what the usual settings take on two cores, and from any duration that it has."""
    timed = job.settings.get("seconds", 0) * len(job.settings.get("patterns", [job]))
    quick, full, preset = CATALOG[job.name].seconds
    return float(timed + (preset if "preset" in job.settings else full if job["full"] else quick))
