"""Each product's shape class, and what the tuner chose for it on this GPU."""

from torch import Tensor

from blockwright.cpu.tuned import size_classes
from blockwright.gpu.common import launch
from blockwright.layout import Layout
from blockwright.tuning import store
from blockwright.tuning.choice import RULE, Choice


def _number_format(operand: Tensor) -> str:
    return f"{str(operand.dtype).removeprefix('torch.')} {launch.precision(operand)}"


def sparse_class(product: str, operand: Tensor, layout: Layout, rows: int) -> str:
    sizes = size_classes(
        rows=rows, ins=layout.shape[1], outs=layout.shape[0], density=layout.density
    )
    return f"{product} {_number_format(operand)} {layout.block[0]}x{layout.block[1]} {sizes}"


def dense_class(a: Tensor, b: Tensor) -> str:
    op = "".join("NT"[matrix.stride(1) != 1] for matrix in (a, b))
    return f"gemm {_number_format(a)} {op} {size_classes(m=len(a), n=b.shape[1], k=len(b))}"


def sparse_choice(product: str, operand: Tensor, layout: Layout, rows: int) -> Choice:
    winners = store.winners(launch.gpu_of(operand))
    return winners.get(sparse_class(product, operand, layout, rows), RULE) if winners else RULE


def dense_choice(a: Tensor, b: Tensor) -> Choice:
    winners = store.winners(launch.gpu_of(a))
    return winners.get(dense_class(a, b), RULE) if winners else RULE
