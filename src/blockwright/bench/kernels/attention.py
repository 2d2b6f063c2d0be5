"""Attention beside compiled FlexAttention and dense attention, and its costs besides speed."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.bench import kernel_sampling
from blockwright.bench.kernels import first_call
from blockwright.bench.processes import in_new_process, resident_bytes
from blockwright.core.arguments import as_int
from blockwright.core.errors import WrongResultError
from blockwright.cpu.attention.arguments import MAX_HEAD_SIZE
from blockwright.cpu.probes.peaks import PeakProbe
from blockwright.layout import Mask, masks
from blockwright.layout.mask_table import as_mask_block
from blockwright.ops import machine
from blockwright.ops.attention.fused import attention

_DTYPES = "float32", "bfloat16", "float16"
_MOST_ELEMENTS = 2**28
_CHECKED_ROWS = 16
_WINDOW = 512
_LENGTH_FACTORS = {"masks": 8, "growth": 20}
_BOTH_PASSES = 3.5  # seven products against the forward pass's two

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Setup(NamedTuple):
    batch: int
    heads: int
    length: int
    head_dim: int
    block: int
    dtype: str
    flex: bool
    rounds: int

    @property
    def title(self) -> str:
        return f"{self.batch}x{self.heads}x{self.head_dim} {self.dtype}, block {self.block}"

    def tensors(self, length: int | None = None) -> list[Tensor]:
        shape = self.batch, self.heads, length or self.length, self.head_dim
        options: Any = {"dtype": getattr(torch, self.dtype), "generator": torch.Generator()}
        return [torch.randn(shape, **options) for _ in "qkv"]

    def allows(self, b: Any, h: Any, q: Any, kv: Any) -> Any:
        """Causal: a query's own block, the three before it, and every eighth block."""
        row, col = q // self.block, kv // self.block
        return (kv <= q) & ((row - col < 4) | (col % 8 == 7))

    def mask(self) -> Mask:
        return Mask.from_function(self.allows, self.length, self.length, block=self.block)


@dataclass(frozen=True)
class Measured:
    """Times are medians. Each of `others` is something to hold `value` against, in its unit."""

    name: str
    unit: str
    value: float
    others: dict[str, float] = field(default_factory=dict)
    share_of_peak: float | None = None
    error: float | None = None
    """The largest, against float64 on some rows, as a share of the largest result."""
    note: str = ""
    flops: float | None = None


def _medians(setup: Setup, contenders: dict[str, Callable[[], object]]) -> dict[str, float]:
    return dict(kernel_sampling.measure(contenders, rounds=setup.rounds, seconds=0.06))


def _error(
    out: Tensor, tensors: Sequence[Tensor], allows: Callable[..., Any], offset: int
) -> float:
    q, k, v = (tensor[:1].double() for tensor in tensors)
    rows = torch.linspace(0, q.shape[2] - 1, _CHECKED_ROWS).long()
    allowed = allows(0, 0, offset + rows[:, None], torch.arange(k.shape[2]))
    expected = F.scaled_dot_product_attention(q[:, :, rows], k, v, allowed)
    error = float((out[:1, :, rows] - expected).abs().max() / expected.abs().max())
    if not error <= torch.finfo(out.dtype).eps + 1e-5:
        raise WrongResultError(
            f"attention on {tuple(q.shape)} in {out.dtype} is off by {error:.1e}"
        )
    return error


def _both_passes(attend: Attend, tensors: Sequence[Tensor]) -> Callable[[], object]:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    return lambda: torch.autograd.grad(attend(*leaves), leaves, tensors[2])


def _compiled_flex(setup: Setup, tensors: Sequence[Tensor]) -> Callable[[], Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def allows(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Any:
        return setup.allows(b, h, q, kv)

    sizes = setup.length, setup.length
    blocks = create_block_mask(allows, None, None, *sizes, "cpu", BLOCK_SIZE=setup.block)
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    run = partial(compiled, *tensors, block_mask=blocks)
    _error(run(), tensors, allows, 0)
    return run


def _against_dense(
    setup: Setup, name: str, mask: Mask, allows: Callable[..., Any], *, flex: bool
) -> list[Measured]:
    tensors, peak, note = setup.tensors(), PeakProbe(machine.current()), ""
    ours: Any = partial(attention, mask=mask)
    dense = partial(F.scaled_dot_product_attention, is_causal=True)
    error = _error(ours(*tensors), tensors, allows, 0)
    forward: dict[str, Any] = {"dense causal SDPA": partial(dense, *tensors)}
    if flex:
        try:
            forward["FlexAttention"] = _compiled_flex(setup, tensors)
        except WrongResultError:
            raise
        except RuntimeError as failure:
            note = f"FlexAttention was left out: {str(failure).strip().splitlines()[0]}"
    both = {"dense causal SDPA": _both_passes(dense, tensors)}
    flops = 4 * setup.batch * setup.heads * setup.head_dim * mask.nnz * setup.block**2
    results = []
    for passes, own, peers, work in (
        ("forward", partial(ours, *tensors), forward, flops),
        ("both passes", _both_passes(ours, tensors), both, _BOTH_PASSES * flops),
    ):
        times = _medians(setup, {"ours": own, "peak": peak, **peers})
        seconds, rate = times.pop("ours"), peak.flops / times.pop("peak")
        title = f"{name}, {mask.density:.0%} of the blocks: {passes}"
        results.append(
            Measured(title, "s", seconds, times, work / seconds / rate, error, note, work)
        )
    return results


def _sparse(setup: Setup) -> list[Measured]:
    return _against_dense(setup, "Sparse", setup.mask(), setup.allows, flex=setup.flex)


def _is_causal(b: Any, h: Any, q: Any, kv: Any) -> Any:
    return kv <= q


def _causal(setup: Setup) -> list[Measured]:
    mask = masks.causal(setup.length, block=setup.block)
    return _against_dense(setup, "Causal", mask, _is_causal, flex=False)


def _decode(setup: Setup) -> list[Measured]:
    q, k, v = setup.tensors()
    tensors, last, results = (q[:, :, -1:].clone(), k, v), setup.length - 1, []
    for name, mask, allows in (
        ("causal", masks.causal(setup.length, block=setup.block), _is_causal),
        ("sparse", setup.mask(), setup.allows),
    ):
        ours: Any = partial(attention, *tensors, mask, q_offset=last)
        dense = partial(F.scaled_dot_product_attention, *tensors)
        times = _medians(setup, {"ours": ours, "dense SDPA": dense})
        error = _error(ours(), tensors, allows, last)
        results.append(Measured(f"One query, {name}", "s", times.pop("ours"), times, error=error))
    return results


def _first_call(setup: Setup) -> list[Measured]:
    with tempfile.TemporaryDirectory() as cache:
        sizes = setup[:4], setup.dtype, setup.block
        forward, both = in_new_process(first_call.seconds, *sizes, BLOCKWRIGHT_CACHE_DIR=cache)
    return [
        Measured("First call, with loading and compiling: forward", "s", forward),
        Measured("First call, with loading and compiling: both passes", "s", both),
    ]


def _masks(setup: Setup) -> list[Measured]:
    length, results = _LENGTH_FACTORS["masks"] * setup.length, []
    q, k, v = setup.tensors(length)
    for shortest, longest in ((32, 256), (256, 2048)):
        drawn = np.random.default_rng(0).integers(shortest, longest + 1, length // shortest + 1)
        lengths = np.diff(np.unique(np.minimum(drawn.cumsum(), length)), prepend=0).tolist()
        build = partial(masks.documents, lengths, block=setup.block)
        attend = partial(attention, q, k, v, build())
        times = _medians(setup, {"ours": build, "its forward pass": attend})
        title = f"A mask of {length} tokens in documents of {shortest} to {longest}"
        results.append(Measured(title, "s", times.pop("ours"), times))
    return results


def _windowed_step(setup: Setup, length: int) -> Callable[[], object]:
    mask = masks.sliding_window(length, _WINDOW, block=setup.block)
    return _both_passes(partial(attention, mask=mask), setup.tensors(length))


def _step_bytes(length: int, *fields: Any) -> int:
    """Of the mask, the operands, the results and all working memory, but not the libraries."""
    setup = Setup(*fields)
    _windowed_step(setup, min(length, 2 * setup.block))()
    before = resident_bytes(peak=False)
    _windowed_step(setup, length)()
    return resident_bytes(peak=True) - before


def _growth(setup: Setup) -> list[Measured]:
    short, long = 2 * setup.length, _LENGTH_FACTORS["growth"] * setup.length
    title, other = f"A window of {_WINDOW} at {long} tokens: both passes", f"at {short} tokens"
    steps = {"ours": _windowed_step(setup, long), other: _windowed_step(setup, short)}
    times = _medians(setup, steps)
    steps.clear()
    results = [Measured(title, "s", times.pop("ours"), times)]
    if sys.platform == "linux":
        most, least = (in_new_process(_step_bytes, length, *setup) for length in (long, short))
        results.append(Measured(f"{title}, peak memory", "B", most, {other: least}))
    return results


CASES: dict[str, Callable[[Setup], list[Measured]]] = {
    "sparse": _sparse,
    "causal": _causal,
    "decode": _decode,
    "first-call": _first_call,
    "masks": _masks,
    "growth": _growth,
}


def plan(cases: Sequence[str], setup: Setup) -> list[str]:
    """The cases to run, once they and the sizes have been checked."""
    as_mask_block(setup.block)
    as_int(setup.head_dim, "the head size", 1, MAX_HEAD_SIZE)
    if setup.dtype not in _DTYPES:
        raise ValueError(f"the dtype must be one of {', '.join(_DTYPES)}, got {setup.dtype!r}")
    for case in cases or CASES:
        if case not in CASES:
            raise ValueError(f"a case must be one of {', '.join(CASES)}, got {case!r}")
        length = setup.length * _LENGTH_FACTORS.get(case, 1)
        if (elements := setup.batch * setup.heads * length * setup.head_dim) > _MOST_ELEMENTS:
            raise ValueError(
                f"{case} needs tensors of {elements} elements, and the limit is {_MOST_ELEMENTS}"
            )
    return list(cases or CASES)
