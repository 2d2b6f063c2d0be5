"""Every benchmark of the suite, with its settings. An empty default depends on the machine."""

from functools import partial
from typing import Any, NamedTuple

from blockwright.bench.machine.cases import TOKEN_LENGTHS
from blockwright.bench.models import BUILTIN_CASES
from blockwright.bench.suite import settings as readers
from blockwright.bench.suite.settings import SettingReader, count, one_of, several


class Setting(NamedTuple):
    read: SettingReader
    quick: Any
    full: Any = None
    """If it differs."""


class Estimate(NamedTuple):
    """The seconds that one process takes on two Zen 5 cores, apart from any that it is told to."""

    quick: float = 10
    full: float = 10
    preset: float = 10


class SuiteBenchmark(NamedTuple):
    function: str
    """Within `blockwright.bench`, as module:name. It takes a job, and yields findings."""
    settings: dict[str, Setting]
    extra: str = ""
    """The extra that it needs on a CPU."""
    shares_gpus: bool = False
    """Whether one job has all the GPUs."""
    is_quick: bool = True
    """Otherwise it runs only by name, or with --full."""
    gpu_function: str = ""
    """If it differs."""
    seconds: Estimate = Estimate()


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
_SIZES = Setting(several(readers.byte_count), [])
_COUNTS = several(count(1, 2**20))
_SIDES = several(count(1, 2**15))


def _repeat_settings(rounds: int, processes: int, full_processes: int = 3) -> dict[str, Setting]:
    return {
        "rounds": Setting(count(1, 1000), rounds, max(rounds, 5)),
        "processes": Setting(count(1, 100), processes, full_processes),
    }


def _machine_benchmark(name: str, seconds: Estimate, **settings: Setting) -> SuiteBenchmark:
    on_cpu, on_gpu = f"machine.cpu:{name}", f"machine.accelerator:{name}"
    return SuiteBenchmark(on_cpu, settings, gpu_function=on_gpu, seconds=seconds)


CATALOG = {
    "compute": _machine_benchmark(
        "measure_compute",
        Estimate(1, 1, 10),
        shapes=Setting(several(readers.product_shape), []),
        **_repeat_settings(4, 3),
        sides=Setting(several(count(16, 2**15)), [8192], [1024, 4096, 8192, 16384]),
        dtypes=Setting(several(one_of(*_DTYPES)), _DTYPES),
    ),
    "memory": _machine_benchmark(
        "measure_memory",
        Estimate(3, 25, 40),
        **_repeat_settings(3, 2),
        sizes=_SIZES,
        threads=Setting(_COUNTS, []),
    ),
    "latency": _machine_benchmark(
        "measure_latency",
        Estimate(4, 4, 4),
        **_repeat_settings(3, 2),
        sizes=_SIZES,
        stride=Setting(readers.stride, 64),
        window=Setting(readers.byte_count, 0),
        numa_size=Setting(readers.byte_count, 0),
    ),
    "transfer": _machine_benchmark(
        "measure_transfer", Estimate(1, 1, 1), **_repeat_settings(4, 2), sizes=_SIZES
    ),
    "gemm": SuiteBenchmark(
        "kernels.jobs:measure_gemm",
        {
            **_repeat_settings(3, 1, 2),
            "sweep": Setting(_SIDES, [16, 128, 1024], [2**power for power in range(13)]),
            "fixed": Setting(count(1, 2**15), 0),
        },
        "torch",
        seconds=Estimate(full=250, preset=40),
    ),
    "linear": SuiteBenchmark(
        "kernels.jobs:measure_linear",
        {
            **_repeat_settings(4, 3),
            "blocks": Setting(several(readers.pair), []),
            "layers": Setting(several(readers.pair), []),
            "rows": Setting(_COUNTS, []),
            "densities": Setting(
                several(readers.density), [0.1, 0.5, 1], [0.05, 0.1, 0.2, 0.5, 0.75, 1]
            ),
            "peers": Setting(readers.flag, True),
        },
        "torch",
        seconds=Estimate(full=110),
    ),
    "attention": SuiteBenchmark(
        "kernels.jobs:measure_attention",
        {
            **_repeat_settings(3, 1, 2),
            "lengths": Setting(_COUNTS, []),
            "heads": Setting(count(1, 1024), 8),
            "head_dim": Setting(count(1, 256), 64),
            "flex": Setting(readers.flag, False, True),
        },
        "torch",
        seconds=Estimate(full=35),
    ),
    "dense_attention": SuiteBenchmark(
        "machine.dense_attention:run",
        {
            **_repeat_settings(3, 1, 1),
            "lengths": Setting(_COUNTS, []),
            "batch": Setting(count(1, 1024), 2),
            "width": Setting(count(1, 2**15), 2048),
            "head_dims": Setting(several(count(8, 256)), [64, 128]),
        },
        "torch",
        is_quick=False,
        seconds=Estimate(30, 30, 30),
    ),
    "model": SuiteBenchmark(
        "models.builtin:run",
        {
            **_repeat_settings(3, 1, 1),
            "cases": Setting(several(one_of(*BUILTIN_CASES)), ["eager"], BUILTIN_CASES),
        },
        "hf",
        seconds=Estimate(full=210),
    ),
    "conv": SuiteBenchmark(
        "kernels.training:measure_conv",
        {
            **_repeat_settings(5, 1, 2),
            "channels": Setting(count(1, 2**13), 256),
            "side": Setting(count(1, 2**12), 28),
            "batch": Setting(count(1, 2**12), 8),
            "densities": Setting(several(readers.density), [0.2], [0.1, 0.2, 0.5]),
        },
        "torch",
        is_quick=False,
        seconds=Estimate(15, 40),
    ),
    "lstm": SuiteBenchmark(
        "kernels.training:measure_lstm",
        {
            **_repeat_settings(5, 1, 2),
            "hidden": Setting(count(1, 2**15), 2048),
            "steps": Setting(count(1, 2**12), 64),
            "batch": Setting(count(1, 2**12), 32),
            "densities": Setting(several(readers.density), [0.1]),
        },
        "torch",
        is_quick=False,
        seconds=Estimate(25, 25),
    ),
    "adamw": SuiteBenchmark(
        "kernels.training:measure_adamw",
        {
            **_repeat_settings(5, 1, 2),
            "values": Setting(several(count(1, 2**32)), [2**23], [2**17, 2**20, 2**23, 2**25]),
            "tensors": Setting(count(1, 2**12), 16),
        },
        "torch",
        is_quick=False,
    ),
    "sustained": SuiteBenchmark(
        "machine.sustained:run",
        {"seconds": Setting(readers.duration, 3, 120), "side": Setting(count(16, 2**15), 0)},
        "torch",
        shares_gpus=True,
        seconds=Estimate(2, 2, 2),
    ),
    "collectives": SuiteBenchmark(
        "machine.collectives:run",
        {
            **_repeat_settings(3, 1, 2),
            "sizes": _SIZES,
            "ranks": Setting(count(2, 64), 0),
            "operations": Setting(several(one_of(*_OPERATIONS)), _OPERATIONS),
            "algorithms": Setting(several(one_of(*_ALGORITHMS)), []),
        },
        "torch",
        shares_gpus=True,
        seconds=Estimate(full=50),
    ),
    "disk": SuiteBenchmark(
        "machine.disk:run",
        {
            "processes": Setting(count(1, 100), 2, 3),
            "path": Setting(readers.folder, ""),
            "size": Setting(partial(readers.byte_count, least=2**20), 2**28, 2**32),
            "seconds": Setting(readers.duration, 1, 20),
            "depth": Setting(count(1, 1024), 32),
            "jobs": Setting(count(1, 256), 1),
            "time_based": Setting(readers.flag, True),
            "patterns": Setting(
                several(readers.disk_pattern),
                [("read", 2**20), ("randread", 4096), ("randwrite", 4096)],
            ),
            "engine": Setting(one_of("libaio", "io_uring", "posixaio", "psync"), "libaio"),
        },
        seconds=Estimate(2, 4, 2),
    ),
    "llm": SuiteBenchmark(
        "models.llm:run",
        {
            **_repeat_settings(3, 1, 1),
            "model": Setting(readers.text, ""),
            "sparsity": Setting(readers.share, 0.8),
            "batches": Setting(_COUNTS, [1], [1, 8]),
            "inputs": Setting(_COUNTS, [64], [128, 512]),
            "outputs": Setting(_COUNTS, [4], [8, 64]),
        },
        "hf",
        seconds=Estimate(full=490),
    ),
    "throughput": SuiteBenchmark(
        "serving.throughput:run",
        {
            "processes": Setting(count(1, 100), 1),
            "generator": Setting(readers.text, ""),
            "served_model": Setting(readers.text, ""),
            "lengths": Setting(several(readers.token_lengths), TOKEN_LENGTHS),
            "clients": Setting(count(1, 4096), 0),
            "requests": Setting(count(1, 2**20), 0),
        },
        is_quick=False,
        seconds=Estimate(160, 160, 160),
    ),
}
