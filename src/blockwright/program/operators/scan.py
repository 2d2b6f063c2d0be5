"""A loop along the first axis, as a recurrent layer makes. It is lowered as a `while`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from blockwright.program import interpreter
from blockwright.program.graph import NUMBERS, Graph, Node, Operator, Type, Value, constant, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.operators.control import While, check_arguments, check_results
from blockwright.program.operators.elementwise import Elementwise
from blockwright.program.operators.gather import Gather
from blockwright.program.operators.scatter import Scatter
from blockwright.program.sizes import may_equal


class _WriteRow(Scatter):
    """It changes its operand, so no file may hold it."""

    def lower(
        self, lowering: Lowering, result: Type, table: Region, indices: Region, updates: Region
    ) -> Region:
        return self.update(lowering, table, indices, updates)


def _apply(op: Operator, *operands: Value | None, layer: str = "") -> Value:
    return Node(op, operands, layer).outputs[0]


@dataclass(frozen=True)
class Scan(Operator):
    """The operands are `carried` states, `scanned` sequences, and then anything else.

    `step` takes the same, but with one row of each sequence. It gives the new states, and then a
    row of each further result. The results are the last states, and those rows stacked.
    """

    name = "scan"
    carried: int
    scanned: int
    step: Graph

    def _split(self, operands: Any) -> tuple[Any, Any, Any]:
        end = self.carried + self.scanned
        return operands[: self.carried], operands[self.carried : end], operands[end:]

    def infer(self, *operands: Type) -> tuple[Type, ...]:
        fits = 0 <= self.carried < self.carried + self.scanned <= len(operands)
        require(fits, "it needs its states, and at least one sequence")
        states, sequences, others = self._split(operands)
        require(all(sequence.rank for sequence in sequences), "a sequence has no axis")
        length = sequences[0].shape[0]
        require(all(may_equal(x.shape[0], length) for x in sequences), "the lengths differ")
        rows = (sequence.with_shape(sequence.shape[1:]) for sequence in sequences)
        check_arguments(self.step, [*states, *rows, *others])
        results = check_results(self.step, states)[self.carried :]
        require(all(row.dtype in NUMBERS for row in results), "it can stack only numbers")
        return *states, *(row.with_shape((length, *row.shape)) for row in results)

    def reference(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        states, sequences, others = self._split(operands)
        types = (value.type for value in self.step.outputs[self.carried :])
        stacks = [np.empty((len(sequences[0]), *row.dims), row.dtype) for row in types]
        for time in range(len(sequences[0])):
            rows = (sequence[time, ...] for sequence in sequences)
            results = interpreter.run_body(self.step, (*states, *rows, *others))
            states = results[: self.carried]
            for stack, row in zip(stacks, results[self.carried :], strict=True):
                stack[time] = row
        return *states, *stacks

    def _as_loop(self, result: tuple[Type, ...], operands: list[Region], layer: str) -> While:
        """It carries a counter and then the results."""
        counter, *results = (Value(value_type) for value_type in (Type("int64", ()), *result))
        given = [Value(Type(x.dtype, x.shape)) for x in operands[self.carried :]]
        inputs, sequences = (counter, *results, *given), given[: self.scanned]
        rows = (_apply(Gather(), sequence, counter, None, layer=layer) for sequence in sequences)
        new = self.step.evaluate(
            [*results[: self.carried], *rows, *given[self.scanned :]],
            lambda node, values: Node(node.op, values, node.layer).outputs,
        )
        pairs = zip(results[self.carried :], new[self.carried :], strict=True)
        stacks = (_apply(_WriteRow(), stack, counter, row, layer=layer) for stack, row in pairs)
        following = _apply(Elementwise("add"), counter, constant(1, "int64"))
        is_left = _apply(Elementwise("less"), counter, constant(sequences[0].shape[0], "int64"))
        step = Graph(inputs, (following, *new[: self.carried], *stacks))
        return While(Graph(inputs, (is_left,)), step)

    def lower(
        self, lowering: Lowering, result: tuple[Type, ...], *operands: Region
    ) -> tuple[Region, ...]:
        states, sequences, others = self._split(operands)
        loop = self._as_loop(result, list(operands), lowering.label.layer)
        carried = (
            lowering.clone(lowering.constant(np.int64(0))),
            *map(lowering.clone, states),
            *map(lowering.empty, result[self.carried :]),
        )
        loop.run_in_place(lowering, carried, (*map(lowering.contiguous, sequences), *others))
        return carried[1:]
