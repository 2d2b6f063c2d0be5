"""The cases of published guides, so that our figures can stand beside theirs."""

from typing import Any, NamedTuple


class PresetBenchmark(NamedTuple):
    settings: dict[str, Any]
    scaled_down: dict[str, Any] | None = None
    """What a CPU runs in their place, or the disk of a machine with no GPU."""
    description: str = ""
    """That, in words."""


_KIB, _MIB, _GIB = 2**10, 2**20, 2**30
_ONCE = {"processes": 1}
_DISK_PATTERNS = [
    *((way, size) for way in ("write", "read") for size in (_MIB, 512 * _KIB, _KIB)),
    *((way, _KIB) for way in ("randwrite", "randread")),
]

_AZURE = {
    "compute": PresetBenchmark(
        _ONCE
        | {"sides": [2**power for power in range(10, 16)], "dtypes": ["float8", "float16"]}
        | {"shapes": [(1024, 2145, 1024), (6144, 12288, 12288), (802816, 192, 768)]},
        {"shapes": [*((2**p,) * 3 for p in range(10, 13)), (1024, 2145, 1024), (50176, 192, 768)]},
        "products in float32, up to 4096 cubed",
    ),
    "gemm": PresetBenchmark(
        _ONCE | {"sweep": list(range(16, 4097, 16)), "fixed": 4096},
        {"sweep": list(range(32, 513, 32)), "fixed": 512},
        "sweeps up to 512",
    ),
    "sustained": PresetBenchmark({"seconds": 120}, {"seconds": 20}, "20 seconds of load"),
    # The smaller size is for a GPU that has no room for the guide's.
    "memory": PresetBenchmark(
        _ONCE | {"sizes": [_GIB, 8 * 1_308_622_848]}, {"sizes": [_GIB]}, "arrays of 1 GiB"
    ),
    "latency": PresetBenchmark(
        _ONCE
        | {"sizes": [_GIB], "numa_size": _GIB, "stride": 512, "window": 256 * _KIB, "rounds": 120}
    ),
    "dense_attention": PresetBenchmark(
        {"lengths": [8192]}, {"lengths": [1024]}, "attention over 1,024 tokens"
    ),
    "transfer": PresetBenchmark(_ONCE | {"sizes": [512 * _MIB]}),
    "collectives": PresetBenchmark(
        _ONCE
        | {"sizes": [2**power for power in range(3, 34)], "operations": ["all_reduce"]}
        | {"algorithms": ["Tree", "Ring", "NVLS", "NVLSTree"]},
        {"sizes": [2**power for power in range(3, 27)], "algorithms": []},
        "all-reduce on gloo, up to 64 MiB and with one algorithm",
    ),
    "disk": PresetBenchmark(
        _ONCE
        | {"jobs": 4, "depth": 255, "size": 10 * _GIB, "seconds": 300, "time_based": False}
        | {"patterns": _DISK_PATTERNS},
        {"size": 256 * _MIB, "seconds": 5},
        "files of 256 MiB, for up to 5 seconds",
    ),
    "throughput": PresetBenchmark({}),
}
PRESETS = {"azure": _AZURE}


def settings_of(preset: str) -> dict[str, dict[str, Any]]:
    if preset not in PRESETS:
        raise ValueError(f"--preset must be one of {', '.join(PRESETS)}, got {preset!r}")
    return {name: one.settings | {"preset": preset} for name, one in PRESETS[preset].items()}


def scale_down(name: str, settings: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The smaller settings, and what changed. Those that a user gave stay."""
    if (one := PRESETS.get(settings.get("preset", ""), {}).get(name)) is None:
        return settings, ""
    changes = {k: v for k, v in (one.scaled_down or {}).items() if settings[k] == one.settings[k]}
    return settings | changes, one.description * bool(changes)
