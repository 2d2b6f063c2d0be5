"""Running a graph with each operator's NumPy reference: the oracle for the native runtime."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blockwright.core.errors import LayerError
from blockwright.program.graph import Graph, Node, as_tuple

Result = np.ndarray | LayerError
Observer = Callable[[Node, tuple[Result, ...]], object]


def run(
    graph: Graph, inputs: Sequence[np.ndarray], observe: Observer | None = None
) -> tuple[Result, ...]:
    """The outputs of a graph whose sizes are known. One that depends on a failure is that error."""

    def run_node(node: Node, operands: list[Any]) -> tuple[Result, ...]:
        failure = next((arg for arg in operands if isinstance(arg, LayerError)), None)
        try:
            results = () if failure else as_tuple(node.op.reference(*operands))
        except LayerError as error:
            failure = error if error.layer else LayerError(node.layer, error.cause)
        except ValueError as error:
            failure = LayerError(node.layer, str(error))
        results = (failure,) * len(node.outputs) if failure else results
        if observe is not None:
            observe(node, results)
        return results

    return graph.evaluate(inputs, run_node, lambda value: value.array)


def run_body(graph: Graph, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Raises the first failure."""
    results = run(graph, inputs)
    for result in results:
        if isinstance(result, LayerError):
            raise result
    return results  # type: ignore[return-value]
