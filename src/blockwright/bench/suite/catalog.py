"""Every benchmark of the suite, with its settings. An empty default depends on the machine."""

from functools import partial
from typing import Any, NamedTuple

from blockwright.bench.suite import settings as kinds
from blockwright.bench.suite.settings import Reader, count, one_of, several


class Setting(NamedTuple):
    read: Reader
    quick: Any
    full: Any = None
    """If it differs."""


class Benchmark(NamedTuple):
    on_cpu: str
    on_gpu: str | None
    settings: dict[str, Setting]
    needs: str = ""
    """The extra that it needs on a CPU."""
    together: bool = False
    """Whether one job has all the GPUs."""
    is_quick: bool = True
    """Otherwise it runs only by name, or with --full."""


_DTYPES = "bfloat16", "float16", "tf32", "float32", "float64", "float8"
_OPERATIONS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "all_to_all",
    "send_receive",
)
_ALGORITHMS = "Ring", "Tree", "NVLS", "NVLSTree", "CollnetDirect", "CollnetChain"
_MODEL_CASES = "eager", "distilbert", "resnet", "dispatch", "start", "memory"
_SIZES = Setting(several(kinds.byte_count), [])
_COUNTS = several(count(1, 2**20))
_SIDES = several(count(1, 2**15))


def _effort(rounds: int, processes: int, full_processes: int = 3) -> dict[str, Setting]:
    return {
        "rounds": Setting(count(1, 1000), rounds, max(rounds, 5)),
        "processes": Setting(count(1, 100), processes, full_processes),
    }


CATALOG = {
    "compute": Benchmark(
        "machine.cpu:compute",
        "machine.accelerator:compute",
        {
            **_effort(4, 3),
            "sides": Setting(several(count(16, 2**15)), [8192], [1024, 4096, 8192, 16384]),
            "dtypes": Setting(several(one_of(*_DTYPES)), _DTYPES),
        },
    ),
    "memory": Benchmark(
        "machine.cpu:memory",
        "machine.accelerator:memory",
        {**_effort(3, 2), "sizes": _SIZES, "threads": Setting(_COUNTS, [])},
    ),
    "latency": Benchmark(
        "machine.cpu:latency", "machine.accelerator:latency", {**_effort(3, 2), "sizes": _SIZES}
    ),
    "transfer": Benchmark(
        "machine.cpu:transfer", "machine.accelerator:transfer", {**_effort(4, 2), "sizes": _SIZES}
    ),
    "gemm": Benchmark(
        "suite.kernels:gemm",
        "suite.kernels:gemm",
        {
            **_effort(3, 1, 2),
            "sweep": Setting(_SIDES, [16, 128, 1024], [2**power for power in range(13)]),
            "fixed": Setting(count(1, 2**15), 0),
        },
        "torch",
    ),
    "linear": Benchmark(
        "suite.kernels:linear",
        "suite.kernels:linear",
        {
            **_effort(4, 3),
            "blocks": Setting(several(kinds.pair), []),
            "layers": Setting(several(kinds.pair), []),
            "rows": Setting(_COUNTS, []),
            "densities": Setting(
                several(kinds.density), [0.1, 0.5, 1], [0.05, 0.1, 0.2, 0.5, 0.75, 1]
            ),
            "peers": Setting(kinds.flag, True),
        },
        "torch",
    ),
    "attention": Benchmark(
        "suite.kernels:attention",
        "suite.kernels:attention",
        {
            **_effort(3, 1, 2),
            "lengths": Setting(_COUNTS, []),
            "heads": Setting(count(1, 1024), 8),
            "head_dim": Setting(count(1, 256), 64),
            "flex": Setting(kinds.flag, False, True),
        },
        "torch",
    ),
    "model": Benchmark(
        "suite.kernels:model",
        "suite.kernels:model",
        {
            **_effort(3, 1, 1),
            "cases": Setting(several(one_of(*_MODEL_CASES)), ["eager"], _MODEL_CASES),
        },
        "hf",
    ),
    "conv": Benchmark(
        "kernels.training:conv",
        "kernels.training:conv",
        {
            **_effort(5, 1, 2),
            "channels": Setting(count(1, 2**13), 256),
            "side": Setting(count(1, 2**12), 28),
            "batch": Setting(count(1, 2**12), 8),
            "densities": Setting(several(kinds.density), [0.2], [0.1, 0.2, 0.5]),
        },
        "torch",
        is_quick=False,
    ),
    "lstm": Benchmark(
        "kernels.training:lstm",
        "kernels.training:lstm",
        {
            **_effort(5, 1, 2),
            "hidden": Setting(count(1, 2**15), 2048),
            "steps": Setting(count(1, 2**12), 64),
            "batch": Setting(count(1, 2**12), 32),
            "densities": Setting(several(kinds.density), [0.1]),
        },
        "torch",
        is_quick=False,
    ),
    "adamw": Benchmark(
        "kernels.training:adamw",
        "kernels.training:adamw",
        {
            **_effort(5, 1, 2),
            "values": Setting(several(count(1, 2**32)), [2**23], [2**17, 2**20, 2**23, 2**25]),
            "tensors": Setting(count(1, 2**12), 16),
        },
        "torch",
        is_quick=False,
    ),
    "sustained": Benchmark(
        "machine.sustained:run",
        "machine.sustained:run",
        {"seconds": Setting(kinds.duration, 3, 120), "side": Setting(count(16, 2**15), 0)},
        "torch",
        together=True,
    ),
    "collectives": Benchmark(
        "machine.collectives:run",
        "machine.collectives:run",
        {
            **_effort(3, 1, 2),
            "sizes": _SIZES,
            "ranks": Setting(count(2, 64), 0),
            "operations": Setting(several(one_of(*_OPERATIONS)), _OPERATIONS),
            "algorithms": Setting(several(one_of(*_ALGORITHMS)), []),
        },
        "torch",
        together=True,
    ),
    "disk": Benchmark(
        "machine.disk:run",
        None,
        {
            "processes": Setting(count(1, 100), 2, 3),
            "path": Setting(kinds.folder, ""),
            "size": Setting(partial(kinds.byte_count, least=2**20), 2**28, 2**32),
            "seconds": Setting(kinds.duration, 1, 20),
            "depth": Setting(count(1, 1024), 32),
            "engine": Setting(one_of("libaio", "io_uring", "posixaio", "psync"), "libaio"),
        },
    ),
    "llm": Benchmark(
        "models.llm:run",
        "models.llm:run",
        {
            **_effort(3, 1, 1),
            "model": Setting(kinds.text, ""),
            "sparsity": Setting(kinds.share, 0.8),
            "batches": Setting(_COUNTS, [1], [1, 8]),
            "inputs": Setting(_COUNTS, [64], [128, 512]),
            "outputs": Setting(_COUNTS, [4], [8, 64]),
        },
        "hf",
    ),
}
