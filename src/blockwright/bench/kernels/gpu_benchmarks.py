"""The GPU kernels beside the vendor's dense product, PyTorch's BSR and FlexAttention."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.bench import gpu_timing, sampling
from blockwright.bench.kernels import attention as on_cpu
from blockwright.bench.kernels.gemm import Shape
from blockwright.bench.kernels.linear import Grid
from blockwright.core.errors import WrongResultError
from blockwright.gpu import tuned
from blockwright.gpu.dense import gemm as own_gemm
from blockwright.gpu.tiles import FEW_ROWS
from blockwright.layout import patterns
from blockwright.ops.attention.fused import attention as attend
from blockwright.ops.functional import linear as sparse_linear

Run = Callable[[], Any]

GEMM_SHAPES = [
    Shape(m, n, k, "NT")
    for n, k in ((4096, 4096), (14336, 4096), (4096, 14336))
    for m in (1, 16, 64)
]
TOLERANCE = 0.03  # of the largest result; both sides round to 16 bits, attention more than once


@dataclass(frozen=True)
class Measured:
    name: str
    seconds: float
    flops: int
    """Counting only the blocks present."""
    peer_seconds: dict[str, float]
    notes: list[str] = field(default_factory=list)
    density: float | None = None
    bytes: int | None = None


def _check(name: str, found: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
    for own, right in zip(found, wanted, strict=True):
        error = float((own.float() - right.float()).abs().max() / right.float().abs().max())
        if not error <= TOLERANCE:
            raise WrongResultError(f"{name} is off by {error:.1e}")


def _compared(
    name: str, flops: int, ours: Run, peers: dict[str, Run], rounds: int, checked: Sequence[str]
) -> Measured:
    """Each gives a sequence of tensors, and those of the `checked` peers must match ours."""
    found, running, notes = ours(), {}, []
    for peer, run in peers.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                theirs = run()
        except (RuntimeError, NotImplementedError, AssertionError) as error:
            notes.append(f"{peer} was left out: {str(error).strip().partition(chr(10))[0][:120]}")
            continue
        running[peer] = run
        if peer in checked:
            _check(f"{name}, against {peer},", found[: len(theirs)], theirs)
    runs = {"ours": ours, **running}
    seconds: dict[str, Any] = sampling.measure(
        runs, rounds=rounds, seconds=0.01, timer=gpu_timing.device_seconds
    )
    return Measured(name, seconds.pop("ours"), flops, seconds, notes)


def _with_gradients(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], grad: Tensor
) -> Run:
    leaves = [own.detach().requires_grad_() for own in tensors]
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)


def linear(
    grid: Grid, device: torch.device, dtype: torch.dtype, rounds: int
) -> Iterator[list[Measured]]:
    torch.manual_seed(0)
    for block, (ins, outs), density, rows in product(
        grid.blocks, grid.sizes, grid.densities, grid.rows
    ):
        layout = patterns.random((outs, ins), block, density, seed=0)
        if not layout.nnz:
            raise ValueError(f"a density of {density} leaves {layout} with nothing to time")
        x, dy, weight = (
            torch.randn(own, device=device, dtype=dtype)
            for own in ((rows, ins), (rows, outs), (outs, ins))
        )
        weight = layout.unpack(values := layout.pack(weight)).contiguous()
        name, flops = f"{block[0]}x{block[1]}, {rows} x {ins} x {outs}", 2 * rows * values.numel()
        ours = partial(sparse_linear, layout=layout)
        peers: dict[str, Run] = {"dense": partial(_one, F.linear, x, weight)}
        if block[0] == block[1] and not outs % block[0] + ins % block[1]:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                peers["BSR"] = partial(_one, F.linear, x, layout.to_torch_bsr(values))
        both, dense = (
            _with_gradients(ours, (x, values), dy),
            _with_gradients(F.linear, (x, weight), dy),
        )
        dx, d_weight = dense()
        _check(f"{name}: a gradient", both(), (dx, layout.pack(d_weight)))
        results = [
            _compared(
                f"{name}: forward",
                flops,
                partial(_one, ours, x, values),
                peers,
                rounds,
                list(peers),
            ),
            _compared(f"{name}: with gradients", 3 * flops, both, {"dense": dense}, rounds, ()),
        ]
        results[0] = replace(results[0], bytes=values.nbytes + x.nbytes + dy.nbytes)
        yield [replace(own, density=density) for own in results]


def _one(function: Callable[..., Tensor], *tensors: Tensor) -> list[Tensor]:
    return [function(*tensors)]


def attention(setup: on_cpu.Setup, device: torch.device) -> Iterator[list[Measured]]:
    tensors, mask = [own.to(device) for own in setup.tensors()], setup.mask()
    flops = 4 * setup.batch * setup.heads * setup.head_dim * mask.nnz * setup.block**2
    ours: Any = partial(attend, mask=mask)
    allowed = torch.from_numpy(mask.to_dense()).to(device)
    exact = partial(F.scaled_dot_product_attention, attn_mask=allowed.reshape(allowed.shape[-2:]))
    first = [own[:1, :1] for own in tensors]
    _check("attention", [ours(*first)], [exact(*first)])
    _check(
        "attention's gradient", *(_with_gradients(own, first, first[2])() for own in (ours, exact))
    )
    peers: dict[str, Any] = {
        "dense causal SDPA": partial(F.scaled_dot_product_attention, is_causal=True)
    }
    if setup.flex:
        peers["FlexAttention"] = _flex(setup, device)
    name, checked = f"{setup.length} tokens, {mask.density:.0%} of the blocks", ["FlexAttention"]
    for passes, work, form in (
        ("forward", flops, lambda own: partial(_one, own, *tensors)),
        ("both passes", int(3.5 * flops), lambda own: _with_gradients(own, tensors, tensors[2])),
    ):
        runs = {peer: form(own) for peer, own in peers.items()}
        yield [_compared(f"{name}: {passes}", work, form(ours), runs, setup.rounds, checked)]


def _flex(setup: on_cpu.Setup, device: torch.device) -> Callable[..., Tensor]:
    """With its own default block, which its GPU kernels need."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def allows(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Any:
        return setup.allows(b, h, q, kv)

    blocks = create_block_mask(allows, None, None, setup.length, setup.length, device)
    return partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)


def operands(shape: Shape, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    m, n, k, op = shape
    if m > FEW_ROWS or max(m * k, k * n) > 2**31:
        raise ValueError(
            f"the GPU's gemm takes at most {FEW_ROWS} rows, and here 2^31 elements, got {m}x{n}x{k}"
        )
    draw = partial(torch.randn, device=device, dtype=dtype)
    return draw(m, k) if op[0] == "N" else draw(k, m).T, draw(k, n) if op[1] == "N" else draw(
        n, k
    ).T


def own_product(a: Tensor, b: Tensor) -> Tensor:
    """Our kernel, whether or not `bw.matmul` has been tuned to use it."""
    own_gemm.product(a, b, result := a.new_empty(len(a), b.shape[1]), 1, tuned.dense(a, b))
    return result


def gemm(
    shapes: Sequence[Shape], device: torch.device, dtype: torch.dtype, rounds: int
) -> Iterator[list[Measured]]:
    for shape in shapes:
        a, b = operands(shape, device, dtype)

        peers: dict[str, Run] = {"vendor": partial(_one, torch.mm, a, b)}
        yield [
            _compared(
                "{}x{}x{}:{}".format(*shape),
                shape.flops,
                partial(_one, own_product, a, b),
                peers,
                rounds,
                list(peers),
            )
        ]
