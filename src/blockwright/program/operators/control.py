"""Branches and loops. A failure in a body fails all of the operator's results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blockwright.jit import streams
from blockwright.program import interpreter
from blockwright.program.graph import VALUE_TYPES, Graph, Operator, Type, Value, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Buffer, Region
from blockwright.program.lower.steps import Own, Step
from blockwright.program.sizes import may_match

_FLAG = Type("bool", ())


def _check_alike(values: Sequence[Value], types: Sequence[Type], complaint: str) -> None:
    require(len(values) == len(types), complaint)
    for value, other in zip(values, types, strict=True):
        require(value.dtype == other.dtype and may_match(value.shape, other.shape), complaint)


def check_arguments(body: Graph, operands: Sequence[Type]) -> None:
    _check_alike(body.inputs, operands, "a body's inputs differ from the operands")


def _results(body: Graph) -> tuple[Type, ...]:
    require(body.outputs, "a body gives no result")
    require(all(own.dtype in VALUE_TYPES for own in body.outputs), "a body gives a weight")
    return tuple(own.type for own in body.outputs)


class _Bodies:
    """Lowers the streams of one operator, and then the step that runs them."""

    def __init__(self, plan: Lowering, regions: Sequence[Region]) -> None:
        self._plan, self._regions = plan, regions
        self._writers: dict[Buffer, list[Step]] = {
            own.buffer: own.buffer.writers for own in regions
        }
        self._streams: list[list[Step]] = []

    def add(self, body: Graph, inputs: Sequence[Region], targets: Sequence[Region]) -> None:
        plan, overwritten = self._plan, {own.buffer for own in targets}
        # A body's steps wait for nothing outside it: the whole operator does.
        for region in self._regions:
            region.buffer.writers = []
        with plan.stream() as steps:
            results = plan.graph(body, inputs)
            # A loop may hand one carried value to another, which is about to change.
            moves = [
                (plan.copied(own) if own.buffer in overwritten else own, to)
                for own, to in zip(results, targets, strict=True)
                if own != to
            ]
            for own, to in moves:
                plan.copy(own, to)
        self._streams.append(steps)

    def finish(
        self, code: streams.Branch | streams.Loop, flag: Region, writes: Sequence[Region]
    ) -> None:
        for buffer, writers in self._writers.items():
            buffer.writers = writers
        plan, cost = self._plan, sum(step.cost for steps in self._streams for step in steps)
        words = streams.Streams[Own | Region](Own.REQUEST, Own.STEP, flag)
        step = plan.call(plan.header(code), words, writes, cost, reads=self._regions)
        step.streams = self._streams


@dataclass(frozen=True)
class Cond(Operator):
    name = "cond"
    then: Graph
    otherwise: Graph

    def infer(self, flag: Type, *operands: Type) -> tuple[Type, ...]:
        require(flag == _FLAG, "the condition must be one bool")
        check_arguments(self.then, operands)
        check_arguments(self.otherwise, operands)
        _check_alike(self.otherwise.outputs, _results(self.then), "the branches' results differ")
        return _results(self.then)

    def reference(self, flag: np.ndarray, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return interpreter.run_body(self.then if flag else self.otherwise, operands)

    def lower(
        self, plan: Lowering, result: tuple[Type, ...], flag: Region, *operands: Region
    ) -> tuple[Region, ...]:
        results = tuple(map(plan.empty, result))
        bodies = _Bodies(plan, [*operands, *results])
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
        require(_results(self.test) == (_FLAG,), "the test must give one bool")
        carried = operands[: len(_results(self.step))]
        _check_alike(self.step.outputs, carried, "a step must keep the types of what it carries")
        return carried

    def reference(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        count = len(self.step.outputs)
        while interpreter.run_body(self.test, operands)[0]:
            operands = interpreter.run_body(self.step, operands) + operands[count:]
        return operands[:count]

    def lower(
        self, plan: Lowering, result: tuple[Type, ...], *operands: Region
    ) -> tuple[Region, ...]:
        carried, flag = tuple(map(plan.copied, operands[: len(result)])), plan.empty(_FLAG)
        inputs = carried + operands[len(result) :]
        bodies = _Bodies(plan, [*inputs, flag])
        bodies.add(self.test, inputs, [flag])
        bodies.add(self.step, inputs, carried)
        bodies.finish(streams.Loop(), flag, carried)
        return carried
