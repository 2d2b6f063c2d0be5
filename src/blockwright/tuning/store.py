"""The winners of past searches, in one file for each CPU or GPU model and instruction set.

The machine search has a second file of the same form, with a winner for each kind of product.
"""

import functools
import hashlib
import json
import warnings
from pathlib import Path

from blockwright.core.files import write_bytes
from blockwright.jit import cache
from blockwright.jit.binding import LLVM_VERSION
from blockwright.jit.target import Target, cpu_model
from blockwright.tuning.choice import SETTINGS, Choice
from blockwright.tuning.gpu_info import GpuInfo
from blockwright.tuning.kinds import KINDS, is_variant

_FORMAT_VERSION = 1
_LARGEST_FILE = 16 << 20


class _UnusableError(Exception):
    pass


def path(target: Target | GpuInfo) -> Path:
    model = target.name if isinstance(target, GpuInfo) else f"{cpu_model()} {target.cpu}"
    machine = hashlib.sha256(model.encode()).hexdigest()[:12]
    return cache.folder() / f"tuning-{target.isa}-{machine}.json"


def machine_path(target: Target) -> Path:
    """Named after all that the result depends on, so that installations never undo each other's."""
    version = hashlib.sha256(repr((_header(target), target.cpu)).encode()).hexdigest()[:12]
    return path(target).with_name(f"machine-{target.isa}-{version}.json")


def _header(target: Target | GpuInfo) -> dict[str, object]:
    """What the timings depended on."""
    if isinstance(target, GpuInfo):
        kernels = cache.sources_digest("gpu", "tuning")
        versions = {"gpu": target.name, "triton": target.compiler, "kernels": kernels}
        return {"format_version": _FORMAT_VERSION, **versions}
    return {
        "format_version": _FORMAT_VERSION,
        "cpu": cpu_model(),
        "isa": target.isa,
        "llvm": LLVM_VERSION,
        "kernels": cache.sources_digest(*cache.KERNEL_PACKAGES),
    }


def _read(file: Path, target: Target | GpuInfo) -> dict[str, Choice]:
    if not file.exists():
        return {}
    if not file.is_file() or file.stat().st_size > _LARGEST_FILE:
        raise _UnusableError("it is not a file of a plausible size")
    try:
        stored = json.loads(file.read_bytes())
        changed = [name for name, value in _header(target).items() if stored[name] != value]
        if changed:
            raise _UnusableError(f"it is stale, as its {changed[0]!r} differs")
        choices = {name: Choice(**knobs) for name, knobs in stored["winners"].items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise _UnusableError(f"it is damaged ({type(error).__name__}: {error})") from None
    for name, choice in choices.items():
        for knob, value in choice.knobs().items():
            if value not in SETTINGS[knob]:
                raise _UnusableError(f"it is damaged: {name!r} has {knob} = {value!r}")
    return choices


@functools.cache
def winners(target: Target | GpuInfo) -> dict[str, Choice]:
    """The stored choice for each shape class. The file is read once."""
    try:
        file = path(target)
        return _read(file, target)
    except _UnusableError as reason:
        message = f"ignoring the tuning store {file}: {reason}. `blockwright tune` replaces it."
        warnings.warn(message, stacklevel=1)
    except (OSError, RuntimeError):
        pass  # No home folder, or none that can be read: as if nothing had been tuned.
    return {}


def save(target: Target | GpuInfo, shape_class: str, choice: Choice) -> None:
    """Add a winner to this process's, and to whatever the file holds by now."""
    winners(target)[shape_class] = choice
    file = path(target)
    try:
        known = _read(file, target)
    except _UnusableError:
        known = {}
    _write(file, target, known | {shape_class: choice})


def read_machine_winners(target: Target) -> dict[str, Choice]:
    """The stored choice for each kind of product. What is unusable is simply searched again."""
    try:
        stored = _read(machine_path(target), target)
    except (_UnusableError, OSError, RuntimeError):
        return {}
    return {
        kind: stored[kind] for kind in KINDS if kind in stored and is_variant(kind, stored[kind])
    }


machine_winners = functools.cache(read_machine_winners)
"""As they were when this process first asked."""


def save_machine_winner(target: Target, kind: str, choice: Choice) -> None:
    _write(machine_path(target), target, read_machine_winners(target) | {kind: choice})
    machine_winners.cache_clear()


def _write(file: Path, target: Target | GpuInfo, choices: dict[str, Choice]) -> None:
    stored = {name: choice.knobs() for name, choice in sorted(choices.items())}
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_bytes(file, json.dumps(_header(target) | {"winners": stored}, indent=1).encode())
