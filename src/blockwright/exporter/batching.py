"""Finding out whether items may share a batch, and be padded, without their results changing."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from blockwright.exporter.checking import Arrays, relative_error, resized
from blockwright.program.definition import Definition
from blockwright.program.graph import Node
from blockwright.program.operators import Attention, Concat, CumSum, MatMul, Pad, Reduce, Slice
from blockwright.program.sizes import Shape, names_in, size_named
from blockwright.runtime.program import Program
from blockwright.runtime.text import pad_to_length

_TOLERANCE = 2e-4  # other sizes take other kernels, which round differently
_MASK = "attention_mask"


def _crossed(node: Node) -> Shape:
    op, shapes = node.op, [own.shape for own in node.inputs if own]
    if isinstance(op, Reduce | CumSum | MatMul):
        return shapes[0][-1:]
    if isinstance(op, Slice | Concat):
        return tuple(own[op.axis] for own in shapes)
    if isinstance(op, Pad):
        margins = zip(shapes[0], op.before, op.after, strict=True)
        return tuple(size for size, *own in margins if own != [0, 0])
    return shapes[1][2:3] if isinstance(op, Attention) else ()


def _another(row: np.ndarray) -> np.ndarray:
    """A different item that is as valid."""
    if row.dtype.kind == "f":
        return np.asarray(row * 0.5 + 0.25)
    return np.roll(row, 1, -1) // 2 if row.dtype.kind in "iu" and row.max(initial=0) > 1 else row


def _holds(program: Program, whole: Arrays, item: Arrays, row: int = 0) -> bool:
    """Whether the results of `whole` hold those of `item`, from this row on."""
    with suppress(ValueError):
        pairs = zip(program(*whole).values(), program(*item).values(), strict=True)
        parts = ((own[row:][tuple(map(slice, alone.shape))], alone) for own, alone in pairs)
        return all(relative_error(*own) <= _TOLERANCE for own in parts)
    return False


def can_batch(definition: Definition, example: Arrays) -> bool:
    values = definition.graph.inputs + definition.graph.outputs
    firsts = {own.shape[:1] for own in values}
    name = next((own for own in definition.ranges if firsts == {(size_named(own),)}), None)
    if name is None or definition.ranges[name][0] > 1:
        return False
    # A trial alone would miss a branch that tests a sum over the batch.
    crossed = [size for node in definition.graph.all_nodes() for size in _crossed(node)]
    others = [size for own in values for size in own.shape[1:]]
    if any(name in names_in(size) for size in crossed + others):
        return False
    item, other = [own[:1] for own in example], [_another(own[-1:]) for own in example]
    program = Program(definition)
    return all(
        _holds(program, [np.concatenate(pair) for pair in zip(*order, strict=True)], item, row)
        for row, order in enumerate([(item, other), (other, item)])
    )


def padding(definition: Definition, example: Arrays, known: Mapping[str, int]) -> dict[str, int]:
    """The fill for each input, if an attention mask really hides padding."""
    inputs, program = definition.inputs, Program(definition)
    length = inputs[_MASK].shape[1:2] if _MASK in inputs else ()
    name = str(length[0]) if length else ""
    if name not in definition.ranges or any(
        name in names_in(size) for own in inputs.values() for size in own.shape[2:]
    ):
        return {}
    fills = {key: known.get(key, 0) for key, own in inputs.items() if own.shape[1:2] == length}
    sizes, (least, most) = (
        definition.sizes_for([own.shape for own in example]),
        definition.ranges[name],
    )
    # Padding shows most beside few tokens: a long text hides it from a maximum, or a convolution.
    for count, more in ((least, 24), (least + 1, 1), (least + 2, 5), (sizes[name], 2)):
        short = dict(
            zip(
                inputs,
                resized(definition, example, sizes | {name: max(min(count, most - 1), least)}),
                strict=True,
            )
        )
        short[_MASK], longer = np.ones_like(short[_MASK]), min(count + more, most)
        whole = [
            pad_to_length(own, longer, fills[key], 1) if key in fills else own
            for key, own in short.items()
        ]
        if not _holds(program, whole, list(short.values())):
            return {}
    return fills
