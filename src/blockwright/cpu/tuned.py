"""Launches that follow the tuning store, and that fill it when BLOCKWRIGHT_AUTOTUNE is on.

A product follows its shape class's winner, or else the machine's for its kind, or else the rule.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from blockwright.cpu.common.launch import Machine
from blockwright.cpu.common.view import View
from blockwright.cpu.dense.launch import DenseLaunch
from blockwright.cpu.sparse import launch
from blockwright.cpu.sparse.forward import SparseForward
from blockwright.cpu.sparse.launch import SparseCall, SparseLaunch
from blockwright.jit.scalars import Scalar, f32
from blockwright.jit.target import Target
from blockwright.tuning import background, store
from blockwright.tuning.choice import RULE, Choice
from blockwright.tuning.gpu_info import GpuInfo
from blockwright.tuning.search import SearchResult, Trial, search
from blockwright.tuning.setting import autotunes

MOST_ELEMENTS = 2**27
"""In an operand of a product that is tuned, since the tuner makes operands of its own."""

SPARSE_PRODUCTS = ("forward", "input_grad", "sampled")

_WIDEST_THIN_BLOCK = 4
_MOST_SMALL_SIDE = 256  # of a dense result's shorter side


@dataclass(frozen=True)
class TuningCase:
    """A product to tune. Products of one `shape_class` share its winner."""

    shape_class: str
    machine: Machine
    sizes: tuple[int, ...]
    """The elements in each operand."""
    make_trial: Callable[[], Trial]
    kind: str | None
    """Which winner of the machine search it may follow without a change in its bits."""

    @property
    def can_be_tuned(self) -> bool:
        return all(0 < size <= MOST_ELEMENTS for size in self.sizes)

    def tune(self, rounds: int = 3) -> SearchResult:
        with background.excluded():
            return search(self.make_trial(), rounds=rounds)

    def choice(self) -> Choice:
        target = self.machine.target
        known = store.winners(target).get(self.shape_class)
        if not autotunes() or known is not None or not self.can_be_tuned:
            return known or _machine_choice(target, self.kind)
        winner = self.tune().winner
        remember_winner(target, self.shape_class, winner)
        return winner


def _machine_choice(target: Target, kind: str | None) -> Choice:
    winner = store.machine_winners(target).get(kind) if kind else None
    return RULE if winner is None else winner._replace(keeps_order=True)


def _dense_kind(m: int, n: int) -> str | None:
    return "small dense" if 1 < min(m, n) <= _MOST_SMALL_SIDE else None


def _block_kind(call: SparseCall) -> str:
    return "thin" if call.layout.block[1] <= _WIDEST_THIN_BLOCK else "square"


def _sparse_kind(product: str, call: SparseCall, target: Target) -> str | None:
    if product != "forward":
        return "input gradient" if product == "input_grad" else "weight gradient"
    kernel = launch.forward_kernel(target, call.spec, None, call.rows)
    # Where several sums take turns, the tile, its unrolling and the spans all decide their terms.
    if isinstance(kernel, SparseForward) and kernel.tile.ways(min(kernel.tile.heights)) == 1:
        return f"{_block_kind(call)} forward"
    return None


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


def size_classes(**sizes: float) -> str:
    """Each size rounded up to a power of two."""
    return " ".join(
        f"{name}<={2.0 ** math.ceil(math.log2(size)) if size else 0:.10g}"
        for name, size in sizes.items()
    )


def dense_case(dtype: Scalar, m: int, n: int, k: int, op: str, machine: Machine) -> TuningCase:
    name = f"gemm {dtype} {op} {size_classes(m=m, n=n, k=k)} threads={machine.threads}"
    trial = partial(_make_trial, "DenseTrial", dtype, m, n, k, op, machine)
    return TuningCase(name, machine, (m * k, k * n, m * n), trial, _dense_kind(m, n))


def streamed_case(storage: Scalar, rows: int, outs: int, ins: int, machine: Machine) -> TuningCase:
    """A packed weight with few outputs, which runs on the dense kernel."""
    sizes = size_classes(rows=rows, ins=ins, outs=outs)
    name = f"packed {storage} {sizes} threads={machine.threads}"
    trial = partial(_make_trial, "DenseTrial", f32, rows, outs, ins, "NN", machine, storage)
    elements = rows * ins, ins * outs, rows * outs
    return TuningCase(name, machine, elements, trial, _dense_kind(rows, outs))


def sparse_launch(product: str, machine: Machine, call: SparseCall, choice: Choice) -> SparseLaunch:
    """The plainest launch of one of the `SPARSE_PRODUCTS`."""
    machine = machine.as_chosen(choice)
    if product == "forward":
        return launch.forward(call, None, machine, choice)
    if product == "input_grad":
        return launch.input_grad(call, machine, choice)
    return launch.sampled(call, machine, choice, inputs_transposed=False, outputs_transposed=False)


def sparse_case(product: str, call: SparseCall, machine: Machine) -> TuningCase:
    (outs, ins), spec = call.layout.shape, call._replace(gated=False).spec
    sizes = size_classes(rows=call.rows, ins=ins, outs=outs, density=call.layout.density)
    elements = call.rows * ins, call.rows * outs, call.layout.nnz * spec.size
    name = f"{product} {spec.name} {sizes} threads={machine.threads}"
    launcher = partial(sparse_launch, product, machine)
    trial = partial(_make_trial, "SparseTrial", product, call, launcher)
    return TuningCase(name, machine, elements, trial, _sparse_kind(product, call, machine.target))


def dense(a: View, b: View, c: View, machine: Machine) -> DenseLaunch:
    tall = a.as_one_matrix() if math.prod(b.shape[:-2]) == 1 else None
    (m, k), op = (tall or a).shape[-2:], "".join("NT"[view.storage_order()[0]] for view in (a, b))
    choice = dense_case(a.dtype, m, b.shape[-1], k, op, machine).choice()
    return DenseLaunch(a, b, c, machine.as_chosen(choice), choice)


def forward(call: SparseCall, activation: str | None, machine: Machine) -> SparseLaunch:
    as_matrix = (
        call._replace(windows=None, inputs_stride=call.layout.shape[1]) if call.windows else call
    )
    choice = sparse_case("forward", as_matrix, machine).choice()
    return launch.forward(call, activation, machine.as_chosen(choice), choice)


def input_grad(call: SparseCall, machine: Machine) -> SparseLaunch:
    choice = sparse_case("input_grad", call, machine).choice()
    return launch.input_grad(call, machine.as_chosen(choice), choice)


def sampled(call: SparseCall, machine: Machine, **transposes: bool) -> SparseLaunch:
    choice = sparse_case("sampled", call, machine).choice()
    return launch.sampled(call, machine.as_chosen(choice), choice, **transposes)


def integer_machine(call: SparseCall, machine: Machine) -> Machine:
    """The machine to launch an integer product on. Its sums are exact, whatever its tile."""
    return machine.as_chosen(_machine_choice(machine.target, f"{_block_kind(call)} integer"))
