"""Launches that follow the tuning store, and that fill it when BLOCKWRIGHT_AUTOTUNE is on."""

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from blockwright.cpu.common.launch import Machine
from blockwright.cpu.common.view import View
from blockwright.cpu.dense.launch import DenseLaunch
from blockwright.cpu.sparse import launch
from blockwright.cpu.sparse.launch import SparseCall, SparseLaunch
from blockwright.jit.scalars import Scalar, f32
from blockwright.jit.target import Target
from blockwright.tuning import store
from blockwright.tuning.choice import RULE, Choice
from blockwright.tuning.gpu_info import GpuInfo
from blockwright.tuning.search import SearchResult, Trial, search

MOST_ELEMENTS = 2**27
"""In an operand of a product that is tuned, since the tuner makes operands of its own."""

SPARSE_PRODUCTS = ("forward", "input_grad", "sampled")


@dataclass(frozen=True)
class TuningCase:
    """A product to tune. Products of one `shape_class` share its winner."""

    shape_class: str
    machine: Machine
    sizes: tuple[int, ...]
    """The elements in each operand."""
    make_trial: Callable[[], Trial]

    @property
    def can_be_tuned(self) -> bool:
        return all(0 < size <= MOST_ELEMENTS for size in self.sizes)

    def tune(self, rounds: int = 3) -> SearchResult:
        return search(self.make_trial(), rounds=rounds)

    def choice(self) -> Choice:
        target = self.machine.target
        known = store.winners(target).get(self.shape_class)
        if not autotunes() or known is not None or not self.can_be_tuned:
            return known or RULE
        winner = self.tune().winner
        remember_winner(target, self.shape_class, winner)
        return winner


def remember_winner(target: Target | GpuInfo, shape_class: str, winner: Choice) -> None:
    """As `store.save`, for a caller whose work must go on if the store cannot be written."""
    try:
        store.save(target, shape_class, winner)
    except (OSError, RuntimeError) as error:
        warnings.warn(f"tuning results will last only for this process: {error}", stacklevel=1)


def _make_trial(class_name: str, *arguments: object) -> Trial:
    # Only now, since few processes tune.
    from blockwright.cpu import trials

    trial: Trial = getattr(trials, class_name)(*arguments)
    return trial


def autotunes(*, default: bool = False) -> bool:
    setting = os.environ.get("BLOCKWRIGHT_AUTOTUNE", "").strip()
    if setting not in ("", "0", "1"):
        raise ValueError(f"BLOCKWRIGHT_AUTOTUNE must be 0 or 1, got {setting!r}")
    return setting == "1" if setting else default


def size_classes(**sizes: float) -> str:
    """Each size rounded up to a power of two."""
    return " ".join(
        f"{name}<={2.0 ** math.ceil(math.log2(size)) if size else 0:.10g}"
        for name, size in sizes.items()
    )


def dense_case(dtype: Scalar, m: int, n: int, k: int, op: str, machine: Machine) -> TuningCase:
    name = f"gemm {dtype} {op} {size_classes(m=m, n=n, k=k)} threads={machine.threads}"
    trial = partial(_make_trial, "DenseTrial", dtype, m, n, k, op, machine)
    return TuningCase(name, machine, (m * k, k * n, m * n), trial)


def streamed_case(storage: Scalar, rows: int, outs: int, ins: int, machine: Machine) -> TuningCase:
    """A packed weight with few outputs, which runs on the dense kernel."""
    sizes = size_classes(rows=rows, ins=ins, outs=outs)
    name = f"packed {storage} {sizes} threads={machine.threads}"
    trial = partial(_make_trial, "DenseTrial", f32, rows, outs, ins, "NN", machine, storage)
    return TuningCase(name, machine, (rows * ins, ins * outs, rows * outs), trial)


def sparse_case(product: str, call: SparseCall, machine: Machine) -> TuningCase:
    def launcher(call: SparseCall, choice: Choice) -> SparseLaunch:
        if product == "forward":
            return launch.forward(call, None, machine, choice)
        if product == "input_grad":
            return launch.input_grad(call, machine, choice)
        return launch.sampled(
            call, machine, choice, inputs_transposed=False, outputs_transposed=False
        )

    (outs, ins), spec = call.layout.shape, call._replace(gated=False).spec
    sizes = size_classes(rows=call.rows, ins=ins, outs=outs, density=call.layout.density)
    elements = call.rows * ins, call.rows * outs, call.layout.nnz * spec.size
    name = f"{product} {spec.name} {sizes} threads={machine.threads}"
    trial = partial(_make_trial, "SparseTrial", product, call, launcher)
    return TuningCase(name, machine, elements, trial)


def dense(a: View, b: View, c: View, machine: Machine) -> DenseLaunch:
    tall = a.as_one_matrix() if math.prod(b.shape[:-2]) == 1 else None
    (m, k), op = (tall or a).shape[-2:], "".join("NT"[view.storage_order()[0]] for view in (a, b))
    choice = dense_case(a.dtype, m, b.shape[-1], k, op, machine).choice()
    return DenseLaunch(a, b, c, machine, choice)


def forward(call: SparseCall, activation: str | None, machine: Machine) -> SparseLaunch:
    return launch.forward(call, activation, machine, sparse_case("forward", call, machine).choice())


def input_grad(call: SparseCall, machine: Machine) -> SparseLaunch:
    return launch.input_grad(call, machine, sparse_case("input_grad", call, machine).choice())


def sampled(call: SparseCall, machine: Machine, **transposes: bool) -> SparseLaunch:
    choice = sparse_case("sampled", call, machine).choice()
    return launch.sampled(call, machine, choice, **transposes)
