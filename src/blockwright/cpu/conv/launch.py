"""Running the convolution's kernels. The caller vouches for the addresses and their margins."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.common.tiles import is_narrow
from blockwright.cpu.conv import sparse
from blockwright.cpu.conv import tiles as rules
from blockwright.jit.call import make_call_packer, runtime_arguments
from blockwright.jit.scalars import Scalar
from blockwright.jit.target import Target
from blockwright.layout import Layout

MARGIN = 128
"""No tile is wider."""

_TASKS_PER_THREAD = 16
_pack = make_call_packer(*runtime_arguments(sparse.PlanesCall))

Pass = Literal["forward", "input_grad", "weight_grad"]


class PlaneOperands(NamedTuple):
    """Addresses, and the elements from one channel's plane to the next."""

    inputs: int
    inputs_stride: int
    values: int
    outputs: int
    outputs_stride: int


def kernel_for(conv_pass: Pass, target: Target, real: Scalar, rows: int, taps: int) -> Any:
    if conv_pass == "forward":
        return sparse.ConvForward(real, rows, taps, rules.pixels_tile(target, real, rows))
    if conv_pass == "input_grad":
        return sparse.ConvInputGrad(real, rows, taps, rules.pixels_tile(target, real))
    narrow = is_narrow(target, real, (rows, 1))
    kernel_type = sparse.NarrowConvWeightGrad if narrow else sparse.ConvWeightGrad
    return kernel_type(real, rows, taps, rules.outputs_tile(target, real, rows))


def _columns(layout: Layout) -> tuple[np.ndarray, ...]:
    if _columns not in layout._derived:
        width, edges = layout.block[1], layout.row_starts.astype(np.int64) * layout.block[1]
        channels = (layout.block_cols[:, None] * width + np.arange(width)).astype(np.int32).ravel()
        inside = np.concatenate([[0], np.cumsum(channels < layout.shape[1])])
        layout._derived[_columns] = edges, edges[:-1] + np.diff(inside[edges]), channels
    return layout._derived[_columns]  # type: ignore[no-any-return]


def run(
    conv_pass: Pass,
    machine: Machine,
    real: Scalar,
    layout: Layout,
    taps: int,
    links: Sequence[tuple[int, int]],
    pixels: int,
    operands: PlaneOperands,
) -> None:
    """`links` are (tap, offset). The weight gradient reads zeros after the outputs' `pixels`."""
    (rows, cols), strips = layout.block, layout.grid[0]
    kernel = kernel_for(conv_pass, machine.target, real, rows, taps)
    threads = threads_for(layout.nnz * rows * cols * len(links) * pixels, machine.threads)
    wanted_tasks = _TASKS_PER_THREAD * threads if threads > 1 else 1
    if conv_pass == "weight_grad":
        pixels = share = round_up(pixels, 2)
        runs = strips
    else:
        share = round_up(ceil_div(pixels, wanted_tasks), kernel.tile.width)
        runs = ceil_div(pixels, share)
    # Two strips may add to one input, so they cannot go side by side.
    parts = 1 if conv_pass == "input_grad" else ceil_div(wanted_tasks, runs)
    tables = *_columns(layout), np.array(links, np.int64)
    sizes = pixels, share, parts, strips, layout.shape[1], layout.shape[0]
    fields = *sizes, *(table.ctypes.data for table in tables), len(links), *operands
    machine.pool.run(_pack(*machine.load_kernel(kernel, runs * parts, threads), *fields))
