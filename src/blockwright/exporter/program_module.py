"""A program as a `torch.nn.Module` over Blockwright's operators, so that it can run on a GPU."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from blockwright.core.errors import LayerError
from blockwright.exporter.in_torch import (
    Check,
    Observer,
    TorchInterpreter,
    WeightKeys,
    check_operators,
    find_weights,
    stored_operands,
)
from blockwright.interop.compat import check_overridable
from blockwright.program.definition import Definition
from blockwright.program.graph import Graph, Node, Value
from blockwright.program.operators import Cond, Custom, Gather, While
from blockwright.runtime import arguments

_MAX_CACHED_SHAPES = 64
# A graph keeps its inputs and outputs for good, and a request this large gains nothing from one.
_MAX_GRAPH_BYTES = 16 << 20

Shapes = tuple[tuple[int, ...], ...]
_Outcome = tuple[list[Tensor], list[tuple[Check, frozenset[int]]]]
"""The outputs, and each check with the numbers of the outputs that it would spoil."""


def has_control_flow(definition: Definition) -> bool:
    return any(isinstance(node.op, Cond | While | Custom) for node in definition.graph.all_nodes())


def _find_dependent_outputs(graph: Graph) -> dict[Node, frozenset[int]]:
    by_value: dict[Value | None, frozenset[int]] = defaultdict(frozenset)
    for number, value in enumerate(graph.outputs):
        by_value[value] |= {number}
    by_node = {}
    for node in reversed(graph.nodes):
        by_node[node] = frozenset[int]().union(*(by_value[value] for value in node.outputs))
        for operand in node.inputs:
            by_value[operand] |= by_node[node]
    return by_node


class _CudaGraphReplay:
    """A CUDA graph for one set of shapes, with the tensors that it reads and writes.

    It shares memory with the graph of a `sibling`, so they must never run at once.
    """

    def __init__(
        self, run: Callable[..., _Outcome], inputs: Sequence[Tensor], sibling: Self | None
    ) -> None:
        self._inputs = [x.clone() for x in inputs]
        self._graph: torch.cuda.CUDAGraph = torch.cuda.CUDAGraph()
        self._stream: torch.cuda.Stream = sibling._stream if sibling else torch.cuda.Stream()
        # Libraries set up a stream when they first meet it, which a capture may not do.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run(self._inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        pool = sibling._graph.pool() if sibling else None
        with torch.cuda.graph(self._graph, pool, self._stream, capture_error_mode="thread_local"):
            self._outputs, self._checks = run(self._inputs)

    def __call__(self, inputs: Sequence[Tensor]) -> _Outcome:
        for captured, given in zip(self._inputs, inputs, strict=True):
            captured.copy_(given)
        self._graph.replay()
        return _copy_all(self._outputs), self._checks


def _copy_all(outputs: Sequence[Tensor]) -> list[Tensor]:
    return [output.clone(memory_format=torch.contiguous_format) for output in outputs]


class ProgramModule(nn.Module):
    """For inference. It takes tensors by position or name, and gives a dict of them."""

    anchor: Tensor

    def __init__(self, definition: Definition, cuda_graphs: bool) -> None:
        check_overridable()
        super().__init__()
        self._definition, self._buffer_names = definition, dict[object, str]()
        nodes = self._definition.graph.all_nodes()
        check_operators(nodes)
        if cuda_graphs and has_control_flow(definition):
            raise ValueError("a program with a branch or a loop cannot be replayed as a CUDA graph")
        self.cuda_graphs = cuda_graphs
        self._replays: dict[Shapes, _CudaGraphReplay | None] = {}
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

    def _bind(self, shapes: Shapes) -> tuple[Graph, WeightKeys, dict[Node, frozenset[int]]]:
        try:
            graph = self._definition.graph.bind_sizes(self._definition.sizes_for(shapes))
        except ValueError as error:
            raise arguments.signature_error(ValueError, error, self._definition) from None
        return graph, find_weights(graph), _find_dependent_outputs(graph)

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

    def _run(
        self, inputs: Sequence[Tensor], shapes: Shapes, observe: Observer | None = None
    ) -> _Outcome:
        graph, weights, dependents = self._bound(shapes)
        stored = self._stored_tensor, weights, self._small_constants
        runner = TorchInterpreter(self.anchor, *stored, observe)
        outputs = list(map(runner.to_module_dtype, runner.run(graph, inputs)))
        return outputs, [(check, dependents[check.root]) for check in runner.checks]

    def _find_replay(self, inputs: Sequence[Tensor], shapes: Shapes) -> _CudaGraphReplay | None:
        """None the first time: a capture takes several runs' time, and many shapes never recur."""
        replay = None
        if shapes in self._replays and (replay := self._replays.pop(shapes)) is None:
            sibling = next(filter(None, self._replays.values()), None)
            graph, run = self._bound(shapes)[0], functools.partial(self._run, shapes=shapes)
            if sum(value.type.nbytes for value in graph.inputs + graph.outputs) <= _MAX_GRAPH_BYTES:
                with suppress(torch.OutOfMemoryError):  # running it without a graph takes less
                    replay = _CudaGraphReplay(run, inputs, sibling)
        self._replays[shapes] = replay
        if len(self._replays) > _MAX_CACHED_SHAPES:
            del self._replays[next(iter(self._replays))]
        return replay

    def run_request(
        self, given: Sequence[Any], observe: Observer | None = None
    ) -> list[Tensor | LayerError]:
        """A tensor or an error for each output. A layer fails only those that depend on it."""
        pairs = zip(given, self._definition.inputs.items(), strict=True)
        inputs = [self._input_tensor(x, name, wanted.dtype) for x, (name, wanted) in pairs]
        shapes = tuple(tuple(x.shape) for x in inputs)
        uses_graphs = self.cuda_graphs and self.anchor.is_cuda and observe is None
        with (
            torch.cuda.device(self.anchor.get_device()),
            torch.inference_mode(False) if uses_graphs else nullcontext(),
            torch.no_grad(),
        ):
            if uses_graphs and (replay := self._find_replay(inputs, shapes)):
                outputs, checks = replay(inputs)
            else:
                outputs, checks = self._run(inputs, shapes, observe)
                outputs = _copy_all(outputs)
        results: list[Tensor | LayerError] = list(outputs)
        # The one wait for the device: a bad index there would otherwise end the whole process.
        verdicts = torch.stack([check.verdict for check, _ in checks]).tolist() if checks else []
        for (check, spoilt), (has_failed, number) in reversed(
            [*zip(checks, verdicts, strict=True)]
        ):
            for output in spoilt if has_failed else ():
                results[output] = LayerError(check.layer, check.explain(number))
        return results

    def forward(self, /, *given: Any, **named: Any) -> dict[str, Tensor]:
        results = self.run_request(arguments.order_arguments(self._definition, given, named))
        for result in results:
            if isinstance(result, LayerError):
                raise result
        return dict(zip(self._definition.output_names, cast(list[Tensor], results), strict=True))
