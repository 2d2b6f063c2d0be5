"""The dense product beside PyTorch, NumPy and ONNX Runtime, on DeepBench's shapes."""

import csv
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import resources
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockwright.bench import kernel_sampling
from blockwright.core.errors import WrongResultError
from blockwright.cpu.common.dtypes import NAMES
from blockwright.cpu.packed import STORAGE_TYPES
from blockwright.cpu.probes.peaks import ReadProbe
from blockwright.cpu.products import PackedLinear, matmul
from blockwright.jit.target import cache_bytes
from blockwright.ops import machine

CASES = ("small", "packed", "float16", "bfloat16", "large", "one-row")

_SMALL_SIDE = 128
_MOST_ELEMENTS = 2**28
_CHECKED_ROWS = 16
_TURN_SECONDS = 0.03
PAUSE_SECONDS = 0.15  # OpenBLAS's threads spin for about 0.1 s after a call
_HOPELESS = 20  # a peer this many times as slow is timed once
_QUICK_FLOPS = {"small": 1e9, "packed": 1e9, "float16": 2e8, "bfloat16": 2e8, "large": 5e10}


class Shape(NamedTuple):
    """An m x k matrix times a k x n one. `op` says which are stored transposed."""

    m: int
    n: int
    k: int
    op: str

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k


@dataclass(frozen=True)
class Measured:
    """Times are medians, in seconds per call."""

    case: str
    shape: Shape
    storage: str
    seconds: float
    peer_seconds: dict[str, float]
    error: float
    """The largest, against float64 on some rows, as a share of the largest result."""
    peer_errors: dict[str, float]

    @property
    def best_peer(self) -> str | None:
        return min(self.peer_seconds, key=self.peer_seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        return self.peer_seconds[self.best_peer] / self.seconds if self.best_peer else None


def deepbench() -> list[Shape]:
    text = (resources.files(__package__) / "deepbench.csv").read_text()
    return [Shape(int(m), int(n), int(k), op) for m, n, k, op in csv.reader(text.splitlines()[1:])]


def plan(cases: Sequence[str], shapes: Sequence[Shape], *, full: bool) -> list[tuple[str, Any]]:
    """Each case, or all, with its shapes: those given, DeepBench's, or a few of the cheapest."""
    for case in cases:
        if case not in CASES:
            raise ValueError(f"a case must be one of {', '.join(CASES)}, got {case!r}")
    for m, n, k, _ in shapes:
        if max(m * k, k * n, m * n) > _MOST_ELEMENTS:
            raise ValueError(
                f"{m}x{n}x{k} has a matrix past the limit of {_MOST_ELEMENTS} elements"
            )
    jobs: list[tuple[str, Any]] = []
    for case in cases or CASES[: -1 if shapes else None]:
        if case == "one-row":
            jobs += [(case, NAMES[storage]) for storage in STORAGE_TYPES]
            continue
        own = [s for s in shapes or deepbench() if (min(s[:2]) > _SMALL_SIDE) == (case == "large")]
        if not (full or shapes):
            own = [shape for shape in own if shape.flops <= _QUICK_FLOPS[case]]
            own = own[:: 3 if len(own) > 6 else 1]
        jobs += [(case, shape) for shape in own]
    if not jobs:
        raise ValueError(f'no shape suits {", ".join(cases)}: "large" means m and n above 128')
    return jobs


def measure(jobs: Sequence[tuple[str, Any]], *, rounds: int) -> Iterator[Measured]:
    for case, what in jobs:
        with numpy_threads(torch.get_num_threads()):
            found = _one_row(what, rounds) if case == "one-row" else _product(case, what, rounds)
        yield found


def numpy_threads(threads: int) -> Any:
    if find_spec("threadpoolctl") is None:
        return nullcontext()
    from threadpoolctl import threadpool_limits

    return threadpool_limits(threads, user_api="blas")


def contenders_for(case: str, a: Tensor, b: Tensor) -> dict[str, Callable[[], Any]]:
    if case == "packed":
        session = _onnx_session(b)
        peers = {"ONNX Runtime": partial(session, a.numpy())} if session else {}
        return {"ours": partial(PackedLinear(b.T), a), **peers}
    # All write into an array made beforehand, since that is their fastest form.
    out = a.new_zeros(len(a), b.shape[1])
    contenders: dict[str, Callable[[], Any]] = {
        "ours": partial(matmul, a, b, out=out),
        "torch": partial(torch.mm, a, b, out=out),
    }
    if a.dtype == torch.float32:
        contenders["NumPy"] = partial(np.matmul, a.numpy(), b.numpy(), out=out.numpy())
    return contenders


def _onnx_session(weight: Tensor) -> Callable[[np.ndarray], np.ndarray] | None:
    """A model that is one product with a constant, which ONNX Runtime packs as it loads."""
    if find_spec("onnx") is None or find_spec("onnxruntime") is None:
        return None
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", size])
        for name, size in zip("xy", weight.shape, strict=True)
    )
    constant = numpy_helper.from_array(weight.contiguous().numpy(), "w")
    graph = helper.make_graph([helper.make_node("MatMul", "xw", "y")], "gemm", [x], [y], [constant])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda rows: session.run(None, {"x": np.ascontiguousarray(rows)})[0]


def _error(result: Any, rows: Tensor, expected: Tensor) -> float:
    return float((torch.as_tensor(result)[rows] - expected).abs().max() / expected.abs().max())


def _check(error: float, dtype: torch.dtype, shape: Shape) -> None:
    # The result's own rounding, and that of a long sum in fp32.
    if not error <= torch.finfo(dtype).eps + 1e-4:
        raise WrongResultError(f"the product of {shape} in {dtype} is off by {error:.1e}")


def _product(case: str, shape: Shape, rounds: int) -> Measured:
    m, n, k, op = shape
    dtype = getattr(torch, case) if "float" in case else torch.float32
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=dtype)
    a = draw(m, k) if op[0] == "N" else draw(k, m).T
    b = draw(k, n) if op[1] == "N" else draw(n, k).T
    rows = torch.linspace(0, m - 1, _CHECKED_ROWS).long()
    expected = a[rows].double() @ b.double()

    contenders, errors, seconds = contenders_for(case, a, b), {}, {}
    contenders["ours"]()  # compiles
    for name, run in contenders.items():
        start = time.perf_counter()
        result = run()
        seconds[name] = time.perf_counter() - start
        errors[name] = _error(result, rows, expected)
    _check(errors["ours"], dtype, shape)
    close = {
        n: run
        for n, run in contenders.items()
        if seconds[n] < max(_HOPELESS * seconds["ours"], 0.3)
    }
    seconds |= kernel_sampling.measure(
        close, rounds=rounds, seconds=_TURN_SECONDS, pause=PAUSE_SECONDS
    )
    storage = str(dtype).removeprefix("torch.")
    return Measured(case, shape, storage, seconds.pop("ours"), seconds, errors.pop("ours"), errors)


def _one_row(storage: str, rounds: int, cache_multiple: int = 8) -> Measured:
    """The peer is a loop that only reads as many bytes."""
    size = next(scalar.size for scalar, name in NAMES.items() if name == storage)
    k, distinct = 4096, 256
    repeats = max(cache_multiple * cache_bytes(3) // (k * distinct * size), 1)
    # Whole numbers up to 127, which every storage type holds exactly.
    some = np.random.default_rng(0).integers(-127, 128, (distinct, k), np.int8)
    some[:, 0] = 127
    layer = PackedLinear(np.tile(some, (repeats, 1)), storage=storage)
    x, shape = torch.randn(1, k), Shape(1, distinct * repeats, k, "NT")
    expected = (x.double() @ torch.from_numpy(some).double().T).repeat(1, repeats)
    error = _error(layer(x), torch.tensor([0]), expected)
    _check(error, torch.float32, shape)
    contenders: dict[str, Any] = {
        "ours": partial(layer, x),
        "reading": ReadProbe(machine.current(), layer.nbytes),
    }
    seconds: dict[str, Any] = kernel_sampling.measure(
        contenders, rounds=2 * rounds, seconds=_TURN_SECONDS
    )
    return Measured("one-row", shape, storage, seconds.pop("ours"), seconds, error, {})
