"""Exporting small modules, and holding programs against PyTorch in float64."""

import copy

import numpy as np
import torch
from torch import nn

import blockwright as bw

COUNT_DOWN = [
    '%left = while(%n) in "loop"',
    *["test(%i: int64[])", "%is = equal(%i, int64(0))", "%more = not(%is)", "return %more"],
    *["step(%i: int64[])", "%less = sub(%i, int64(1))", "return %less"],
]
"""From a negative number, it never ends."""


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, *inputs):
        return self.function(*inputs, **self.parts)


def exported(folder, model, *inputs, **options):
    model = model if isinstance(model, nn.Module) else Lambda(model)
    bw.export(model, inputs, folder / "model.bwx", **options)
    return bw.runtime.load(folder / "model.bwx")


def operators(program):
    return [node.op.name for node in program._definition.graph.nodes]


def assert_agrees(program, model, *inputs, tolerance=2e-5, **named):
    """The native runtime, the interpreter, and the program as a module."""

    def widen(tensor):
        return tensor.double() if tensor.is_floating_point() else tensor.clone()

    model = copy.deepcopy(model).double().eval() if isinstance(model, nn.Module) else model
    with torch.no_grad():
        wanted = model(
            *map(widen, inputs), **{name: widen(tensor) for name, tensor in named.items()}
        )
    if hasattr(wanted, "keys"):
        wanted = [wanted[name] for name in program.outputs]
    wanted = wanted if isinstance(wanted, tuple | list) else [wanted]

    def as_module(*inputs, **named):
        return {name: y.numpy() for name, y in bw.to_module(program)(*inputs, **named).items()}

    for run in (program, program.interpret, as_module):
        for found, expected in zip(run(*inputs, **named).values(), wanted, strict=True):
            expected = expected.numpy()
            assert found.shape == expected.shape
            assert found.dtype == (np.float32 if expected.dtype.kind == "f" else expected.dtype)
            scale = (
                np.abs(expected[np.isfinite(expected)]).max(initial=1)
                if expected.dtype.kind == "f"
                else 0
            )
            np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def assembled(inputs, lines, outputs, *, tensors=None, sizes=(), threads=None):
    """A program from its graph's text. Each value is named as an input or output without its %."""
    names = [text.partition(":")[0].strip("% ") for text in inputs]
    text = "\n".join(
        [
            *(f"size {name} from 1 to 100000" for name in sizes),
            "inputs " + str(names).replace("'", '"'),
            "outputs " + str([name.strip("%") for name in outputs]).replace("'", '"'),
            f"main({', '.join(inputs)})",
            *lines,
            f"return {', '.join(outputs)}",
        ]
    )
    return bw.runtime.assemble(text, tensors, threads=threads)
