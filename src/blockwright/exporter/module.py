"""A program as a `torch.nn.Module` over Blockwright's operators, so that it can run on a GPU."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.core.errors import LayerError
from blockwright.core.files import PathLike
from blockwright.exporter.in_torch import (
    TorchInterpreter,
    WeightKeys,
    check_operators,
    find_weights,
    stored_operands,
)
from blockwright.interop.compat import check_overridable
from blockwright.program.graph import Graph, Value
from blockwright.program.operators import Cond, Gather, While
from blockwright.runtime import Program, arguments, load

_MAX_CACHED_SHAPES = 64

Shapes = tuple[tuple[int, ...], ...]


class _CudaGraphReplay:
    """A CUDA graph for one set of shapes, with the tensors that it reads and writes."""

    def __init__(self, run: Any, inputs: Sequence[Tensor]) -> None:
        self._inputs, self._graph = [x.clone() for x in inputs], torch.cuda.CUDAGraph()
        # A first run compiles the kernels and copies their tables, which a capture may not do.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            run(self._inputs)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(self._graph):
            self._outputs, self._checks = run(self._inputs)

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        for captured, given in zip(self._inputs, inputs, strict=True):
            captured.copy_(given)
        self._graph.replay()
        return [output.clone() for output in self._outputs], self._checks


class ProgramModule(nn.Module):
    """For inference. It takes tensors by position or name, and gives a dict of them."""

    anchor: Tensor

    def __init__(self, program: Program, cuda_graphs: bool) -> None:
        check_overridable()
        super().__init__()
        self._definition, self._buffer_names = program._definition, dict[object, str]()
        nodes = self._definition.graph.all_nodes()
        check_operators(nodes)
        if cuda_graphs and any(isinstance(node.op, Cond | While) for node in nodes):
            raise ValueError("a program with a branch or a loop cannot be replayed as a CUDA graph")
        self._cuda_graphs = cuda_graphs
        self._replays: dict[Shapes, _CudaGraphReplay] = {}
        self._bound = functools.lru_cache(_MAX_CACHED_SHAPES)(self._bind)
        # Its device and dtype are the module's.
        self.register_buffer("anchor", torch.empty(0), persistent=False)
        self._small_constants: dict[object, Tensor] = {}
        self._stored_as_int32: set[object] = set()
        tables = {node.inputs[0] for node in nodes if isinstance(node.op, Gather)}
        for key, make in stored_operands(self._definition.graph):
            if key not in self._buffer_names:
                self._buffer_names[key] = f"tensor_{len(self._buffer_names)}"
                tensor = torch.from_numpy(np.array(make()))
                if tensor.dtype is torch.float32 and isinstance(key, Value) and key not in tables:
                    # As integers, since `.half()` would ruin such constants as RoPE's frequencies.
                    self._stored_as_int32.add(key)
                    tensor = tensor.view(torch.int32)
                self.register_buffer(self._buffer_names[key], tensor)

    def _bind(self, shapes: Shapes) -> tuple[Graph, WeightKeys]:
        try:
            graph = self._definition.graph.bind_sizes(self._definition.sizes_for(shapes))
        except ValueError as error:
            raise arguments.signature_error(ValueError, error, self._definition) from None
        return graph, find_weights(graph)

    def _apply(self, *given: Any, **named: Any) -> Any:
        self._replays.clear()  # they hold the old tensors' addresses
        return super()._apply(*given, **named)  # type: ignore[no-untyped-call]

    def _stored_tensor(self, key: object) -> Tensor:
        tensor = self.get_buffer(self._buffer_names[key])
        return tensor.view(torch.float32) if key in self._stored_as_int32 else tensor

    def _input_tensor(self, given: Any, name: str, dtype: str) -> Tensor:
        if not isinstance(given, Tensor):
            given = torch.from_numpy(np.array(arguments.as_array(given, name, dtype)))
        if given.is_floating_point() != (dtype == "float32"):
            cause = f"{name} has dtype {given.dtype}, but needs {dtype}"
            raise arguments.signature_error(TypeError, cause, self._definition)
        wanted: torch.dtype = self.anchor.dtype if dtype == "float32" else getattr(torch, dtype)
        return cast(Tensor, given.to(self.anchor.device, wanted))

    def _run(self, inputs: Sequence[Tensor], shapes: Shapes) -> tuple[list[Tensor], Any]:
        graph, weights = self._bound(shapes)
        runner = TorchInterpreter(self.anchor, self._stored_tensor, weights, self._small_constants)
        return list(map(runner.to_module_dtype, runner.run(graph, inputs))), runner.checks

    def _replay(self, inputs: Sequence[Tensor], shapes: Shapes) -> tuple[list[Tensor], Any]:
        with torch.cuda.device(self.anchor.device), torch.inference_mode(False), torch.no_grad():
            if shapes not in self._replays:
                if len(self._replays) >= _MAX_CACHED_SHAPES:
                    del self._replays[next(iter(self._replays))]
                run = functools.partial(self._run, shapes=shapes)
                self._replays[shapes] = _CudaGraphReplay(run, inputs)
            return self._replays[shapes](inputs)

    def forward(self, /, *given: Any, **named: Any) -> dict[str, Tensor]:
        ordered = arguments.order_arguments(self._definition, given, named)
        pairs = zip(ordered, self._definition.inputs.items(), strict=True)
        inputs = [self._input_tensor(x, name, wanted.dtype) for x, (name, wanted) in pairs]
        shapes = tuple(tuple(x.shape) for x in inputs)
        if self._cuda_graphs and self.anchor.is_cuda:
            outputs, checks = self._replay(inputs, shapes)
        else:
            with torch.no_grad():
                outputs, checks = self._run(inputs, shapes)
                outputs = [y.clone(memory_format=torch.contiguous_format) for y in outputs]
        # The one wait for the device: a bad index there would otherwise end the whole process.
        if checks and (flags := torch.stack([flag for _, _, flag in checks])).any():
            raise LayerError(*checks[int(flags.int().argmax())][:2])
        return dict(zip(self._definition.output_names, outputs, strict=True))


def to_module(program: Program | PathLike, *, cuda_graphs: bool = False) -> nn.Module:
    """Turn an exported program into a `torch.nn.Module`, so that it can run on a GPU.

    The module is for inference. It takes the program's inputs by position or by name, and returns a
    dict of tensors by output name. Sparse layers and sparse attention run on Blockwright's kernels,
    and everything else on PyTorch's.

    Weights and embedding tables are unpacked to float32, and then follow `.cuda()`, `.half()` and
    the like. Other constants stay float32. A layer that was exported with int8 activations has the
    same weights here, but does not round its inputs.

    A call raises `bw.runtime.LayerError` if an index is out of range or an integer is divided by
    zero. Checking for that costs one wait for the device, at the end of the call.

    Args:
        program: The path of a `.bwx` file, or a loaded `bw.runtime.Program`.
        cuda_graphs: On a GPU, capture a CUDA graph for each new set of input shapes, and replay it
            afterwards. The last 64 are kept. Such a module serves one thread at a time.

    Returns:
        The module, on the CPU and in float32.

    Raises:
        FormatError: If the file is damaged, or is not a program.
        OSError: If the file cannot be read.
        ValueError: If the program computes a weight where it should store it, or if `cuda_graphs`
            is set and the program has a branch or a loop.
    """
    return ProgramModule(program if isinstance(program, Program) else load(program), cuda_graphs)
