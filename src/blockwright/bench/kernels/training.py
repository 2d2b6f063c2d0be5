"""The convolution, the LSTM and AdamW, each beside PyTorch's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from blockwright.bench import gpu_timing, kernel_sampling
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.kernel_sampling import Measurement
from blockwright.bench.kernels.common import is_close
from blockwright.bench.results import Finding
from blockwright.core.errors import WrongResultError
from blockwright.layout import patterns
from blockwright.nn import LSTM, Conv2d, Linear
from blockwright.optim import AdamW

_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def _set_up(job: BenchmarkJob) -> tuple[dict[str, Any], Any, Any]:
    """The tensors' options, the block, and the way to measure."""
    device, timer = gpu_timing.select_device(job.device)
    torch.manual_seed(0)
    is_cpu = device.type == "cpu"
    measure = partial(kernel_sampling.measure, rounds=job["rounds"], timer=timer, normalised=is_cpu)
    options = {"device": device, "dtype": torch.float32 if is_cpu else torch.bfloat16}
    return options, (16, 1) if is_cpu else 64, measure


def _check_close(name: str, actual: Tensor, expected: Tensor) -> None:
    if not is_close(actual, expected, _TOLERANCES[actual.dtype]):
        raise WrongResultError(f"{name} differs from PyTorch's")


def _run_forward(run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.no_grad():
        return run(x)


def _run_both_passes(module: nn.Module, x: Tensor, grad: Tensor) -> Tensor:
    output = module(x)
    y = output[0] if isinstance(output, tuple) else output
    return torch.autograd.grad(y, [x, *module.parameters()], grad)[0]


def measure_conv(job: BenchmarkJob) -> Iterator[Finding]:
    """The peer has whichever memory format suits it. Ours has each in turn."""
    (options, block, measure), channels, side = _set_up(job), job["channels"], job["side"]
    for density in job["densities"]:
        layout = patterns.random((channels, channels), block, density, seed=0)
        ours = Conv2d(channels, channels, 3, layout, padding=1, **options)
        formats = {"first": torch.contiguous_format, "last": torch.channels_last}
        x, grad = torch.randn(2, job["batch"], channels, side, side, **options)
        flops = 2 * ours.values.numel() * x[:, 0].numel()
        stem = f"conv/3x3, {channels} channels, {side}x{side}, {density:.0%}"
        for passes, products in (("forward", 1), ("with gradients", 3)):
            contenders: dict[Any, Callable[[], Tensor]] = {}
            for name, memory_format in formats.items():
                dense: Any = ours.to_dense()
                image, image_grad = (t.clone(memory_format=memory_format) for t in (x, grad))
                modules = {"ours": ours, "dense": dense.to(memory_format=memory_format)}
                for contender, module in modules.items():
                    contenders[contender, name] = (
                        partial(_run_both_passes, module, image.requires_grad_(), image_grad)
                        if products > 1
                        else partial(_run_forward, module, image)
                    )
                _check_close(f"{stem}: {passes}", *(contenders[key, name]() for key in modules))
            times = measure(contenders, seconds=0.1)
            best_dense = min(times["dense", name] for name in formats)
            for name in formats:
                title = f"{stem}/{passes}, channels {name}"
                figures = {"ours": times["ours", name], "dense": best_dense}
                measurement = Measurement(title, figures, products * flops)
                yield from measurement.as_results(device=job.device)


def measure_lstm(job: BenchmarkJob) -> Iterator[Finding]:
    """With as many inputs as units, and the gradients of the input and of every weight."""
    (options, block, measure), width = _set_up(job), job["hidden"]
    x, grad = torch.randn(2, job["steps"], job["batch"], width, **options)
    for density in job["densities"]:
        ours = LSTM(width, width, density=density, block=block, **options)
        dense = nn.LSTM(width, width, **options)
        children = ours.cells[0].named_children()
        layers = {name: child for name, child in children if isinstance(child, Linear)}
        state = {
            f"{part}_{name}_l0": tensor
            for name, layer in layers.items()
            for part, tensor in layer.to_dense().state_dict().items()
        }
        dense.load_state_dict(state)
        contenders = {
            name: partial(_run_both_passes, module, x.detach().requires_grad_(), grad)
            for name, module in (("ours", ours), ("dense", dense))
        }
        stem = f"lstm/{width} units, {len(x)} steps of {x.shape[1]}, {density:.0%}/with gradients"
        _check_close(stem, contenders["ours"](), contenders["dense"]())
        flops = 6 * sum(layer.values.numel() for layer in layers.values()) * x[..., 0].numel()
        yield from Measurement(stem, measure(contenders), flops).as_results(device=job.device)


def measure_adamw(job: BenchmarkJob) -> Iterator[Finding]:
    options, _, measure = _set_up(job)
    for count in job["values"]:
        tensors = job["tensors"]
        start, grads = torch.randn(2, tensors, -(-count // tensors), device=options["device"])
        contenders, updates = {}, []
        fused: Any = partial(torch.optim.AdamW, fused=True)
        for name, optimizer in {"ours": AdamW, "torch fused": fused}.items():
            parameters = [nn.Parameter(row.clone()) for row in start]
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = grad.clone()
            contenders[name] = optimizer(parameters).step
            contenders[name]()
            updates.append(torch.stack([*parameters]).detach() - start)
        _check_close("AdamW's step", *updates)
        measurement = Measurement(f"adamw/{tensors} tensors", measure(contenders, seconds=0.05))
        yield from measurement.as_results(device=job.device, size=start.numel(), size_unit="values")
