"""The convolution, the LSTM and AdamW, each beside PyTorch's own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from blockwright.bench import gpu_timing, kernel_sampling
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.results import Finding
from blockwright.core.errors import WrongResultError
from blockwright.layout import patterns
from blockwright.nn import LSTM, Conv2d, Linear
from blockwright.optim import AdamW

_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def _place(job: BenchmarkJob) -> tuple[dict[str, Any], Any, Any]:
    """The tensors' options, the block, and the way to measure."""
    device, timer = gpu_timing.select_device(job.device)
    torch.manual_seed(0)
    is_cpu = device.type == "cpu"
    measure = partial(kernel_sampling.measure, rounds=job["rounds"], timer=timer, normalised=is_cpu)
    options = {"device": device, "dtype": torch.float32 if is_cpu else torch.bfloat16}
    return options, (16, 1) if is_cpu else 64, measure


def _check(name: str, found: Tensor, wanted: Tensor) -> None:
    if not (found - wanted).abs().max() <= _TOLERANCES[found.dtype] * wanted.abs().max():
        raise WrongResultError(f"{name} differs from PyTorch's")


def _forward(run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.no_grad():
        return run(x)


def _both(module: nn.Module, x: Tensor, grad: Tensor) -> Tensor:
    y = module(x)
    return torch.autograd.grad(
        y[0] if isinstance(y, tuple) else y, [x, *module.parameters()], grad
    )[0]


def conv(job: BenchmarkJob) -> Iterator[Finding]:
    """The peer has whichever memory format suits it. Ours has each in turn."""
    (options, block, measure), channels, side = _place(job), job["channels"], job["side"]
    for density in job["densities"]:
        layout = patterns.random((channels, channels), block, density, seed=0)
        ours = Conv2d(channels, channels, 3, layout, padding=1, **options)
        formats = {"first": torch.contiguous_format, "last": torch.channels_last}
        x, grad = torch.randn(2, job["batch"], channels, side, side, **options)
        flops = 2 * ours.values.numel() * x[:, 0].numel()
        stem = f"conv/3x3, {channels} channels, {side}x{side}, {density:.0%}"
        for passes, count in (("forward", 1), ("with gradients", 3)):
            runs: dict[Any, Callable[[], Tensor]] = {}
            for name, own in formats.items():
                dense: Any = ours.to_dense()
                given, back = (t.clone(memory_format=own) for t in (x, grad))
                for who, module in (
                    ("ours", ours),
                    ("dense", dense.to(memory_format=own)),
                ):
                    runs[who, name] = (
                        partial(_both, module, given.requires_grad_(), back)
                        if count > 1
                        else partial(_forward, module, given)
                    )
                _check(f"{stem}: {passes}", runs["ours", name](), runs["dense", name]())
            times = measure(runs, seconds=0.1)
            peers = {"dense": min(times["dense", name] for name in formats)}
            for name in formats:
                yield from kernel_sampling.with_peers(
                    f"{stem}/{passes}, channels {name}",
                    times["ours", name],
                    peers,
                    count * flops,
                    device=job.device,
                )


def lstm(job: BenchmarkJob) -> Iterator[Finding]:
    """With as many inputs as units, and the gradients of the input and of every weight."""
    (options, block, measure), width = _place(job), job["hidden"]
    x, grad = torch.randn(2, job["steps"], job["batch"], width, **options)
    for density in job["densities"]:
        ours, dense = (
            LSTM(width, width, density=density, block=block, **options),
            nn.LSTM(width, width, **options),
        )
        layers = {
            name: own for name, own in ours.cells[0].named_children() if isinstance(own, Linear)
        }
        state = {
            f"{part}_{name}_l0": own
            for name, layer in layers.items()
            for part, own in layer.to_dense().state_dict().items()
        }
        dense.load_state_dict(state)
        runs = {
            name: partial(_both, own, x.detach().requires_grad_(), grad)
            for name, own in (("ours", ours), ("dense", dense))
        }
        stem = f"lstm/{width} units, {len(x)} steps of {x.shape[1]}, {density:.0%}/with gradients"
        _check(stem, runs["ours"](), runs["dense"]())
        flops = 6 * sum(own.values.numel() for own in layers.values()) * x[..., 0].numel()
        times = measure(runs)
        yield from kernel_sampling.with_peers(
            stem, times.pop("ours"), times, flops, device=job.device
        )


def adamw(job: BenchmarkJob) -> Iterator[Finding]:
    options, _, measure = _place(job)
    for count in job["values"]:
        start, grad = torch.randn(
            2, job["tensors"], -(-count // job["tensors"]), device=options["device"]
        )
        runs, held = {}, {}
        for name, make in (
            ("ours", AdamW),
            ("torch fused", partial(torch.optim.AdamW, fused=True)),
        ):
            held[name] = [nn.Parameter(own.clone()) for own in start]
            for own, given in zip(held[name], grad, strict=True):
                own.grad = given.clone()
            runs[name] = make(held[name]).step
            runs[name]()
        _check("AdamW's step", *(torch.stack([*own]).detach() - start for own in held.values()))
        times = measure(runs, seconds=0.05)
        yield from kernel_sampling.with_peers(
            f"adamw/{len(start)} tensors",
            times.pop("ours"),
            times,
            device=job.device,
            size=start.numel(),
            size_unit="values",
        )
