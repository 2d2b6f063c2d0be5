"""Tuning products on a GPU. A dense one stays with the vendor's library unless ours is faster."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Any

from torch import Tensor

from blockwright.bench import gpu_timing
from blockwright.bench.kernels import gpu_benchmarks
from blockwright.bench.kernels.common import is_close
from blockwright.bench.kernels.gemm import GemmShape
from blockwright.bench.kernels.linear import LinearGrid
from blockwright.bench.kernels.tuning import save_winner
from blockwright.bench.sampling import Call
from blockwright.gpu import tuned
from blockwright.gpu.common import launch
from blockwright.gpu.dense.tiles import uses_triton_gemm
from blockwright.gpu.sparse import forward, sampled
from blockwright.layout import Layout, patterns
from blockwright.layout.geometry import Pair
from blockwright.tuning.choice import Choice
from blockwright.tuning.search import search

_CALLS_PER_RUN = 10


class _GpuTrial:
    """One product, as the search sees it."""

    def __init__(
        self, product: Callable[[Choice], Tensor], expected: Tensor, is_dense: bool
    ) -> None:
        self._product, self._expected, self._is_dense = product, expected.float(), is_dense

    def build(self, choice: Choice) -> tuple[object, Call]:
        def run() -> Tensor:
            # The search times on the host, so a run waits for several calls to end.
            gpu_timing.seconds_per_call(partial(self._product, choice), _CALLS_PER_RUN - 1)
            return self._product(choice)

        if self._is_dense and not uses_triton_gemm(choice):
            return "the vendor's", run
        with launch.record_launches(launch.gpu_of(self._expected)) as launches:
            self._product(choice)
        return [recorded.tile for recorded in launches], run

    def is_right(self, run: Callable[[], Any]) -> bool:
        return is_close(run(), self._expected, gpu_benchmarks.TOLERANCE)


def _dense_product(a: Tensor, b: Tensor, choice: Choice) -> Tensor:
    return gpu_benchmarks.triton_matmul(a, b, choice) if uses_triton_gemm(choice) else a @ b


def _sparse_product(
    x: Tensor, values: Tensor, layout: Layout, transposed: bool, choice: Choice
) -> Tensor:
    y = x.new_empty(len(x), layout.shape[transposed])
    forward.launch_forward(x, values, y, layout, None, None, None, choice, transposed=transposed)
    return y


def tune(
    gemms: Sequence[tuple[int, int, int, str]],
    linears: Sequence[Sequence[int]],
    block: Pair,
    density: float,
    like: Tensor,
    rounds: int,
) -> tuple[Iterator[dict[str, Any]], int]:
    """An iterator that tunes and stores one product at a time, and the number of products."""
    shapes = gemms if gemms or linears else gpu_benchmarks.DEFAULT_GEMM_SHAPES

    def make_trials() -> Iterator[tuple[str, _GpuTrial]]:
        for shape in shapes:
            a, b = gpu_benchmarks.draw_gemm_operands(GemmShape(*shape), like)
            yield tuned.dense_class(a, b), _GpuTrial(partial(_dense_product, a, b), a @ b, True)
        for rows, ins, outs in linears:
            LinearGrid([block], [(ins, outs)], [density], [rows])  # refuses what is too large
            layout = patterns.random((outs, ins), block, density, seed=0)
            x, dy, values, weight = gpu_benchmarks.draw_linear_operands(layout, rows, like)
            values_grad = layout.pack(dy.T @ x)
            for name, product, expected in (
                ("forward", partial(_sparse_product, x, values, layout, False), x @ weight.T),
                ("input_grad", partial(_sparse_product, dy, values, layout, True), dy @ weight),
                ("sampled", partial(sampled.launch_sampled, dy.T, x.T, layout, None), values_grad),
            ):
                yield tuned.sparse_class(name, x, layout, rows), _GpuTrial(product, expected, False)

    def tune_one(shape_class: str, trial: _GpuTrial) -> dict[str, Any]:
        winner = save_winner(launch.gpu_of(like), shape_class, search(trial, rounds=rounds))
        return winner | {key: winner[key] / _CALLS_PER_RUN for key in ("seconds", "rule_seconds")}

    return starmap(tune_one, make_trials()), len(shapes) + 3 * len(linears)
