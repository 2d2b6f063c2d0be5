"""A chain of elementwise functions and reductions that runs as one kernel."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from blockwright.cpu.fused.rows import Instruction, NumberLiteral
from blockwright.program import interpreter
from blockwright.program.graph import VALUE_TYPES, Graph, Node, Operator, Type, Value, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import SCALARS, Region
from blockwright.program.operators.control import check_arguments
from blockwright.program.operators.elementwise import Elementwise
from blockwright.program.operators.reductions import Reduce
from blockwright.program.sizes import broadcast, may_match

MAX_FUSED = 64
"""The most nodes, and the most operands. It bounds the time that a kernel takes to compile."""


@dataclass(frozen=True)
class Fused(Operator):
    """The operands broadcast together, and each row of theirs gives a row, or one number."""

    name = "fused"
    body: Graph

    def infer(self, *operands: Type) -> Type:
        body = self.body
        check_arguments(body, operands)
        require(len(body.outputs) == 1 and body.nodes, "the body must compute one result")
        require(max(len(body.nodes), len(operands)) <= MAX_FUSED, f"the limit is {MAX_FUSED} nodes")
        fusable = all(isinstance(node.op, Elementwise | Reduce) for node in body.nodes)
        require(fusable, "it cannot fuse")
        holds_tensor = any(value.array is not None and value.shape for value in body.users)
        require(not holds_tensor, "it holds a tensor")
        require(all(value in body.users for value in body.inputs), "an operand is not used")
        require(all(operand.dtype in VALUE_TYPES for operand in operands), "it cannot take weights")
        result, shape = body.outputs[0].type, broadcast(*(operand.shape for operand in operands))
        require(may_match(shape[:-1], result.shape[:-1]), "the result must have the operands' rows")
        return result

    def reference(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return interpreter.run_body(self.body, operands)

    def lower(self, lowering: Lowering, result: Type, *operands: Region) -> Region:
        if computed := lowering.handed_over.pop(lowering.node, None):
            return computed
        return lowering.fuse(self.instructions(), operands, lowering.empty(result))

    def instructions(self) -> tuple[Instruction, ...]:
        operands, instructions = self.body.inputs, list[Instruction]()

        def append(instruction: Instruction) -> int:
            instructions.append(instruction)
            return len(operands) + len(instructions) - 1

        def add_node(node: Node, slots: list[Any]) -> int:
            assert isinstance(node.op, Elementwise | Reduce)
            return append(node.op.instruction(node.result, tuple(slots)))

        def add_constant(value: Value) -> int:
            assert value.array is not None
            text = repr(value.array.item() * 1)  # a bool becomes 0 or 1
            return append(Instruction(NumberLiteral(text), SCALARS[value.dtype]))

        self.body.evaluate(range(len(operands)), add_node, add_constant)
        return tuple(instructions)
