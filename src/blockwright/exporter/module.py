"""A program as a `torch.nn.Module` over Blockwright's operators, so that it can run on a GPU."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.core.errors import LayerError
from blockwright.core.files import PathLike
from blockwright.exporter.in_torch import Run, stored_operands
from blockwright.program.graph import Graph, Value
from blockwright.program.operators import Cond, Gather, While
from blockwright.runtime import Program, arguments, load

_SHAPES_KEPT = 64

Shapes = tuple[tuple[int, ...], ...]


class _Replay:
    """A CUDA graph for one set of shapes, with the tensors that it reads and writes."""

    def __init__(self, run: Any, inputs: Sequence[Tensor]) -> None:
        self._inputs, self._graph = [own.clone() for own in inputs], torch.cuda.CUDAGraph()
        # A first run compiles the kernels and copies their tables, which a capture may not do.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            run(self._inputs)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(self._graph):
            self._outputs, self._checks = run(self._inputs)

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        self._graph.replay()
        return [own.clone() for own in self._outputs], self._checks


class ProgramModule(nn.Module):
    """For inference. It takes tensors by position or name, and gives a dict of them."""

    anchor: Tensor

    def __init__(self, program: Program, cuda_graphs: bool) -> None:
        super().__init__()
        self._definition, self._names = program._definition, dict[object, str]()
        nodes = list(self._definition.graph.all_nodes())
        if cuda_graphs and any(isinstance(own.op, Cond | While) for own in nodes):
            raise ValueError("a program with a branch or a loop cannot be replayed as a CUDA graph")
        self._cuda_graphs = cuda_graphs
        self._replays: dict[Shapes, _Replay] = {}
        self._bound = functools.lru_cache(_SHAPES_KEPT)(self._bind)
        # Its device and dtype are the module's.
        self.register_buffer("anchor", torch.empty(0), persistent=False)
        self._numbers: dict[object, Tensor] = {}
        self._as_bits: set[object] = set()
        tables = {own.inputs[0] for own in nodes if isinstance(own.op, Gather)}
        for key, make in stored_operands(self._definition.graph):
            if key not in self._names:
                self._names[key] = f"tensor_{len(self._names)}"
                tensor = torch.from_numpy(np.array(make()))
                if tensor.dtype is torch.float32 and isinstance(key, Value) and key not in tables:
                    # As integers, since `.half()` would ruin such constants as RoPE's frequencies.
                    self._as_bits.add(key)
                    tensor = tensor.view(torch.int32)
                self.register_buffer(self._names[key], tensor)

    def _bind(self, shapes: Shapes) -> Graph:
        try:
            return self._definition.graph.bound(self._definition.sizes_for(shapes))
        except ValueError as error:
            raise arguments.signature_error(ValueError, error, self._definition) from None

    def _apply(self, *given: Any, **named: Any) -> Any:
        self._replays.clear()  # they hold the old tensors' addresses
        return super()._apply(*given, **named)  # type: ignore[no-untyped-call]

    def _stored(self, key: object) -> Tensor:
        tensor = self.get_buffer(self._names[key])
        return tensor.view(torch.float32) if key in self._as_bits else tensor

    def _tensor(self, given: Any, name: str, dtype: str) -> Tensor:
        if not isinstance(given, Tensor):
            given = torch.from_numpy(np.array(arguments.as_array(given, name, dtype)))
        if given.is_floating_point() != (dtype == "float32"):
            cause = f"{name} has dtype {given.dtype}, but needs {dtype}"
            raise arguments.signature_error(TypeError, cause, self._definition)
        wanted: torch.dtype = self.anchor.dtype if dtype == "float32" else getattr(torch, dtype)
        return cast(Tensor, given.to(self.anchor.device, wanted))

    def _run(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        run = Run(self.anchor, self._stored, self._numbers)
        outputs = run.graph(self._bound(tuple(tuple(own.shape) for own in inputs)), inputs)
        return [run.as_result(own) for own in outputs], run.checks

    def forward(self, /, *given: Any, **named: Any) -> dict[str, Tensor]:
        pairs = zip(
            arguments.order_arguments(self._definition, given, named),
            self._definition.inputs.items(),
            strict=True,
        )
        inputs = [self._tensor(own, name, kind.dtype) for own, (name, kind) in pairs]
        with torch.no_grad():
            if self._cuda_graphs and self.anchor.is_cuda:
                shapes = tuple(tuple(own.shape) for own in inputs)
                with (
                    torch.cuda.device(self.anchor.device),
                    torch.inference_mode(False),
                    torch.no_grad(),
                ):
                    if shapes not in self._replays:
                        if len(self._replays) >= _SHAPES_KEPT:
                            del self._replays[next(iter(self._replays))]
                        self._replays[shapes] = _Replay(self._run, inputs)
                    outputs, checks = self._replays[shapes](inputs)
            else:
                outputs, checks = self._run(inputs)
                outputs = [own.clone(memory_format=torch.contiguous_format) for own in outputs]
        # The one wait for the device: a bad index there would otherwise end the whole process.
        if checks and (flags := torch.stack([flag for _, _, flag in checks])).any():
            raise LayerError(*checks[int(flags.int().argmax())][:2])
        return dict(zip(self._definition.output_names, outputs, strict=True))


def to_module(program: Program | PathLike, *, cuda_graphs: bool = False) -> nn.Module:
    """A `.bwx` file, or a loaded program, as a module that `.cuda()` and `.half()` apply to.

    With `cuda_graphs`, each new set of shapes is captured once on a GPU, and then replayed. Such a
    module serves one thread at a time.
    """
    return ProgramModule(program if isinstance(program, Program) else load(program), cuda_graphs)
