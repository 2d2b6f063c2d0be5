"""What each eager shortcut gains over the route behind it. One that gains nothing should go.

    python benchmarks/eager_routes.py

A call on plain tensors goes *directly* to its kernel, past PyTorch's dispatcher, and a call just
like the last one is *repeated* without its checks. This times each with the shortcuts turned off.
"""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch

import blockwright as bw
from blockwright.core import timing
from blockwright.core.units import format_seconds
from blockwright.interop import compat
from blockwright.ops import functional, lstm, repeat
from blockwright.ops.attention import fused
from blockwright.tuning import background

ROUTES = "dispatcher", "direct", "repeat"
ROUNDS = 15


def never(*tensors):
    return False


def on_route(route):
    switches = ExitStack()
    if route != "repeat":
        switches.enter_context(mock.patch.object(compat, "HAS_GUARDS", False))
        switches.enter_context(mock.patch.object(repeat.RepeatedMatmul, "_by_shapes", {}))
    if route == "dispatcher":
        for module in (compat, functional, fused):
            switches.enter_context(mock.patch.object(module, "is_unobserved", never))
    return switches


def with_gradients(function, *inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    grad = torch.randn_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), inputs, grad)


def new_calls():
    """Layouts remember their last call, so each call gets a layout of its own."""
    layouts = [bw.patterns.random((768, 768), (16, 1), 0.1, seed=0) for _ in range(4)]
    x, values = torch.randn(16, 768), torch.randn(layouts[0].nnz, 16, 1)
    q, keys, mask = torch.randn(1, 8, 1, 64), torch.randn(1, 8, 128, 64), bw.masks.full(1, 128)
    terms = torch.randn(32, 4096), torch.randn(32, 4096), torch.randn(32, 1024)
    return {
        "linear, 16 x 768 x 768 at 10%": partial(bw.linear, x, values, layouts[0]),
        "  linear with gradients": with_gradients(partial(bw.linear, layout=layouts[1]), x, values),
        "sampled product, the same sizes": partial(bw.sampled_matmul, x.T, x.T, layouts[2]),
        "  sampled with gradients": with_gradients(
            partial(bw.sampled_matmul, layout=layouts[3]), x.T, x.T
        ),
        "matmul, 16 x 256 x 256": partial(bw.matmul, torch.randn(16, 256), torch.randn(256, 256)),
        "attention, 1 query and 128 keys": partial(bw.attention, q, keys, keys, mask),
        "LSTM gates, 32 x 1024": partial(lstm.gates, *terms),
        "  gates with gradients": with_gradients(lambda *terms: lstm.gates(*terms)[0], *terms),
    }


def main():
    background.finish()
    calls = {route: new_calls() for route in ROUTES}
    print(f"{'':34}" + "".join(f"{route:>12}" for route in ROUTES))
    for name in calls["direct"]:
        seconds = {route: [] for route in ROUTES}
        for _ in range(ROUNDS):
            for route in ROUTES:
                with on_route(route):
                    seconds[route].append(timing.time_turn(calls[route][name], 0.05))
        medians = (format_seconds(sorted(times)[ROUNDS // 2]) for times in seconds.values())
        print(f"{name:34}" + "".join(f"{median:>12}" for median in medians))


if __name__ == "__main__":
    main()
