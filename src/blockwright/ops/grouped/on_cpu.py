"""The grouped products on real CPU tensors whose shapes have been checked, without gradients."""

import functools

import numpy as np
from torch import Tensor

from blockwright.core.integers import round_up
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.common.view import View
from blockwright.cpu.dense.launch import multiply_groups
from blockwright.cpu.sparse import groups as sparse_groups
from blockwright.cpu.sparse import launch
from blockwright.cpu.sparse.launch import SparseCall, SparseLaunch
from blockwright.jit import scratch
from blockwright.jit.scalars import Scalar
from blockwright.layout import Layout
from blockwright.ops import machine, on_cpu
from blockwright.ops.checks import SCALARS

_LAUNCHES_KEPT = 64
_USED_GROUPS_STEP = 8  # so that a few launches serve all routes


def _read_offsets(offsets: Tensor, rows: int) -> np.ndarray:
    """A copy, which nobody can change under a kernel."""
    edges = np.array(offsets.numpy())
    if edges[0] < 0 or edges[-1] > rows or (np.diff(edges) < 0).any():
        raise ValueError(f"offsets must not fall, and must be from 0 to the {rows} rows")
    return edges


def _prepare(
    product: str, layout: Layout, dtype: Scalar, sizes: tuple[int, int, int, int], where: Machine
) -> tuple[SparseLaunch, sparse_groups.Groups]:
    (count, used, rows, stride), is_sampled = sizes, product == "sampled"
    splits = {"splits_rows": not is_sampled, "splits_strips": product != "input_grad"}
    groups = sparse_groups.plan_groups(layout, count, rows, where.threads, most_used=used, **splits)
    outs = layout.shape[0] // count
    call = SparseCall(layout, dtype, groups.usual_rows, stride, outs, groups=groups)
    if is_sampled:
        return launch.sampled(
            call, where, inputs_transposed=False, outputs_transposed=False
        ), groups
    if product == "forward":
        return launch.forward(call, None, where), groups
    return launch.input_grad(call, where), groups


def _run_sparse(
    product: str, layout: Layout, edges: np.ndarray, inputs: Tensor, values: Tensor, outputs: Tensor
) -> None:
    used = round_up(int(np.count_nonzero(np.diff(edges))), _USED_GROUPS_STEP)
    where, sizes = machine.current(), (len(edges) - 1, used, len(inputs), inputs.stride(0))
    known = layout._derived.setdefault(_prepare, {})
    key = (product, inputs.dtype, sizes, where, machine.forks)
    if (found := known.get(key)) is None:
        if len(known) >= _LAUNCHES_KEPT:
            known.clear()
        found = known[key] = _prepare(product, layout, SCALARS[inputs.dtype], sizes, where)
    prepared, groups = found
    tasks = np.empty((groups.most_tasks, sparse_groups.TASK_WORDS), np.int64)
    where.pool.run(
        sparse_groups.write_tasks(groups, prepared.spans, edges, tasks, where).packer()()
    )
    memory, pack = scratch.borrow(prepared.scratch_bytes), prepared.call.bind(tasks=tasks).packer()
    addresses = (tensor.data_ptr() for tensor in (inputs, values, outputs))
    where.pool.run(pack(memory.address, *addresses, 0, 0, 0, 0))


def _run_dense(
    a: Tensor, b: Tensor, c: Tensor, sizes: tuple[int, int, int], *columns: np.ndarray | int
) -> None:
    """`sizes` are the largest product's m, k and n, and `columns` those of its table of items."""
    m, k, n = sizes
    view = functools.partial(View, SCALARS[a.dtype])
    views = view((m, k), a.stride()[-2:]), view((k, n), b.stride()[-2:]), view((m, n), (n, 1))
    items = np.stack(np.broadcast_arrays(*columns), 1)
    addresses = a.data_ptr(), b.data_ptr(), c.data_ptr()
    multiply_groups(views, addresses, items, machine.current())


def multiply(
    x: Tensor, weight: Tensor, offsets: Tensor, layout: Layout | None, outs: int, transposed: bool
) -> Tensor:
    """`x` has contiguous rows. Those that are in no group give zeros."""
    (rows, ins), edges = x.shape, _read_offsets(offsets, len(x))
    y = on_cpu.advise_huge_pages(x.new_empty(rows, outs))
    if edges[0] == edges[-1] or not weight.numel():
        return y.zero_()
    if edges[0] > 0 or edges[-1] < rows:
        y[: edges[0]] = y[edges[-1] :] = 0
    if layout is None:
        weight = weight if 1 in weight.stride()[1:] else weight.contiguous()
        used = np.flatnonzero(counts := np.diff(edges))
        places = edges[used] * x.stride(0), used * weight.stride(0), edges[used] * outs
        sizes = int(counts.max()), ins, outs
        _run_dense(
            x, weight if transposed else weight.mT, y, sizes, *places, ins, counts[used], outs
        )
    elif transposed:
        _run_sparse("input_grad", layout, edges, y, weight.mT.contiguous(), x.contiguous())
    else:
        _run_sparse("forward", layout, edges, x, weight.mT.contiguous(), y)
    return y


def sample(dy: Tensor, x: Tensor, offsets: Tensor, layout: Layout | None) -> Tensor:
    """Each group's dy.T @ x, or its present blocks. Both have contiguous rows."""
    (rows, outs), ins, edges = dy.shape, x.shape[1], _read_offsets(offsets, len(x))
    counts = np.diff(edges)
    if layout is None:
        result = on_cpu.advise_huge_pages(x.new_empty(len(counts), outs, ins))
        if not (counts.any() and result.numel()):
            return result.zero_()
        places = (
            edges[:-1] * dy.stride(0),
            edges[:-1] * x.stride(0),
            np.arange(len(counts)) * outs * ins,
        )
        _run_dense(dy.T, x, result, (outs, int(counts.max()), ins), *places, counts, outs, ins)
        return result
    real = on_cpu.accumulator_dtype(x.dtype)
    values = on_cpu.advise_huge_pages(on_cpu.empty_values(x, layout.nnz, *layout.block, dtype=real))
    first_blocks = layout.row_starts[:: layout.grid[0] // len(counts)]
    for group in np.flatnonzero(counts == 0):
        values[first_blocks[group] : first_blocks[group + 1]] = 0
    if rows and layout.nnz:
        _run_sparse("sampled", layout, edges, x, values, dy.contiguous())
    return values.to(x.dtype)
