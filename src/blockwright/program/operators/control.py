"""Branches and loops. A failure in a body fails all of the operator's results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blockwright.jit import streams
from blockwright.jit.call import Argument, Call
from blockwright.program import interpreter
from blockwright.program.graph import VALUE_TYPES, Graph, Operator, Type, Value, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.lower.steps import Step
from blockwright.program.sizes import may_match

_FLAG = Type("bool", ())


def _check_types(values: Sequence[Value], types: Sequence[Type], message: str) -> None:
    require(len(values) == len(types), message)
    for value, other in zip(values, types, strict=True):
        require(value.dtype == other.dtype and may_match(value.shape, other.shape), message)


def check_arguments(body: Graph, operands: Sequence[Type]) -> None:
    _check_types(body.inputs, operands, "a body's inputs differ from the operands")


def _result_types(body: Graph) -> tuple[Type, ...]:
    require(body.outputs, "a body gives no result")
    require(all(value.dtype in VALUE_TYPES for value in body.outputs), "a body gives a weight")
    return tuple(value.type for value in body.outputs)


def check_results(step: Graph, carried: Sequence[Type]) -> tuple[Type, ...]:
    """The types of all that a step gives, of which the first are carried."""
    results = _result_types(step)
    _check_types(
        step.outputs[: len(carried)], carried, "a step must keep the types of what it carries"
    )
    return results


class _BodyLowering:
    """Lowers the streams of one operator, and then the step that runs them."""

    def __init__(self, lowering: Lowering, regions: Sequence[Region]) -> None:
        self._lowering, self._regions = lowering, regions
        self._streams: list[list[Step]] = []

    def add(self, body: Graph, inputs: Sequence[Region], targets: Sequence[Region]) -> None:
        lowering, overwritten = self._lowering, {region.buffer for region in targets}
        with lowering.stream() as steps:
            results = lowering.lower_graph(body, inputs)
            # A loop may hand one carried value to another, which is about to change.
            moves = [
                (lowering.clone(source) if source.buffer in overwritten else source, target)
                for source, target in zip(results, targets, strict=True)
                if source != target
            ]
            for source, target in moves:
                lowering.copy(source, target)
        self._streams.append(steps)

    def finish(
        self, kernel: streams.Branch | streams.WhileLoop, flag: Region, writes: Sequence[Region]
    ) -> None:
        lowering, cost = self._lowering, sum(step.cost for steps in self._streams for step in steps)
        arguments = streams.StreamArguments[Argument](streams.REQUEST, streams.STEP, flag)
        call = Call(lowering.machine.load_kernel(kernel), arguments)
        lowering.add_step(call, writes, cost, reads=self._regions).streams = self._streams


@dataclass(frozen=True)
class Cond(Operator):
    name = "cond"
    then: Graph
    otherwise: Graph

    def infer(self, flag: Type, *operands: Type) -> tuple[Type, ...]:
        require(flag == _FLAG, "the condition must be one bool")
        check_arguments(self.then, operands)
        check_arguments(self.otherwise, operands)
        results = _result_types(self.then)
        _check_types(self.otherwise.outputs, results, "the branches' results differ")
        return results

    def reference(self, flag: np.ndarray, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return interpreter.run_body(self.then if flag else self.otherwise, operands)

    def lower(
        self, lowering: Lowering, result: tuple[Type, ...], flag: Region, *operands: Region
    ) -> tuple[Region, ...]:
        results = tuple(map(lowering.empty, result))
        bodies = _BodyLowering(lowering, [*operands, *results])
        bodies.add(self.then, operands, results)
        bodies.add(self.otherwise, operands, results)
        bodies.finish(streams.Branch(), flag, results)
        return results


@dataclass(frozen=True)
class While(Operator):
    """`step` gives new values for the first operands, for as long as `test` holds."""

    name = "while"
    test: Graph
    step: Graph

    def infer(self, *operands: Type) -> tuple[Type, ...]:
        check_arguments(self.test, operands)
        check_arguments(self.step, operands)
        require(_result_types(self.test) == (_FLAG,), "the test must give one bool")
        carried = operands[: len(self.step.outputs)]
        require(len(check_results(self.step, carried)) == len(carried), "a step gives too much")
        return carried

    def reference(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        count = len(self.step.outputs)
        while interpreter.run_body(self.test, operands)[0]:
            operands = interpreter.run_body(self.step, operands) + operands[count:]
        return operands[:count]

    def lower(
        self, lowering: Lowering, result: tuple[Type, ...], *operands: Region
    ) -> tuple[Region, ...]:
        carried = tuple(map(lowering.clone, operands[: len(result)]))
        self.run_in_place(lowering, carried, operands[len(result) :])
        return carried

    def run_in_place(
        self, lowering: Lowering, carried: Sequence[Region], others: Sequence[Region]
    ) -> None:
        inputs, flag = [*carried, *others], lowering.empty(_FLAG)
        bodies = _BodyLowering(lowering, [*inputs, flag])
        bodies.add(self.test, inputs, [flag])
        bodies.add(self.step, inputs, carried)
        bodies.finish(streams.WhileLoop(), flag, carried)
