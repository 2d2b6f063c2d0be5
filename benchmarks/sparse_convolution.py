"""Sparse convolution with both gradients beside PyTorch's dense one, on ResNet-50's layers.

    python benchmarks/sparse_convolution.py [--density 0.2] [--batch 8]

The layers are all but the first, whose three channels nobody prunes. The dense one has whichever
memory format suits it, and ours has each in turn.
"""

import argparse
import statistics
from collections import Counter
from functools import partial
from typing import NamedTuple

import torch

import blockwright as bw
from blockwright.bench import kernel_sampling
from blockwright.core.units import format_seconds
from blockwright.jit.target import cpu_model

FORMATS = {"first": torch.contiguous_format, "last": torch.channels_last}


class Layer(NamedTuple):
    ins: int
    outs: int
    window: int
    stride: int
    side: int
    """Of its input."""

    def __str__(self):
        return "{2}x{2}/{3}, {0} to {1} channels, {4}x{4}".format(*self)


def resnet50_layers():
    """Each shape, with how often it occurs."""
    layers, ins, side = Counter(), 64, 56
    for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        layers[Layer(ins, 4 * width, 1, first_stride, side)] += 1
        for stride in (first_stride, *[1] * (blocks - 1)):
            layers[Layer(ins, width, 1, 1, side)] += 1
            layers[Layer(width, width, 3, stride, side)] += 1
            ins, side = 4 * width, side // stride
            layers[Layer(width, ins, 1, 1, side)] += 1
    return layers


def run_both_passes(module, x, grad):
    return torch.autograd.grad(module(x), [x, *module.parameters()], grad)[0]


def measure(layer, density, batch):
    """Seconds for the dense layer, and for ours in each format."""
    layout = bw.patterns.random((layer.outs, layer.ins), (16, 1), density, seed=0)
    options = {"stride": layer.stride, "padding": layer.window // 2, "bias": False}
    ours = bw.nn.Conv2d(layer.ins, layer.outs, layer.window, layout, **options)
    x = torch.randn(batch, layer.ins, layer.side, layer.side)
    grad, calls = torch.randn_like(ours(x)), {}
    for name, memory_format in FORMATS.items():
        image, image_grad = (t.clone(memory_format=memory_format) for t in (x, grad))
        modules = {"ours": ours, "dense": ours.to_dense().to(memory_format=memory_format)}
        for key, module in modules.items():
            calls[key, name] = partial(run_both_passes, module, image.requires_grad_(), image_grad)
        torch.testing.assert_close(*(calls[key, name]() for key in modules), rtol=1e-3, atol=1e-3)
    times = kernel_sampling.measure(calls, rounds=5, seconds=0.05)
    return min(times["dense", name] for name in FORMATS), {n: times["ours", n] for n in FORMATS}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--density", type=float, default=0.2)
    parser.add_argument("--batch", type=int, default=8)
    arguments = parser.parse_args()
    print(f"On {cpu_model()}, with {torch.get_num_threads()} threads.")
    gains = {name: [] for name in FORMATS}
    for layer, count in resnet50_layers().items():
        dense, ours = measure(layer, arguments.density, arguments.batch)
        for name, seconds in ours.items():
            gains[name] += [dense / seconds] * count
        ratios = ", ".join(f"channels {name} {found[-1]:.2f}x" for name, found in gains.items())
        print(f"{count} of {layer}: dense {format_seconds(dense)}, {ratios}", flush=True)
    for name, found in gains.items():
        mean = statistics.geometric_mean(found)
        print(f"Channels {name}, {len(found)} layers: {mean:.2f}x, and at worst {min(found):.2f}x")


if __name__ == "__main__":
    main()
