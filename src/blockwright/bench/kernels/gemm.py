"""The dense product beside PyTorch, NumPy and ONNX Runtime, on DeepBench's shapes."""

import csv
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import resources
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockwright.bench import kernel_sampling
from blockwright.bench.kernel_sampling import Measurement
from blockwright.bench.kernels import common
from blockwright.bench.kernels.common import MAX_ELEMENTS, max_relative_error
from blockwright.bench.machine import environment
from blockwright.bench.models import onnx_peer
from blockwright.bench.report.tables import make_table
from blockwright.bench.results import group_by
from blockwright.core.errors import WrongResultError
from blockwright.core.units import format_flop_rate, format_seconds
from blockwright.cpu.common.dtypes import scalar_of
from blockwright.cpu.probes.peaks import ReadProbe
from blockwright.cpu.products import PackedLinear, matmul
from blockwright.jit.target import cache_bytes
from blockwright.ops import machine
from blockwright.weights.table import formats_for, parse_storage

CASES = ("small", "packed", "float16", "bfloat16", "large", "one-row")
PAUSE_SECONDS = 0.15  # OpenBLAS's threads spin for about 0.1 s after a call

_SMALL_SIDE = 128
_TURN_SECONDS = 0.03
_HOPELESS_RATIO = 20  # a peer this many times as slow is timed once
_QUICK_FLOPS = {"small": 1e9, "packed": 1e9, "float16": 2e8, "bfloat16": 2e8, "large": 5e10}
_ONE_ROW_CACHES = 8  # the one-row weight is this many times the last level of cache


class GemmShape(NamedTuple):
    """An m x k matrix times a k x n one. `op` says which are stored transposed."""

    m: int
    n: int
    k: int
    op: str

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def title(self) -> str:
        return "{}x{}x{}:{}".format(*self)

    def make_operands(self, new_tensor: Callable[[int, int], Tensor]) -> tuple[Tensor, Tensor]:
        m, n, k, op = self
        a = new_tensor(m, k) if op[0] == "N" else new_tensor(k, m).T
        return a, new_tensor(k, n) if op[1] == "N" else new_tensor(n, k).T


@dataclass(frozen=True, kw_only=True)
class GemmMeasurement(Measurement):
    """Its facts are our error and the peers', against float64 on some rows."""

    case: str
    shape: GemmShape
    storage: str


def deepbench_shapes() -> list[GemmShape]:
    lines = (resources.files(__package__) / "deepbench.csv").read_text().splitlines()
    return [GemmShape(int(m), int(n), int(k), op) for m, n, k, op in csv.reader(lines[1:])]


def choose_cases(
    cases: Sequence[str], shapes: Sequence[GemmShape], *, full: bool
) -> list[tuple[str, GemmShape | str]]:
    """Each case, or all, with its shapes: those given, DeepBench's, or a few of the cheapest.

    The one-row case has storage types in place of shapes.
    """
    for case in cases:
        common.check_case(case, CASES)
    for m, n, k, _ in shapes:
        if max(m * k, k * n, m * n) > MAX_ELEMENTS:
            raise ValueError(f"{m}x{n}x{k} has a matrix past the limit of {MAX_ELEMENTS} elements")
    chosen: list[tuple[str, GemmShape | str]] = []
    for case in cases or CASES[: -1 if shapes else None]:
        if case == "one-row":
            chosen += [(case, storage) for storage in formats_for()]
            continue
        pool, is_large = shapes or deepbench_shapes(), case == "large"
        suitable = [shape for shape in pool if (min(shape.m, shape.n) > _SMALL_SIDE) == is_large]
        if not (full or shapes):
            suitable = [shape for shape in suitable if shape.flops <= _QUICK_FLOPS[case]]
            suitable = suitable[:: 3 if len(suitable) > 6 else 1]
        chosen += [(case, shape) for shape in suitable]
    if not chosen:
        raise ValueError(f'no shape suits {", ".join(cases)}: "large" means m and n above 128')
    return chosen


def measure(cases: Sequence[tuple[str, GemmShape | str]], rounds: int) -> Iterator[GemmMeasurement]:
    for case, shape_or_storage in cases:
        with match_numpy_threads():
            if isinstance(shape_or_storage, str):
                measurement = _measure_one_row(shape_or_storage, rounds)
            else:
                measurement = _measure_product(case, shape_or_storage, rounds)
        yield measurement


def match_numpy_threads() -> Any:
    """A context in which NumPy's BLAS has as many threads as PyTorch."""
    if find_spec("threadpoolctl") is None:
        return nullcontext()
    from threadpoolctl import threadpool_limits

    return threadpool_limits(torch.get_num_threads(), user_api="blas")


def make_contenders(a: Tensor, b: Tensor, *, packed: bool = False) -> dict[str, Callable[[], Any]]:
    contenders: dict[str, Callable[[], Any]]
    if packed:
        contenders = {"ours": partial(PackedLinear(b.T), a)}
        if onnx_peer.is_installed():
            contenders["ONNX Runtime"] = partial(onnx_peer.load_matmul(b), a.numpy())
        return contenders
    # All write into an array made beforehand, since that is their fastest form.
    out = a.new_zeros(len(a), b.shape[1])
    contenders = {"ours": partial(matmul, a, b, out=out), "torch": partial(torch.mm, a, b, out=out)}
    if a.dtype == torch.float32:
        contenders["NumPy"] = partial(np.matmul, a.numpy(), b.numpy(), out=out.numpy())
    return contenders


def _check_error(error: float, dtype: torch.dtype, shape: GemmShape) -> None:
    # The rounding of the result, and that of a long sum in fp32.
    if not error <= torch.finfo(dtype).eps + 1e-4:
        sizes = "Shape(m={}, n={}, k={}, op={!r})".format(*shape)
        raise WrongResultError(f"the product of {sizes} in {dtype} is off by {error:.1e}")


def _make_measurement(
    case: str, shape: GemmShape, storage: str, times: dict[str, Any], errors: dict[str, float]
) -> GemmMeasurement:
    name = f"gemm/{case}/{shape.title}, {storage}"
    facts = {"error": errors.pop("ours"), "peer_errors": errors}
    return GemmMeasurement(name, times, shape.flops, facts, case=case, shape=shape, storage=storage)


def _measure_product(case: str, shape: GemmShape, rounds: int) -> GemmMeasurement:
    storage = case if "float" in case else "float32"
    dtype, generator = getattr(torch, storage), torch.Generator().manual_seed(0)
    a, b = shape.make_operands(partial(torch.randn, generator=generator, dtype=dtype))
    rows = common.rows_to_check(shape.m)
    expected = a[rows].double() @ b.double()

    contenders, errors, times = make_contenders(a, b, packed=case == "packed"), {}, {}
    contenders["ours"]()  # compiles
    for name, run in contenders.items():
        start = time.perf_counter()
        product = run()
        times[name] = time.perf_counter() - start
        errors[name] = max_relative_error(torch.as_tensor(product)[rows], expected)
    _check_error(errors["ours"], dtype, shape)
    limit = max(_HOPELESS_RATIO * times["ours"], 0.3)
    close = {name: run for name, run in contenders.items() if times[name] < limit}
    times |= kernel_sampling.measure(
        close, rounds=rounds, seconds=_TURN_SECONDS, pause=PAUSE_SECONDS
    )
    return _make_measurement(case, shape, storage, times, errors)


def _measure_one_row(storage: str, rounds: int) -> GemmMeasurement:
    """The peer is a loop that only reads as many bytes."""
    size = scalar_of(parse_storage(storage)).size
    k, distinct = 4096, 256
    repeats = max(_ONE_ROW_CACHES * cache_bytes(3) // (k * distinct * size), 1)
    # Whole numbers up to 127, which every storage type holds exactly.
    rows = np.random.default_rng(0).integers(-127, 128, (distinct, k), np.int8)
    rows[:, 0] = 127
    layer = PackedLinear(np.tile(rows, (repeats, 1)), storage=storage)
    x, shape = torch.randn(1, k), GemmShape(1, distinct * repeats, k, "NT")
    expected = (x.double() @ torch.from_numpy(rows).double().T).repeat(1, repeats)
    error = max_relative_error(torch.as_tensor(layer(x)), expected)
    _check_error(error, torch.float32, shape)
    reading = ReadProbe(machine.current(), layer.nbytes)
    contenders: dict[str, Any] = {"ours": partial(layer, x), "reading": reading}
    times = kernel_sampling.measure(contenders, rounds=2 * rounds, seconds=_TURN_SECONDS)
    return _make_measurement("one-row", shape, storage, times, {"ours": error})


def as_tables(measurements: Sequence[GemmMeasurement]) -> Iterator[object]:
    headings = "case", "m", "n", "k", "op", "stored as", "time", "rate", "error"
    shapes = make_table("Every shape", *headings, "best peer", "its error", "against it")
    for measurement in measurements:
        peer_error = measurement.facts["peer_errors"].get(measurement.best_peer)
        shapes.add_row(
            measurement.case,
            *map(str, measurement.shape),
            measurement.storage,
            format_seconds(measurement.ours),
            format_flop_rate(measurement.shape.flops / measurement.ours),
            f"{measurement.facts['error']:.0e}",
            measurement.best_peer or "-",
            "-" if peer_error is None else f"{peer_error:.0e}",
            "-" if measurement.gain is None else f"{measurement.gain:.2f}x",
        )
    yield shapes
    means = make_table("Against the best peer", "case", "shapes", "geometric mean", "least")
    for case, group in group_by(measurements, lambda measurement: measurement.case).items():
        if gains := [measurement.gain for measurement in group if measurement.gain is not None]:
            mean, least = geometric_mean(gains), min(gains)
            means.add_row(case, str(len(gains)), f"{mean:.2f}x", f"{least:.2f}x")
    yield means
    yield environment.describe_briefly()
    if not all(measurement.peers for measurement in measurements):
        yield "Packed weights were not compared: onnx and onnxruntime are not installed."
    if forced := [name for name in os.environ if name.startswith(("OPENBLAS_", "MKL_"))]:
        yield f"These settings may slow a peer down: {', '.join(sorted(forced))}."
