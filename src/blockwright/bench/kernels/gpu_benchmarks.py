"""The kernels beside the vendor's dense product, PyTorch's BSR and FlexAttention, on a GPU.

`blockwright selftest` runs the same code on the CPU, so Triton is imported only for a GPU.
"""

import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.bench import sampling
from blockwright.bench.kernel_sampling import Measurement
from blockwright.bench.kernels.attention import BOTH_PASSES, AttentionSetup
from blockwright.bench.kernels.common import max_relative_error, with_gradients
from blockwright.bench.kernels.gemm import GemmShape
from blockwright.bench.kernels.linear import LinearGrid
from blockwright.bench.results import first_line
from blockwright.bench.sampling import Call
from blockwright.core import timing
from blockwright.core.errors import WrongResultError
from blockwright.core.integers import ceil_div
from blockwright.cpu.products import matmul
from blockwright.gpu.common import timing as device_timing
from blockwright.gpu.common.tiles import TOLERANCE
from blockwright.gpu.dense.tiles import MAX_GEMM_ROWS
from blockwright.jit.target import cache_bytes
from blockwright.layout import Layout, masks, patterns
from blockwright.nn.linear import Linear
from blockwright.ops import devices
from blockwright.ops.attention.fused import attention
from blockwright.ops.functional import linear
from blockwright.tuning.choice import Choice

DEFAULT_GEMM_SHAPES = [
    GemmShape(m, n, k, "NT")
    for n, k in ((4096, 4096), (14336, 4096), (4096, 14336))
    for m in (1, 16, 64)
]
_MAX_COPIES = 64
_MIN_CALLS_IN_A_GRAPH = 8


def _check_outputs(name: str, actual: Any, expected: Any) -> None:
    """Each is a tensor, or a tuple of them."""
    if isinstance(actual, Tensor):
        actual, expected = [actual], [expected]
    for ours, theirs in zip(actual, expected, strict=True):
        if not (error := max_relative_error(ours.float(), theirs.float())) <= TOLERANCE:
            raise WrongResultError(f"{name} is off by {error:.1e}")


class _RotatingCall:
    """A call whose weights take turns with copies of them, so that none is still in the cache.

    A model's layers follow one another, and so never find their weights there either.
    """

    def __init__(self, bind: Callable[..., Call], *weights: Tensor) -> None:
        first = weights[0]
        size = sum((w if w.layout is torch.strided else w.values()).nbytes for w in weights)
        if first.is_cuda:
            cache = torch.cuda.get_device_properties(first.device).L2_cache_size
        else:
            cache = cache_bytes(3)
        self.copies = min(ceil_div(2 * cache, max(size, 1)), _MAX_COPIES)
        others = ([weight.clone() for weight in weights] for _ in range(self.copies - 1))
        self._calls = itertools.cycle([bind(*copy) for copy in (weights, *others)])

    def __call__(self) -> Any:
        return next(self._calls)()


def _rotate(function: Callable[..., Any], x: Tensor, *weights: Tensor) -> _RotatingCall:
    return _RotatingCall(partial(partial, function, x), *weights)


class _GraphReplay:
    """Several calls as one CUDA graph, as a small batch would be served."""

    def __init__(self, run: Call) -> None:
        self.calls = getattr(run, "copies", 1)
        self.calls *= ceil_div(_MIN_CALLS_IN_A_GRAPH, self.calls)
        self._run, self._graph = run, torch.cuda.CUDAGraph()  # the graph reads what `run` holds
        with torch.cuda.graph(self._graph):
            for _ in range(self.calls):
                run()

    def __call__(self) -> None:
        self._graph.replay()


def _time_on_device(run: Call, seconds: float) -> float:
    return device_timing.device_turn(run, seconds) / getattr(run, "calls", 1)


def _measure(
    name: str,
    flops: int,
    contenders: Mapping[str, Callable[[], Any]],
    rounds: int,
    like: Tensor,
    *,
    unchecked: Collection[str] = (),
    in_graph: bool = False,
) -> Measurement:
    """Time ours and the peers that run. Their outputs must match ours, unless `unchecked`."""
    (_, ours), *peers = contenders.items()
    in_graph &= like.is_cuda
    outputs, running, notes = ours(), {"ours": _GraphReplay(ours) if in_graph else ours}, []
    for peer, run in peers:
        try:
            with warnings.catch_warnings(action="ignore"):
                peer_outputs = run()
        except Exception as error:  # Triton's errors share no narrower class with PyTorch's
            notes.append(f"{peer} was left out: {first_line(error)[:120]}")
            continue
        running[peer] = _GraphReplay(run) if in_graph else run
        if peer not in unchecked:
            _check_outputs(f"{name}, against {peer},", outputs, peer_outputs)
    timer = _time_on_device if like.is_cuda else timing.time_turn
    times = sampling.measure(running, rounds=rounds, seconds=0.01, timer=timer)
    return Measurement(name + ", in a graph" * in_graph, times, flops, notes=notes)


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
            for measurement in _measure_layer(layout, rows, like, rounds):
                yield [replace(measurement, density=density)]


def _measure_layer(layout: Layout, rows: int, like: Tensor, rounds: int) -> Iterator[Measurement]:
    x, dy, values, weight = draw_linear_operands(layout, rows, like)
    (outs, ins), (height, width) = layout.shape, layout.block
    name, flops = f"{height}x{width}, {rows} x {ins} x {outs}", 2 * rows * values.numel()
    ours, is_small = partial(linear, layout=layout), rows <= MAX_GEMM_ROWS
    forward = {"ours": _rotate(ours, x, values), "dense": _rotate(F.linear, x, weight)}
    if like.is_cuda and not is_small and height == width and not outs % height + ins % width:
        with warnings.catch_warnings(action="ignore"):
            forward["BSR"] = _rotate(F.linear, x, layout.to_torch_bsr(values))
    measurement = _measure(f"{name}: forward", flops, forward, rounds, like, in_graph=is_small)
    yield replace(measurement, facts={"bytes": values.nbytes + x.nbytes + dy.nbytes})
    training = {
        "ours": _RotatingCall(lambda copy: with_gradients(ours, (x, copy), dy), values),
        "dense": _RotatingCall(lambda copy: with_gradients(F.linear, (x, copy), dy), weight),
    }
    dx, d_weight = training["dense"]()
    _check_outputs(f"{name}: a gradient", training["ours"](), (dx, layout.pack(d_weight)))
    yield _measure(
        f"{name}: with gradients", 3 * flops, training, rounds, like, unchecked=["dense"]
    )


def measure_host_time(like: Tensor, rounds: int) -> Iterator[list[Measurement]]:
    """Of a layer so small that the device never holds the host up."""
    options: Any = {"device": like.device, "dtype": like.dtype}
    layout, x = patterns.random((256, 256), 64, 0.5, seed=0), like.new_ones(1, 256)
    layers = {
        "ours": Linear(256, 256, layout, **options),
        "dense": torch.nn.Linear(256, 256, **options),
    }
    with torch.no_grad():
        times = sampling.measure(
            {n: partial(layer, x) for n, layer in layers.items()}, rounds=rounds
        )
    yield [Measurement("calls of a small layer, by the host's clock", times)]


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
        yield [
            _measure(
                f"{name}: {passes}", flops, contenders, setup.rounds, inputs[0], unchecked=[dense]
            )
        ]


def measure_decoding(like: Tensor, keys: int, rounds: int) -> Iterator[list[Measurement]]:
    """One query in each of 32 heads, which share 8 heads of keys."""
    shapes = (1, 32, 1, 128), *[(1, 8, keys, 128)] * 2
    q, k, v = (like.new_empty(shape).normal_() for shape in shapes)
    ours: Any = partial(attention, mask=masks.causal(keys), q_offset=keys - 1)
    dense = partial(F.scaled_dot_product_attention, enable_gqa=True)
    contenders = {"ours": _rotate(ours, q, k, v), "SDPA": _rotate(dense, q, k, v)}
    name, flops = f"a step of decoding with {keys} keys", 4 * q.numel() * keys
    yield [_measure(name, flops, contenders, rounds, like, in_graph=True)]


def draw_gemm_operands(shape: GemmShape, like: Tensor) -> tuple[Tensor, Tensor]:
    m, n, k, _ = shape
    if m > MAX_GEMM_ROWS or max(m * k, k * n) > 2**31:
        raise ValueError(
            f"the GPU's gemm takes at most {MAX_GEMM_ROWS} rows, and here 2^31 elements, "
            f"got {m}x{n}x{k}"
        )
    return shape.make_operands(partial(torch.randn, device=like.device, dtype=like.dtype))


def prepare_our_matmul(a: Tensor, b: Tensor) -> Callable[[Tensor, Tensor], Any]:
    """Our kernel, even where `bw.matmul` would call the vendor's."""
    if not devices.is_on_gpu(a):
        return matmul
    from blockwright.gpu import tuned
    from blockwright.gpu.dense.gemm import DenseProduct

    def prepare(choice: Choice) -> DenseProduct:
        return DenseProduct(a, b, 1.0, choice)

    return prepare(tuned.choose(f"our {tuned.dense_class(a, b)}", prepare, (a, b)))


def measure_gemm(
    shapes: Sequence[GemmShape], like: Tensor, rounds: int
) -> Iterator[list[Measurement]]:
    for shape in shapes:
        a, b = draw_gemm_operands(shape, like)
        ours = prepare_our_matmul(a, b)
        contenders = {"ours": _rotate(ours, a, b), "vendor": _rotate(torch.mm, a, b)}
        yield [_measure(shape.title, shape.flops, contenders, rounds, like, in_graph=True)]
