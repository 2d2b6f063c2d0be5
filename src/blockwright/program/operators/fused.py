"""A chain of elementwise functions and reductions that runs as one kernel."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from blockwright.cpu.fused.rows import Instruction, Number
from blockwright.program import interpreter
from blockwright.program.graph import VALUE_TYPES, Graph, Node, Operator, Type, Value, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import SCALARS, Region
from blockwright.program.operators.control import check_arguments
from blockwright.program.operators.elementwise import Elementwise
from blockwright.program.operators.reductions import Reduce
from blockwright.program.sizes import broadcast, may_match

MOST_FUSED = 64
"""Nodes, and operands. It bounds the time that a kernel takes to compile."""


@dataclass(frozen=True)
class Fused(Operator):
    """The operands broadcast together, and each row of theirs gives a row, or one number."""

    name = "fused"
    body: Graph

    def infer(self, *operands: Type) -> Type:
        body = self.body
        check_arguments(body, operands)
        require(len(body.outputs) == 1 and body.nodes, "the body must compute one result")
        require(
            max(len(body.nodes), len(operands)) <= MOST_FUSED, f"the limit is {MOST_FUSED} nodes"
        )
        require(
            all(isinstance(own.op, Elementwise | Reduce) for own in body.nodes), "it cannot fuse"
        )
        require(all(own.array is None or not own.shape for own in body.users), "it holds a tensor")
        require(all(own in body.users for own in body.inputs), "an operand is not used")
        require(all(own.dtype in VALUE_TYPES for own in operands), "it cannot take weights")
        result, whole = body.outputs[0].type, broadcast(*(own.shape for own in operands))
        require(may_match(whole[:-1], result.shape[:-1]), "the result must have the operands' rows")
        return result

    def reference(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return interpreter.run_body(self.body, operands)

    def lower(self, plan: Lowering, result: Type, *operands: Region) -> Region:
        instructions: list[Instruction] = []

        def numbered(instruction: Instruction) -> int:
            instructions.append(instruction)
            return len(operands) + len(instructions) - 1

        def of_node(node: Node, numbers: list[Any]) -> int:
            assert isinstance(node.op, Elementwise | Reduce)
            return numbered(node.op.instruction(node.result, tuple(numbers)))

        def of_constant(value: Value) -> int:
            assert value.array is not None
            text = repr(value.array.item() * 1)  # a bool becomes 0 or 1
            return numbered(Instruction(Number(text), SCALARS[value.dtype]))

        self.body.evaluate(range(len(operands)), of_node, of_constant)
        return plan.rows(tuple(instructions), operands, plan.empty(result))
