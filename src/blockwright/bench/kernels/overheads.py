"""What the sparse layer costs besides its arithmetic: calling, compiling, loading and memory."""

import sys
import tempfile
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from blockwright import nn
from blockwright.bench import kernel_sampling
from blockwright.bench.processes import in_new_process, resident_bytes
from blockwright.jit import kernel
from blockwright.layout import patterns
from blockwright.ops.functional import linear

LARGE_SIDE = 65_536


@dataclass(frozen=True)
class Overheads:
    tiny_call_seconds: float
    tiny_dense_call_seconds: float
    tiny_module_seconds: float
    tiny_dense_module_seconds: float
    compile_seconds: float
    """Of the slowest kernel that the grid needs. So is `cache_load_seconds`."""
    cache_load_seconds: float
    large_layer_peak_bytes: int | None


def measure() -> Overheads:
    layout = patterns.random((32, 32), (16, 1), 0.5, seed=0)
    layer, x = nn.Linear(32, 32, layout), torch.randn(4, 32)
    dense = layer.to_dense()
    calls = (
        partial(linear, x, layer.values, layout, layer.bias),
        partial(F.linear, x, dense.weight, dense.bias),
        partial(layer, x),
        partial(dense, x),
    )
    with torch.no_grad():
        times = kernel_sampling.measure(dict(enumerate(calls)), rounds=9)
    call, dense_call, module, dense_module = times.values()
    with tempfile.TemporaryDirectory() as cache:
        compiling, loading = (
            in_new_process(_time_slowest_kernel, BLOCKWRIGHT_CACHE_DIR=cache) for _ in "12"
        )
    return Overheads(
        call, dense_call, module, dense_module, compiling, loading, large_layer_peak_bytes()
    )


def large_layer_peak_bytes() -> int | None:
    """The most memory resident in a process that trains a 65,536-square layer at 1% for a step."""
    return int(in_new_process(_measure_large_step)) if sys.platform == "linux" else None


def _time_slowest_kernel() -> float:
    for block in ((32, 32), (16, 1)):
        layout = patterns.random((64, 64), block, 0.5, seed=0)
        for rows in (1, 64):
            x = torch.randn(rows, 64, requires_grad=True)
            nn.Linear(64, 64, layout)(x).sum().backward()
    return max(kernel.load_seconds())


def _measure_large_step() -> int:
    layout = patterns.random((LARGE_SIDE, LARGE_SIDE), 32, 0.01, seed=0)
    x = torch.randn(64, LARGE_SIDE, requires_grad=True)
    nn.Linear(LARGE_SIDE, LARGE_SIDE, layout)(x).square().sum().backward()
    return resident_bytes(peak=True)
