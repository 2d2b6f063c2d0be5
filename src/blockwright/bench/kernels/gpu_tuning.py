"""Tuning products on a GPU. A dense one stays with the vendor's library unless ours is faster."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from blockwright.bench import gpu_timing
from blockwright.bench.kernels import gpu_benchmarks
from blockwright.bench.kernels.gemm import Shape
from blockwright.bench.kernels.linear import Grid
from blockwright.bench.kernels.tuning import stored
from blockwright.gpu import tiles as rules
from blockwright.gpu import tuned
from blockwright.gpu.common import launch
from blockwright.gpu.dense import gemm
from blockwright.gpu.sparse import forward, sampled
from blockwright.layout import Layout, patterns
from blockwright.layout.geometry import Pair
from blockwright.tuning.choice import Choice
from blockwright.tuning.search import Run, search

_CALLS = 10


class _Trial:
    def __init__(self, product: Callable[[Choice], Tensor], wanted: Tensor, is_dense: bool) -> None:
        self._product, self._wanted, self._is_dense = product, wanted.float(), is_dense

    def build(self, choice: Choice) -> tuple[object, Run]:
        def run() -> Tensor:
            # The search times on the host, so a run waits for several calls to end.
            gpu_timing.seconds_per_call(partial(self._product, choice), _CALLS - 1)
            return self._product(choice)

        if self._is_dense and not rules.uses_own_gemm(choice):
            return "the vendor's", run
        with launch.record_launches(launch.gpu_of(self._wanted)) as launches:
            self._product(choice)
        return [own.tile for own in launches], run

    def is_right(self, run: Run) -> bool:
        found: Any = run()
        return bool(
            (found - self._wanted).abs().max()
            <= gpu_benchmarks.TOLERANCE * self._wanted.abs().max()
        )


def _dense(a: Tensor, b: Tensor, choice: Choice) -> Tensor:
    if not rules.uses_own_gemm(choice):
        return a @ b
    gemm.product(a, b, result := a.new_empty(len(a), b.shape[1]), 1, choice)
    return result


def _sparse(x: Tensor, values: Tensor, layout: Layout, transposed: bool, choice: Choice) -> Tensor:
    y = x.new_empty(len(x), layout.shape[transposed])
    forward.product(x, values, y, layout, None, None, None, choice, transposed=transposed)
    return y


def _trials(
    gemms: Sequence[Shape],
    linears: Sequence[Sequence[int]],
    block: Pair,
    density: float,
    like: Tensor,
) -> Iterator[tuple[str, _Trial]]:
    for shape in gemms:
        a, b = gpu_benchmarks.operands(shape, like.device, like.dtype)
        yield tuned.dense_class(a, b), _Trial(partial(_dense, a, b), a @ b, True)
    for rows, ins, outs in linears:
        Grid([block], [(ins, outs)], [density], [rows])  # refuses what is too large
        layout = patterns.random((outs, ins), block, density, seed=0)
        x, dy, weight = (
            like.new_empty(own).normal_() for own in ((rows, ins), (rows, outs), (outs, ins))
        )
        weight = layout.unpack(values := layout.pack(weight))
        for name, run, wanted in (
            ("forward", partial(_sparse, x, values, layout, False), x @ weight.T),
            ("input_grad", partial(_sparse, dy, values, layout, True), dy @ weight),
            ("sampled", partial(sampled.product, dy.T, x.T, layout, None), layout.pack(dy.T @ x)),
        ):
            yield tuned.sparse_class(name, x, layout, rows), _Trial(run, wanted, False)


def tune(
    gemms: Sequence[Shape],
    linears: Sequence[Sequence[int]],
    block: Pair,
    density: float,
    like: Tensor,
    rounds: int,
) -> Iterator[dict[str, Any]]:
    for shape_class, trial in _trials(gemms, linears, block, density, like):
        found = stored(launch.gpu_of(like), shape_class, search(trial, rounds=rounds))
        yield found | {key: found[key] / _CALLS for key in ("seconds", "rule_seconds")}
