"""Tuning products on a GPU as their first use would, but afresh, and against dense results."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Any

from torch import Tensor

from blockwright.bench.kernels import gpu_benchmarks
from blockwright.bench.kernels.gemm import GemmShape
from blockwright.bench.kernels.linear import LinearGrid
from blockwright.bench.kernels.tuning import save_winner
from blockwright.gpu import tuned
from blockwright.gpu.common.device import gpu_of
from blockwright.gpu.tuned import GpuTrial
from blockwright.layout import patterns
from blockwright.layout.geometry import Pair
from blockwright.ops.on_gpu import choose_linear, choose_matmul, choose_sampled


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

    def make_trials() -> Iterator[tuple[str, GpuTrial]]:
        for shape in shapes:
            a, b = gpu_benchmarks.draw_gemm_operands(GemmShape(*shape), like)
            yield tuned.dense_class(a, b), GpuTrial(partial(choose_matmul, a, b, 1), (a, b), a @ b)
        for rows, ins, outs in linears:
            LinearGrid([block], [(ins, outs)], [density], [rows])  # refuses what is too large
            layout = patterns.random((outs, ins), block, density, seed=0)
            x, dy, values, weight = gpu_benchmarks.draw_linear_operands(layout, rows, like)
            forward = partial(choose_linear, x, values, layout, None, transposed=False)
            input_grad = partial(choose_linear, dy, values, layout, None, transposed=True)
            sampled = partial(choose_sampled, dy.T, x.T, layout)
            for name, prepare, operands, expected in (
                ("forward", forward, (x, values), x @ weight.T),
                ("input_grad", input_grad, (dy, values), dy @ weight),
                ("sampled", sampled, (dy.T, x.T), layout.pack(dy.T @ x)),
            ):
                trial = GpuTrial(prepare, (*operands, None, None), expected)
                yield tuned.sparse_class(name, x, layout, rows), trial

    def tune_one(shape_class: str, trial: GpuTrial) -> dict[str, Any]:
        return save_winner(gpu_of(like), shape_class, trial.search(rounds))

    return starmap(tune_one, make_trials()), len(shapes) + 3 * len(linears)
