"""Attention beside compiled FlexAttention and dense attention, and its costs besides speed."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.bench import kernel_sampling
from blockwright.bench.kernel_sampling import Measurement
from blockwright.bench.kernels import common, first_call
from blockwright.bench.kernels.common import MAX_ELEMENTS, with_gradients
from blockwright.bench.machine import environment
from blockwright.bench.processes import in_new_process, resident_bytes
from blockwright.bench.report.tables import make_table
from blockwright.bench.results import Finding, first_line
from blockwright.bench.sampling import Call, as_result
from blockwright.core.arguments import as_int
from blockwright.core.errors import WrongResultError
from blockwright.core.units import format_quantity
from blockwright.cpu.attention.arguments import MAX_HEAD_SIZE
from blockwright.cpu.probes.peaks import PeakProbe
from blockwright.layout import Mask, masks
from blockwright.layout.mask_table import as_mask_block
from blockwright.ops import machine
from blockwright.ops.attention.fused import attention

BOTH_PASSES = 3.5  # seven products against the forward pass's two

_DTYPES = "float32", "bfloat16", "float16"
_WINDOW = 512
_LENGTH_FACTORS = {"masks": 8, "growth": 20}


class AttentionSetup(NamedTuple):
    batch: int
    heads: int
    length: int
    head_dim: int
    block: int
    dtype: str
    flex: bool
    rounds: int

    def draw_inputs(self, length: int | None = None) -> list[Tensor]:
        shape = self.batch, self.heads, length or self.length, self.head_dim
        options: Any = {"dtype": getattr(torch, self.dtype), "generator": torch.Generator()}
        return [torch.randn(shape, **options) for _ in "qkv"]

    def allows(self, b: Any, h: Any, q: Any, kv: Any) -> Any:
        """Causal: a query's own block, the three before it, and every eighth block."""
        row, col = q // self.block, kv // self.block
        return (kv <= q) & ((row - col < 4) | (col % 8 == 7))

    def sparse_mask(self) -> Mask:
        return Mask.from_function(self.allows, self.length, self.length, block=self.block)

    def forward_flops(self, mask: Mask) -> int:
        return 4 * self.batch * self.heads * self.head_dim * mask.nnz * self.block**2

    def compile_flex(self, device: torch.device | str, **options: Any) -> Callable[..., Tensor]:
        """FlexAttention with the sparse mask. `options` are for `create_block_mask`."""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        def allows(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Any:
            return self.allows(b, h, q, kv)

        blocks = create_block_mask(allows, None, None, self.length, self.length, device, **options)
        return partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)


def _time(setup: AttentionSetup, contenders: dict[str, Call]) -> dict[str, float]:
    return dict(kernel_sampling.measure(contenders, rounds=setup.rounds, seconds=0.06))


def _check_output(
    output: Tensor, inputs: Sequence[Tensor], allows: Callable[..., Any], q_offset: int = 0
) -> float:
    """Return the error against float64 on some rows, and raise if it is too large."""
    q, k, v = (tensor[:1].double() for tensor in inputs)
    rows = common.rows_to_check(q.shape[2])
    allowed = allows(0, 0, q_offset + rows[:, None], torch.arange(k.shape[2]))
    expected = F.scaled_dot_product_attention(q[:, :, rows], k, v, allowed)
    error = common.max_relative_error(output[:1, :, rows], expected)
    if not error <= torch.finfo(output.dtype).eps + 1e-5:
        raise WrongResultError(
            f"attention on {tuple(q.shape)} in {output.dtype} is off by {error:.1e}"
        )
    return error


def _measure_against_dense(
    setup: AttentionSetup, name: str, mask: Mask, allows: Callable[..., Any], *, flex: bool
) -> Iterator[Measurement]:
    inputs, peak, notes = setup.draw_inputs(), PeakProbe(machine.current()), []
    ours: Any = partial(attention, mask=mask)
    dense = partial(F.scaled_dot_product_attention, is_causal=True)
    error = _check_output(ours(*inputs), inputs, allows)
    forward_peers: dict[str, Any] = {"dense causal SDPA": partial(dense, *inputs)}
    if flex:
        try:
            run_flex = partial(setup.compile_flex("cpu", BLOCK_SIZE=setup.block), *inputs)
            _check_output(run_flex(), inputs, allows)
            forward_peers["FlexAttention"] = run_flex
        except WrongResultError:
            raise
        except RuntimeError as failure:
            notes.append(f"FlexAttention was left out: {first_line(failure)}")
    training_peers = {"dense causal SDPA": with_gradients(dense, inputs, inputs[2])}
    for passes, run, peers, factor in (
        ("forward", partial(ours, *inputs), forward_peers, 1),
        ("both passes", with_gradients(ours, inputs, inputs[2]), training_peers, BOTH_PASSES),
    ):
        times = _time(setup, {"ours": run, "peak": peak, **peers})
        flops, peak_rate = factor * setup.forward_flops(mask), peak.flops / times.pop("peak")
        facts = {"error": error, "of_peak": flops / times["ours"] / peak_rate}
        title = f"{name}, {mask.density:.0%} of the blocks: {passes}"
        yield Measurement(title, times, flops, facts, notes)


def _measure_sparse(setup: AttentionSetup) -> Iterator[Measurement]:
    mask = setup.sparse_mask()
    return _measure_against_dense(setup, "Sparse", mask, setup.allows, flex=setup.flex)


def _is_causal(b: Any, h: Any, q: Any, kv: Any) -> Any:
    return kv <= q


def _measure_causal(setup: AttentionSetup) -> Iterator[Measurement]:
    mask = masks.causal(setup.length, block=setup.block)
    return _measure_against_dense(setup, "Causal", mask, _is_causal, flex=False)


def _measure_decoding(setup: AttentionSetup) -> Iterator[Measurement]:
    q, k, v = setup.draw_inputs()
    inputs, last = (q[:, :, -1:].clone(), k, v), setup.length - 1
    for name, mask, allows in (
        ("causal", masks.causal(setup.length, block=setup.block), _is_causal),
        ("sparse", setup.sparse_mask(), setup.allows),
    ):
        ours: Any = partial(attention, *inputs, mask, q_offset=last)
        dense = partial(F.scaled_dot_product_attention, *inputs)
        times = _time(setup, {"ours": ours, "dense SDPA": dense})
        facts = {"error": _check_output(ours(), inputs, allows, last), "of_peak": None}
        yield Measurement(f"One query, {name}", times, facts=facts)


def _measure_first_call(setup: AttentionSetup) -> Iterator[Measurement]:
    with tempfile.TemporaryDirectory() as cache:
        arguments = setup[:4], setup.dtype, setup.block
        times = in_new_process(first_call.time_attention, *arguments, BLOCKWRIGHT_CACHE_DIR=cache)
    for passes, seconds in zip(("forward", "both passes"), times, strict=True):
        title = f"First call, with loading and compiling: {passes}"
        yield Measurement(title, {"ours": seconds}, facts={"error": None, "of_peak": None})


def _measure_masks(setup: AttentionSetup) -> Iterator[Measurement]:
    length = _LENGTH_FACTORS["masks"] * setup.length
    q, k, v = setup.draw_inputs(length)
    for shortest, longest in ((32, 256), (256, 2048)):
        drawn = np.random.default_rng(0).integers(shortest, longest + 1, length // shortest + 1)
        lengths = np.diff(np.unique(np.minimum(drawn.cumsum(), length)), prepend=0).tolist()
        build = partial(masks.documents, lengths, block=setup.block)
        attend = partial(attention, q, k, v, build())
        title = f"A mask of {length} tokens in documents of {shortest} to {longest}"
        yield Measurement(title, _time(setup, {"ours": build, "its forward pass": attend}))


def _make_windowed_step(setup: AttentionSetup, length: int) -> Call:
    mask = masks.sliding_window(length, _WINDOW, block=setup.block)
    inputs = setup.draw_inputs(length)
    return with_gradients(partial(attention, mask=mask), inputs, inputs[2])


def _measure_step_bytes(length: int, *setup_fields: Any) -> int:
    """The mask, the operands, the results and all working memory, but not the libraries."""
    setup = AttentionSetup(*setup_fields)
    _make_windowed_step(setup, min(length, 2 * setup.block))()
    before = resident_bytes(peak=False)
    _make_windowed_step(setup, length)()
    return resident_bytes(peak=True) - before


def _measure_growth(setup: AttentionSetup) -> Iterator[Measurement]:
    short, long = 2 * setup.length, _LENGTH_FACTORS["growth"] * setup.length
    title = f"A window of {_WINDOW} at {long} tokens: both passes"
    lengths = {"ours": long, f"at {short} tokens": short}
    times = _time(setup, {name: _make_windowed_step(setup, n) for name, n in lengths.items()})
    yield Measurement(title, times)
    if sys.platform == "linux":
        peaks = {
            name: in_new_process(_measure_step_bytes, n, *setup) for name, n in lengths.items()
        }
        yield Measurement(f"{title}, peak memory", peaks, unit="B")


_CASES = {
    "sparse": _measure_sparse,
    "causal": _measure_causal,
    "decode": _measure_decoding,
    "first-call": _measure_first_call,
    "masks": _measure_masks,
    "growth": _measure_growth,
}


def choose_cases(cases: Sequence[str], setup: AttentionSetup) -> list[str]:
    """The cases named, or all, once they and the sizes have been checked."""
    as_mask_block(setup.block)
    as_int(setup.head_dim, "the head size", 1, MAX_HEAD_SIZE)
    if setup.dtype not in _DTYPES:
        raise ValueError(f"the dtype must be one of {', '.join(_DTYPES)}, got {setup.dtype!r}")
    for case in cases or _CASES:
        common.check_case(case, _CASES)
        length = setup.length * _LENGTH_FACTORS.get(case, 1)
        if (elements := setup.batch * setup.heads * length * setup.head_dim) > MAX_ELEMENTS:
            raise ValueError(
                f"{case} needs tensors of {elements} elements, and the limit is {MAX_ELEMENTS}"
            )
    return list(cases or _CASES)


def measure(cases: Sequence[str], setup: AttentionSetup) -> Iterator[list[Measurement]]:
    return (list(_CASES[case](setup)) for case in cases)


def _is_peer(name: str) -> bool:
    """Whether this contender does the same work as ours. The others only give a scale."""
    return "SDPA" in name or "Flex" in name


def as_findings(setup: AttentionSetup, measurements: Sequence[Measurement]) -> Iterator[Finding]:
    title = f"{setup.batch}x{setup.heads}x{setup.head_dim} {setup.dtype}, block {setup.block}"
    size: Any = {"size": setup.length, "size_unit": "tokens"}
    for measurement in measurements:
        stem = f"attention/{title}/{measurement.name}"
        if all(map(_is_peer, measurement.peers)):
            yield from measurement.as_results(stem, **size)
        else:
            for name, figure in measurement.figures.items():
                if figure > 0:
                    yield as_result(f"{stem}/{name}", figure, unit=measurement.unit, **size)
        yield from measurement.notes


def _format_ratio(ours: float, name: str, other: float) -> str:
    if not (ours > 0 and other > 0):
        return "-"
    if _is_peer(name):
        return f"{other / ours:.2f}x as fast"
    return f"{ours / other:.1%} of it" if ours < other else f"{ours / other:.1f}x as much"


def as_tables(setup: AttentionSetup, measurements: Sequence[Measurement]) -> Iterator[object]:
    title = (
        f"Batch {setup.batch}, {setup.heads} heads of {setup.head_dim}, {setup.length} tokens, "
        f"{setup.dtype}, blocks of {setup.block}"
    )
    headings = "measure", "ours", "of peak", "error", "beside", "its figure", "ours is"
    table = make_table(title, *headings)
    for measurement in measurements:
        ours, unit = measurement.ours, measurement.unit
        of_peak, error = map(measurement.facts.get, ("of_peak", "error"))
        cells = [
            measurement.name,
            format_quantity(ours, unit),
            "" if of_peak is None else f"{of_peak:.0%}",
            "" if error is None else f"{error:.0e}",
        ]
        for name, other in measurement.peers.items():
            ratio = _format_ratio(ours, name, other)
            table.add_row(*cells, name, format_quantity(other, unit), ratio)
            cells = [""] * len(cells)
        if not measurement.peers:
            table.add_row(*cells)
    yield table
    yield from dict.fromkeys(note for measurement in measurements for note in measurement.notes)
    yield environment.describe_briefly()
