"""The GPU benchmarks' measurements, as results and as lines of text. It needs no Triton."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from blockwright.bench.gpu_timing import dtype_name
from blockwright.bench.kernel_sampling import Measurement, sparse_facts
from blockwright.bench.results import Finding, group_by
from blockwright.core.units import format_flop_rate, format_seconds
from blockwright.jit.target import cpu_model


def break_even_densities(measurements: Sequence[Measurement]) -> dict[str, float]:
    """Where a rising line through our times meets the dense time. It takes two densities."""
    sparse = [case for case in measurements if case.density is not None and "dense" in case.peers]
    break_evens = {}
    for name, series in group_by(sparse, lambda case: case.name).items():
        densities = [case.density or 0 for case in series]
        if len(set(densities)) > 1:
            ratios = [case.ours / case.peers["dense"] for case in series]
            slope, intercept = np.polyfit(densities, ratios, 1)
            if slope > 0:
                break_evens[name] = float(np.clip((1 - intercept) / slope, 0, 1))
    return break_evens


def as_findings(
    benchmark: str, like: Tensor, measurements: Sequence[Measurement]
) -> Iterator[Finding]:
    for case in measurements:
        stem, facts = f"{benchmark}/{dtype_name(like.dtype)}/{case.name}", dict(case.facts)
        if case.density is not None:
            stem += f", {100 * case.density:g}%"
            if dense := case.peers.get("dense"):
                facts |= sparse_facts(case.name, case.density, case.ours, dense)
        yield from replace(case, facts=facts).as_results(stem, device=str(like.device))
        yield from case.notes


def describe_device(like: Tensor) -> str:
    return torch.cuda.get_device_name(like.device) if like.is_cuda else cpu_model()


def as_lines(case: Measurement) -> Iterator[str]:
    density = "" if case.density is None else f", {100 * case.density:g}% dense"
    rate = f", {format_flop_rate(case.flops / case.ours)}" if case.flops else ""
    gains = "".join(f", {seconds / case.ours:.2f}x {peer}" for peer, seconds in case.peers.items())
    yield f"{case.name}{density}: {format_seconds(case.ours)}{rate}{gains}"
    yield from case.notes


def describe_break_evens(measurements: Sequence[Measurement]) -> Iterator[str]:
    for name, break_even in break_even_densities(measurements).items():
        yield f"{name} breaks even with dense at a density of about {break_even:.0%}."
