"""From a graph on padded sequences to one that computes only their tokens, laid end to end.

A *token value* has one axis of the padded length, and a batch axis, if any, first. Its unpadded
form has 1 in place of the batch and all the tokens in place of the length, so most operators apply
to it unchanged. Attention and pooling work within each sequence. That is right only because export
has found that padding changes no result.

Every node is built in both forms where it can be, and the outputs keep those that they need. So
masks and position numbers, which are cheap and may be made in any way, stay padded until a token
value uses them. The result of a layer has no padded form.
"""

from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from blockwright.cpu.common.sequences import SequenceRecord
from blockwright.program import operators as ops
from blockwright.program.build.builder import GraphBuilder
from blockwright.program.definition import Definition
from blockwright.program.graph import Graph, Node, Operator, Type, Value
from blockwright.program.notes import MASK
from blockwright.program.operators.products import WeightProduct
from blockwright.program.operators.sequences import PoolSequences, UnpaddedAttention
from blockwright.program.passes.attention import is_key_mask
from blockwright.program.sizes import Shape, names_in, product, size_named
from blockwright.program.uniform import Known, follow, is_neutral, reduces

TOKENS = "all tokens"
"""The name of the new size. No program's text can hold it."""

Table = TypeVar("Table")


class TokenTables(NamedTuple, Generic[Table]):
    """The inputs that follow the program's own, which stay padded. All are int64."""

    sequences: Table
    """A `SequenceRecord` for each row of the batch."""
    rows: Table
    """For each token, the row that it comes from."""
    positions: Table
    """For each token, its position in that row."""
    places: Table
    """For each token, its index in the padded batch when that is flattened."""


@dataclass(frozen=True)
class UnpaddedGraph:
    graph: Graph
    batch: str
    length: str
    """The names of the padded inputs' sizes."""
    is_per_token: tuple[bool, ...]
    """Which outputs are unpadded, as [1, tokens, ...]. The others have a row for each sequence."""
    can_give_padding: bool
    """Whether padding that is given as tokens gets the results that the padded graph gives it."""
    needs_exact_length: bool
    """Whether a longer padded length than is needed could change a result, or cost much."""


@dataclass(frozen=True)
class _Forms:
    """What is known of one of the old graph's values."""

    shape: Shape
    padded: Value | None
    unpadded: Value | None = None
    unmasked: Known = None
    """Its every element, when the attention mask is all ones."""
    at_padding: Known = None
    """Its every element at a padded position."""


class _Unpadder:
    def __init__(self, definition: Definition) -> None:
        self.batch, self.length = definition.inputs[MASK].shape[:2]
        self.tokens, self.b = size_named(TOKENS), GraphBuilder()
        shapes = (self.batch, 3), *[(self.tokens,)] * 3
        self.tables = TokenTables(*(Value(Type("int64", shape)) for shape in shapes))
        self.can_give_padding = True
        self._names = {name for value in definition.graph.inputs for name in _names(value.shape)}

    def has_length(self, shape: Shape) -> bool:
        return str(self.length) in _names(shape)

    def token_axis(self, shape: Shape) -> int | None:
        """None unless it is a token value. Its first axis may also hold all rows' tokens."""
        own = {str(self.batch), str(self.length)}
        varying = {axis: size for axis, size in enumerate(shape) if names_in(size) & own}
        if varying == {0: self.batch * self.length}:
            return 0
        if varying.get(0) == self.batch:
            del varying[0]
        return next(iter(varying)) if list(varying.values()) == [self.length] else None

    def _unpad_sizes(self, op: Operator) -> Operator:
        sizes: dict[str, Any] = {name: size_named(name) for name in self._names}
        sizes[str(self.batch)], sizes[str(self.length)] = 1, self.tokens
        return op.bind_sizes(sizes)

    def _look_up(self, table: Value, indices: Value) -> Value:
        return self.b.add(ops.Gather(), table, indices, None)

    def _sequence_field(self, name: str) -> Value:
        column = self.b.slice(self.tables.sequences, 1, SequenceRecord._fields.index(name), 1)
        return self.b.reshape(column, (self.batch,))

    def _by_token(self, value: Value, axis: int) -> Value:
        """From the unpadded form of a value with a batch axis to [tokens, its other axes]."""
        moved = self.b.move_axis(value, axis, 1)
        return self.b.reshape(moved, moved.shape[1:])

    def _remove_padding(self, padded: Value) -> Value | None:
        b, shape = self.b, padded.shape
        if (axis := self.token_axis(shape)) is None:
            return None
        if shape[0] == self.batch:
            moved = b.move_axis(padded, axis, 1)
            table = b.reshape(moved, (self.batch * self.length, *moved.shape[2:]))
            rows = self._look_up(table, self.tables.places)
            return b.move_axis(b.reshape(rows, (1, *rows.shape)), 1, axis)
        indices = self.tables.positions if shape[axis] == self.length else self.tables.places
        return b.move_axis(self._look_up(b.move_axis(padded, axis, 0), indices), 0, axis)

    def describe(self, padded: Value) -> _Forms:
        number = None if padded.shape else padded.array
        return _Forms(padded.shape, padded, self._remove_padding(padded), number, number)

    def _broadcast_operand(self, operand: _Forms, axis_from_end: int) -> Value | None:
        """An operand as it broadcasts against a token value whose tokens are on this axis."""
        shape = operand.shape
        if self.has_length(shape):
            is_aligned = self.token_axis(shape) == len(shape) + axis_from_end
            return operand.unpadded if is_aligned else None
        if str(self.batch) not in _names(shape):
            return operand.padded
        axis = len(shape) + axis_from_end
        if operand.padded is None or shape[0] != self.batch or axis < 1 or shape[axis] != 1:
            return None
        rows = self._look_up(operand.padded, self.tables.rows)
        swapped = {0: axis, axis: 0}
        return self.b.transpose(rows, [swapped.get(i, i) for i in range(len(shape))])

    def _within_tokens(self, node: Node, operands: list[Any]) -> Value | None:
        """The unpadded result, if each token's part of it comes from that token alone."""
        op, shape = node.op, node.outputs[0].shape
        if (axis := self.token_axis(shape)) is None:
            return None
        given = [x for x in operands if x]
        if isinstance(op, ops.Gather):
            if _names(operands[0].shape) or not operands[1].unpadded:
                return None
            table, _, *others = (x and x.padded for x in operands)
            return table and self.b.add(op, table, operands[1].unpadded, *others)
        if isinstance(op, ops.Reshape | ops.Transpose):
            (first,) = given
            old = self.token_axis(first.shape)
            if old is None or not first.unpadded:
                return None
            is_kept = product(first.shape[old + 1 :]) == product(shape[axis + 1 :])
            if isinstance(op, ops.Reshape) and not is_kept:
                return None
            return self.b.add(self._unpad_sizes(op), first.unpadded)
        if isinstance(op, ops.Slice | ops.Concat):
            if _names((*(x.shape[op.axis] for x in given), *op.attributes.values())):
                return None
        elif isinstance(op, ops.Linear | ops.CumSum) or reduces(op):
            if any(_names(x.shape[-1:]) for x in given):
                return None
        elif not isinstance(op, ops.Elementwise | ops.Fused | ops.Expand):
            return None
        new = [x and self._broadcast_operand(x, axis - len(shape)) for x in operands]
        if any(x and not value for x, value in zip(operands, new, strict=True)):
            return None
        return self.b.add(self._unpad_sizes(op), *new)

    def _attend(self, node: Node, operands: list[Any]) -> _Forms:
        op, shape, (q, k, v, mask, slopes, *bias) = node.op, node.outputs[0].shape, operands
        assert isinstance(op, ops.Attention)
        if bias:
            return _Forms(shape, None)
        holds_queries = self.has_length(q.shape)
        tokens = [q, k, v][not holds_queries :]
        are_tokens = all(x.unpadded and x.shape[::2] == (self.batch, self.length) for x in tokens)
        others = [x for x in (mask, slopes, None if holds_queries else q) if x]
        if not are_tokens or not all(x.padded for x in others) or op.q_offset or op.kv_offset:
            return _Forms(shape, None)
        if mask and _hides_only_padding(mask) and not op.causal:
            mask = None
        else:
            self.can_give_padding = False
        new = q.unpadded if holds_queries else q.padded, k.unpadded, v.unpadded
        extras = mask and mask.padded, slopes and slopes.padded, self.tables.sequences
        out = self.b.add(UnpaddedAttention(op, self.length, holds_queries), *new, *extras)
        return _Forms(shape, None, out) if holds_queries else _Forms(shape, out)

    def _across_tokens(self, node: Node, operands: list[Any]) -> Value | None:
        """The padded result, if it pools each sequence's tokens or picks among them."""
        op, b, x = node.op, self.b, operands[0] if operands else None
        if x is None or x.unpadded is None or (axis := self.token_axis(x.shape)) is None:
            return None
        shape, has_rows = node.outputs[0].shape, x.shape[0] == self.batch
        if isinstance(op, ops.Reduce) and has_rows and axis == len(shape) - 1:
            if is_neutral(op.function, x.at_padding) and x.unpadded.dtype == "float32":
                tokens = self._by_token(x.unpadded, axis)
                return b.reshape(
                    b.add(PoolSequences(op.function), tokens, self.tables.sequences), shape
                )
        elif x.padded is not None:
            return None
        elif has_rows and op == ops.Slice(axis, 0, 1):
            firsts = self._look_up(self._by_token(x.unpadded, axis), self._sequence_field("first"))
            return b.reshape(firsts, shape)
        elif op == ops.Gather() and x.shape[0] == self.batch * self.length and operands[1].padded:
            place, length = b.cast(operands[1].padded, "int64"), b.as_value(self.length)
            row = b.apply("floor_div", place, length)
            position = b.apply("sub", place, b.apply("mul", row, length))
            token = b.apply("add", self._look_up(self._sequence_field("first"), row), position)
            # Padding was not computed. Asking for it fails, and the padded graph takes over.
            is_real = b.apply("less", position, self._look_up(self._sequence_field("real"), row))
            return self._look_up(x.unpadded, b.apply("where", is_real, token, -1))
        return None

    def visit(self, node: Node, operands: list[Any]) -> Any:
        op, shape, given = node.op, node.outputs[0].shape, [x for x in operands if x]
        self.b.layer = node.layer or self.b.layer
        on_tokens = any(self.has_length(x.shape) for x in given)
        if isinstance(op, ops.Attention) and on_tokens:
            statistics = [_Forms(value.shape, None) for value in node.outputs[1:]]
            return self._attend(node, operands), *statistics
        if (
            isinstance(op, ops.Fused)
            and reduces(op)
            and any(self.has_length(x.shape[-1:]) for x in given)
        ):
            return op.body.evaluate(operands, self.visit, self.describe)
        if pooled := self._across_tokens(node, operands):
            return self.describe(pooled)
        unpadded = self._within_tokens(node, operands)
        at_padding = follow(op, [x and x.at_padding for x in operands]) if unpadded else None
        is_layer = isinstance(op, WeightProduct | ops.MatMul | ops.Cond | ops.While | ops.Scan)
        if (is_layer and on_tokens) or not all(x.padded for x in given):
            return tuple(_Forms(y.shape, None, unpadded, None, at_padding) for y in node.outputs)
        first, *others = self.b.add_all(op, *(x and x.padded for x in operands))
        unmasked = follow(op, [x and x.unmasked for x in operands])
        if isinstance(op, ops.Gather) and operands[2] is None:
            unmasked = operands[0].unmasked
        unpadded = unpadded or self._remove_padding(first)
        return _Forms(shape, first, unpadded, unmasked, at_padding), *map(self.describe, others)

    def depends_on_length(self, node: Node) -> bool:
        """Whether the padded length is used as a number, is reduced over, or is squared."""
        op, shapes = node.op, [value.shape for value in node.inputs if value]
        if isinstance(op, ops.SizeOf):
            return self.has_length((op.size,))
        has_square = any(sum(self.has_length((size,)) for size in shape) > 1 for shape in shapes)
        return has_square or (reduces(op) and any(map(self.has_length, shapes)))


def _names(shape: Shape) -> set[str]:
    return set[str]().union(*map(names_in, shape))


def _hides_only_padding(mask: _Forms) -> bool:
    """Whether it hides nothing from a sequence that is alone, and is the same for every query."""
    assert mask.padded is not None
    is_open = mask.unmasked is not None and mask.unmasked == (mask.padded.dtype == "bool")
    return bool(is_open) and is_key_mask(mask.padded)


def unpad(definition: Definition) -> UnpaddedGraph | None:
    """None unless the padding is known to be hidden, and all the layers can do without it."""
    if definition.notes.padding.get(MASK) != 0 or definition.conditions:
        return None
    try:
        return _unpad(definition)
    except ValueError:  # a shape rule refuses a new node, as when it would have too many axes
        return None


def _unpad(definition: Definition) -> UnpaddedGraph | None:
    old, unpadder = definition.graph, _Unpadder(definition)
    is_named = str(unpadder.length) in definition.ranges and unpadder.length != unpadder.batch
    are_as_noted = all(
        unpadder.token_axis(given.shape) == 1
        if name in definition.notes.padding
        else not unpadder.has_length(given.shape)
        for name, given in definition.inputs.items()
    )
    if not (is_named and are_as_noted and definition.inputs[MASK].rank == 2):
        return None
    inputs = list(map(unpadder.describe, old.inputs))
    for number, (name, given) in enumerate(definition.inputs.items()):
        if (fill := definition.notes.padding.get(name)) is not None:
            unmasked = np.ones((), given.dtype) if name == MASK else None
            at_padding = np.array(fill).astype(given.dtype)
            inputs[number] = replace(inputs[number], unmasked=unmasked, at_padding=at_padding)
    results: tuple[_Forms, ...] = old.evaluate(inputs, unpadder.visit, unpadder.describe)
    are_tokens = tuple(unpadder.has_length(result.shape) for result in results)
    outputs = [
        result.padded
        if not is_tokens
        else result.unpadded
        if unpadder.token_axis(result.shape) == 1
        else None
        for result, is_tokens in zip(results, are_tokens, strict=True)
    ]
    if not all(outputs):
        return None
    graph = Graph((*old.inputs, *unpadder.tables), tuple(filter(None, outputs)))
    sizes = str(unpadder.batch), str(unpadder.length)
    needs_exact_length = any(map(unpadder.depends_on_length, graph.nodes))
    return UnpaddedGraph(graph, *sizes, are_tokens, unpadder.can_give_padding, needs_exact_length)
