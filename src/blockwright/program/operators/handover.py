"""Finding the work after an integer layer that its own kernel can do: a norm, and rounding."""

from collections.abc import Callable
from typing import NamedTuple

from blockwright.cpu.fused.rows import Access, RowChain
from blockwright.cpu.fused.rows_launch import LONG_ROW
from blockwright.cpu.integer.handover import Handover, HandoverArguments
from blockwright.cpu.integer.quantising import rounded_stride
from blockwright.jit.call import Argument
from blockwright.jit.scalars import f32
from blockwright.program.graph import Node, Type, Value
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.operators.fused import Fused
from blockwright.program.operators.reductions import Reduce


class PlannedHandover(NamedTuple):
    handover: Handover = Handover()
    arguments: tuple[Argument, ...] = ()
    writes: tuple[Region, ...] = ()


def _is_norm(node: Node | None, x: Value) -> bool:
    """Whether it makes a row like each of `x`, from that row and stored vectors alone."""
    if node is None or not isinstance(node.op, Fused) or node.result != x.type:
        return False
    body, width = node.op.body, x.type.dims[-1]
    values = [*body.inputs, *(inner.outputs[0] for inner in body.nodes)]
    others = [value for value in node.inputs if value and value is not x]
    return (
        1 < width <= LONG_ROW
        and node.inputs.count(x) == 1
        and any(isinstance(inner.op, Reduce) for inner in body.nodes)
        and all(value.dtype == "float32" for value in values)
        and all(v.array is not None and (v.array.size,) == v.shape[-1:] == (width,) for v in others)
    )


def _factors_of(layer: Node) -> Value | None:
    return layer.inputs[5] if len(layer.inputs) > 5 else None


def _rotation_of(layer: Node) -> int:
    return int(layer.op.attributes["rotation"])


def plan_handover(lowering: Lowering, reads_bytes: Callable[[Node], bool]) -> PlannedHandover:
    """For the node being lowered. The nodes whose work it takes over find that in `handed_over`.

    `reads_bytes` says whether a layer can take its first operand as rounded rows.
    """
    users, results = lowering.graph.users, lowering.node.outputs[0]
    norm = next((user for user in users[results] if _is_norm(user, results)), None)
    x = norm.outputs[0] if norm else results
    readers = [
        user
        for user in users[x]
        if user and reads_bytes(user) and user.inputs[0] is x and user.inputs.count(x) == 1
    ]
    factors = _factors_of(readers[0]) if readers else None
    is_stored = factors is None or factors.array is not None
    rotation = _rotation_of(readers[0]) if readers else 0
    readers = [
        reader
        for reader in readers
        if _factors_of(reader) is factors and _rotation_of(reader) == rotation and is_stored
    ]
    stores_x = len(readers) < len(users[x])

    chain, place, operands, normalised, rounded = None, 0, list[Argument](), None, None
    if norm is not None:
        assert isinstance(norm.op, Fused)
        accesses = (Access(f32, "contiguous"),) * (len(norm.inputs) + 1)
        chain, place = RowChain(accesses, norm.op.instructions()), norm.inputs.index(results)
        operands = [None if v is results else lowering.constant(v.array) for v in norm.inputs if v]
        lowering.handed_over[norm] = lowering.empty(x.type)
        normalised = lowering.handed_over[norm] if stores_x else None
    if readers:
        *_, width = x.type.dims
        rows = x.type.nbytes // (4 * width)
        rounded = lowering.empty(Type("int32", (rows, rounded_stride(width))))
        lowering.handed_over.update(dict.fromkeys(readers, rounded))
    smoothing = lowering.constant(factors.array) if readers and factors else None
    stores_results = len(users[results]) > 1 if norm else stores_x
    return PlannedHandover(
        Handover(
            chain,
            place,
            bool(readers),
            bool(smoothing),
            stores_results,
            stores_x or not norm,
            rotation,
        ),
        (*HandoverArguments[Argument](normalised, rounded, smoothing), *operands),
        tuple(region for region in (normalised, rounded) if region),
    )
