"""The GPU kernels beside the vendor's dense product, PyTorch's BSR and FlexAttention."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.bench import gpu_timing, sampling
from blockwright.bench.kernel_sampling import Measurement
from blockwright.bench.kernels.attention import BOTH_PASSES, AttentionSetup
from blockwright.bench.kernels.common import max_relative_error, with_gradients
from blockwright.bench.kernels.gemm import GemmShape
from blockwright.bench.kernels.linear import LinearGrid
from blockwright.bench.results import first_line
from blockwright.core.errors import WrongResultError
from blockwright.gpu import tuned
from blockwright.gpu.dense import gemm
from blockwright.gpu.dense.tiles import MAX_GEMM_ROWS
from blockwright.layout import Layout
from blockwright.ops.attention.fused import attention
from blockwright.ops.functional import linear
from blockwright.tuning.choice import Choice

DEFAULT_GEMM_SHAPES = [
    GemmShape(m, n, k, "NT")
    for n, k in ((4096, 4096), (14336, 4096), (4096, 14336))
    for m in (1, 16, 64)
]
TOLERANCE = 0.03  # of the largest result; both sides round to 16 bits, attention more than once


def _check_outputs(name: str, actual: Any, expected: Any) -> None:
    """Each is a tensor, or a tuple of them."""
    if isinstance(actual, Tensor):
        actual, expected = [actual], [expected]
    for ours, theirs in zip(actual, expected, strict=True):
        if not (error := max_relative_error(ours.float(), theirs.float())) <= TOLERANCE:
            raise WrongResultError(f"{name} is off by {error:.1e}")


def _measure(
    name: str,
    flops: int,
    contenders: Mapping[str, Callable[[], Any]],
    rounds: int,
    unchecked: Collection[str] = (),
) -> Measurement:
    """Time ours and the peers that run. Their outputs must match ours, unless `unchecked`."""
    (_, ours), *peers = contenders.items()
    outputs, running, notes = ours(), {"ours": ours}, []
    for peer, run in peers:
        try:
            with warnings.catch_warnings(action="ignore"):
                peer_outputs = run()
        except (RuntimeError, NotImplementedError, AssertionError) as error:
            notes.append(f"{peer} was left out: {first_line(error)[:120]}")
            continue
        running[peer] = run
        if peer not in unchecked:
            _check_outputs(f"{name}, against {peer},", outputs, peer_outputs)
    times = sampling.measure(running, rounds=rounds, seconds=0.01, timer=gpu_timing.device_turn)
    return Measurement(name, times, flops, notes=notes)


def draw_linear_operands(layout: Layout, rows: int, like: Tensor) -> tuple[Tensor, ...]:
    """The input, the output's gradient, the blocks, and the dense weight that equals them."""
    outs, ins = layout.shape
    shapes = (rows, ins), (rows, outs), (outs, ins)
    x, dy, weight = (like.new_empty(shape).normal_() for shape in shapes)
    return x, dy, (values := layout.pack(weight)), layout.unpack(values).contiguous()


def measure_linear(grid: LinearGrid, like: Tensor, rounds: int) -> Iterator[list[Measurement]]:
    torch.manual_seed(0)
    for layout, density in grid.make_layouts():
        for rows in grid.rows:
            measurements = _measure_layer(layout, rows, like, rounds)
            yield [replace(measurement, density=density) for measurement in measurements]


def _measure_layer(layout: Layout, rows: int, like: Tensor, rounds: int) -> Iterator[Measurement]:
    x, dy, values, weight = draw_linear_operands(layout, rows, like)
    (outs, ins), (height, width) = layout.shape, layout.block
    name, flops = f"{height}x{width}, {rows} x {ins} x {outs}", 2 * rows * values.numel()
    ours = partial(linear, layout=layout)
    forward = {"ours": partial(ours, x, values), "dense": partial(F.linear, x, weight)}
    if height == width and not outs % height + ins % width:
        with warnings.catch_warnings(action="ignore"):
            forward["BSR"] = partial(F.linear, x, layout.to_torch_bsr(values))
    training = {
        "ours": with_gradients(ours, (x, values), dy),
        "dense": with_gradients(F.linear, (x, weight), dy),
    }
    dx, d_weight = training["dense"]()
    _check_outputs(f"{name}: a gradient", training["ours"](), (dx, layout.pack(d_weight)))
    facts = {"bytes": values.nbytes + x.nbytes + dy.nbytes}
    yield replace(_measure(f"{name}: forward", flops, forward, rounds), facts=facts)
    yield _measure(f"{name}: with gradients", 3 * flops, training, rounds, unchecked=["dense"])


def measure_attention(setup: AttentionSetup, device: torch.device) -> Iterator[list[Measurement]]:
    inputs, mask = [tensor.to(device) for tensor in setup.draw_inputs()], setup.sparse_mask()
    ours: Any = partial(attention, mask=mask)
    allowed = torch.from_numpy(mask.to_dense()).to(device)
    exact = partial(F.scaled_dot_product_attention, attn_mask=allowed.reshape(allowed.shape[-2:]))
    one_head = [tensor[:1, :1] for tensor in inputs]
    _check_outputs("attention", ours(*one_head), exact(*one_head))
    gradients = (with_gradients(attend, one_head, one_head[2])() for attend in (ours, exact))
    _check_outputs("attention's gradient", *gradients)
    dense = "dense causal SDPA"
    functions = {"ours": ours, dense: partial(F.scaled_dot_product_attention, is_causal=True)}
    if setup.flex:
        # With its default block, which its GPU kernels need.
        functions["FlexAttention"] = setup.compile_flex(device)
    name = f"{setup.length} tokens, {mask.density:.0%} of the blocks"
    for passes, factor, bind in (
        ("forward", 1, lambda attend: partial(attend, *inputs)),
        ("both passes", BOTH_PASSES, lambda attend: with_gradients(attend, inputs, inputs[2])),
    ):
        contenders = {contender: bind(attend) for contender, attend in functions.items()}
        flops = int(factor * setup.forward_flops(mask))
        yield [_measure(f"{name}: {passes}", flops, contenders, setup.rounds, unchecked=[dense])]


def draw_gemm_operands(shape: GemmShape, like: Tensor) -> tuple[Tensor, Tensor]:
    m, n, k, _ = shape
    if m > MAX_GEMM_ROWS or max(m * k, k * n) > 2**31:
        raise ValueError(
            f"the GPU's gemm takes at most {MAX_GEMM_ROWS} rows, and here 2^31 elements, "
            f"got {m}x{n}x{k}"
        )
    return shape.make_operands(partial(torch.randn, device=like.device, dtype=like.dtype))


def triton_matmul(a: Tensor, b: Tensor, choice: Choice | None = None) -> Tensor:
    """Our kernel, whether or not `bw.matmul` has been tuned to use it."""
    gemm.launch_gemm(
        a, b, out := a.new_empty(len(a), b.shape[1]), 1, choice or tuned.dense_choice(a, b)
    )
    return out


def measure_gemm(
    shapes: Sequence[GemmShape], like: Tensor, rounds: int
) -> Iterator[list[Measurement]]:
    for shape in shapes:
        a, b = draw_gemm_operands(shape, like)
        contenders = {"ours": partial(triton_matmul, a, b), "vendor": partial(torch.mm, a, b)}
        yield [_measure(shape.title, shape.flops, contenders, rounds)]
