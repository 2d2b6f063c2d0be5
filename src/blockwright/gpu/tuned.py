"""Choosing among a product's tiles: by the store, or on first use by timing them on the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from blockwright.cpu.tuned import remember_winner, size_classes
from blockwright.gpu.common import device, launch, timing
from blockwright.gpu.common.tiles import TOLERANCE
from blockwright.gpu.sparse.tiles import prefers_vendor
from blockwright.layout import Layout, Mask
from blockwright.tuning import store
from blockwright.tuning.choice import RULE, Choice
from blockwright.tuning.search import SearchResult, search
from blockwright.tuning.setting import autotunes

Product = Callable[..., Any]

# For all threads, since autograd runs a GPU's backward pass in one of its own.
_forced: list[Choice] = []


def _number_format(operand: Tensor) -> str:
    return f"{str(operand.dtype).removeprefix('torch.')} {device.precision(operand)}"


def settings_for(operand: Tensor) -> tuple[str, bool]:
    """PyTorch's settings on which a prepared product depends."""
    return device.precision(operand), torch.are_deterministic_algorithms_enabled()


def sparse_class(product: str, operand: Tensor, layout: Layout, rows: int) -> str:
    sizes = size_classes(
        rows=rows, ins=layout.shape[1], outs=layout.shape[0], density=layout.density
    )
    name = f"{product} {_number_format(operand)} {layout.block[0]}x{layout.block[1]} {sizes}"
    # A choice is a departure from the rule, whose route can change within a class of densities.
    block = layout.block[::-1] if product == "input_grad" else layout.block
    return name + " vendor" * prefers_vendor(block, layout.density, rows, RULE)


def dense_class(a: Tensor, b: Tensor) -> str:
    op = "".join("NT"[matrix.stride(1) != 1] for matrix in (a, b))
    return f"gemm {_number_format(a)} {op} {size_classes(m=len(a), n=b.shape[1], k=len(b))}"


def attention_class(kernel: str, q: Tensor, v: Tensor, mask: Mask) -> str:
    heads, head = q.shape[0] * q.shape[1], max(q.shape[3], v.shape[3])
    sizes = size_classes(heads=heads, queries=q.shape[2], keys=v.shape[2], head=head)
    return f"{kernel} {_number_format(q)} {mask.block[0]}x{mask.block[1]} {sizes}"


@contextmanager
def force_choice(choice: Choice) -> Iterator[None]:
    """For products that are prepared meanwhile, in place of the tuner's."""
    _forced.append(choice)
    try:
        yield
    finally:
        _forced.pop()


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Wherever `expected` is finite. Tiles differ in how far a NaN spreads."""
    is_finite = expected.isfinite()
    found, expected = (torch.where(is_finite, x, 0) for x in (found, expected))
    return not found.numel() or bool(
        (found - expected).abs().max() <= TOLERANCE * expected.abs().max()
    )


class GpuTrial:
    """A product on given operands, as the search sees it. `expected` defaults to the rule's."""

    def __init__(
        self, prepare: Callable[[Choice], Product], operands: Sequence[Any], expected: Any = None
    ) -> None:
        self._prepare, self._operands = prepare, operands
        self._expected = _as_tuple(prepare(RULE)(*operands) if expected is None else expected)

    def build(self, choice: Choice) -> tuple[object, Callable[[], Any]]:
        run = partial(self._prepare(choice), *self._operands)
        with launch.record_launches(device.gpu_of(self._operands[0])) as variants:
            run()
        return [variant.tile for variant in variants] or "the vendor's", run

    def is_right(self, run: Callable[[], Any]) -> bool:
        return all(map(_agree, _as_tuple(run()), self._expected))

    def search(self, rounds: int = 3) -> SearchResult:
        with torch.cuda.device(self._operands[0].get_device()):
            unusable = OutOfResources, torch.OutOfMemoryError
            return search(self, rounds=rounds, timer=timing.device_turn, unusable=unusable)


def _may_tune(operand: Tensor) -> bool:
    return (
        autotunes(default=True)
        and device.is_real(operand.device)
        and not device.is_capturing(operand.device)
        and operand.numel() > 0
    )


def choose(
    shape_class: str, prepare: Callable[[Choice], Product], operands: Sequence[Any]
) -> Choice:
    """`prepare(choice)(*operands)` gives the product, in new tensors."""
    if _forced:
        return _forced[-1]
    # A timing could turn out otherwise in another run, and with it the order of the sums.
    if torch.are_deterministic_algorithms_enabled():
        return RULE
    gpu = device.gpu_of(operands[0])
    if (known := store.winners(gpu).get(shape_class)) is not None or not _may_tune(operands[0]):
        return known or RULE
    try:
        winner = GpuTrial(prepare, operands).search().winner
    except torch.OutOfMemoryError:  # it holds a few results at once, where the call needs one
        return RULE
    remember_winner(gpu, shape_class, winner)
    return winner
