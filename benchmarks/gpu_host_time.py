"""What a call on a GPU costs the host, measured with no GPU.

    PYTHONPATH=tests python benchmarks/gpu_host_time.py

Everything down to Triton's launcher is real, but the driver returns at once and the results are
allocated on the CPU. On a GPU, `blockwright selftest` measures the whole cost.
"""

import os
from functools import partial

import stand_in_driver
import torch

import blockwright as bw
from blockwright.core import timing
from blockwright.core.units import format_seconds

os.environ["BLOCKWRIGHT_AUTOTUNE"] = "0"
driver = stand_in_driver.install()
like = torch.empty(0, dtype=torch.bfloat16)
calls = {}
for rows, size in ((1, 8192), (16, 1024)):
    layout = bw.patterns.random((size, size), 64, 0.1, seed=0)
    layer, x = bw.nn.Linear(size, size, layout, dtype=like.dtype), like.new_ones(rows, size)
    calls[f"bw.nn.Linear, {rows} x {size} x {size}"] = partial(layer, x)
q, keys, mask = like.new_ones(1, 32, 1, 128), like.new_ones(1, 8, 2000, 128), bw.masks.causal(4096)
calls["bw.attention, a step of decoding"] = partial(
    bw.attention, q, keys, keys, mask, q_offset=1999
)

for records in (False, True):
    with torch.set_grad_enabled(records):
        for name, seconds in timing.medians(calls, rounds=9).items():
            print(f"{format_seconds(seconds):>9}  {name}{', recording gradients' * records}")
print(f"{driver.count('launches'):,} launches of {driver.count('modules')} kernels")
