"""Finding out whether items may share a batch, and be padded, without their results changing."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from blockwright.finishing.trials import Arrays, relative_error, resize_inputs
from blockwright.program.definition import Definition
from blockwright.program.graph import Node
from blockwright.program.notes import MASK
from blockwright.program.operators import (
    Attention,
    Concat,
    CumSum,
    MatMul,
    Pad,
    Reduce,
    Scan,
    Slice,
    Sort,
)
from blockwright.program.sizes import Shape, names_in, size_named
from blockwright.runtime.program import Program
from blockwright.runtime.text import pad_to_length

_TOLERANCE = 2e-4  # other sizes take other kernels, which round differently


def _mixed_sizes(node: Node) -> Shape:
    """The sizes of the axes along which the node combines or moves elements."""
    op, shapes = node.op, [value.shape for value in node.inputs if value]
    if isinstance(op, Reduce | CumSum | MatMul | Sort):
        return shapes[0][-1:]
    if isinstance(op, Scan):
        return shapes[op.carried][:1]
    if isinstance(op, Slice | Concat):
        return tuple(shape[op.axis] for shape in shapes)
    if isinstance(op, Pad):
        margins = zip(shapes[0], op.before, op.after, strict=True)
        return tuple(size for size, *margin in margins if margin != [0, 0])
    return shapes[1][2:3] if isinstance(op, Attention) else ()


def _make_other_item(row: np.ndarray) -> np.ndarray:
    """A different item that is as valid."""
    if row.dtype.kind == "f":
        return np.asarray(row * 0.5 + 0.25)
    return np.roll(row, 1, -1) // 2 if row.dtype.kind in "iu" and row.max(initial=0) > 1 else row


def _contains_results(program: Program, whole: Arrays, item: Arrays, row: int = 0) -> bool:
    """Whether the results of `whole` hold those of `item`, from this row on."""
    with suppress(ValueError):
        pairs = zip(program(*whole).values(), program(*item).values(), strict=True)
        parts = ((batch[row:][tuple(map(slice, alone.shape))], alone) for batch, alone in pairs)
        return all(relative_error(*part) <= _TOLERANCE for part in parts)
    return False


def can_batch(definition: Definition, example: Arrays) -> bool:
    values = definition.graph.inputs + definition.graph.outputs
    first_axes = {value.shape[:1] for value in values}
    name = next((key for key in definition.ranges if first_axes == {(size_named(key),)}), None)
    if name is None or definition.ranges[name][0] > 1:
        return False
    # A trial alone would miss a branch that tests a sum over the batch.
    mixed = [size for node in definition.graph.all_nodes() for size in _mixed_sizes(node)]
    others = [size for value in values for size in value.shape[1:]]
    if any(name in names_in(size) for size in mixed + others):
        return False
    item = [array[:1] for array in example]
    other = [_make_other_item(array[-1:]) for array in example]
    program = Program(definition)
    return all(
        _contains_results(
            program, [np.concatenate(pair) for pair in zip(*order, strict=True)], item, row
        )
        for row, order in enumerate([(item, other), (other, item)])
    )


def find_padding(
    definition: Definition, example: Arrays, known_fills: Mapping[str, int]
) -> dict[str, int]:
    """The fill for each input, if an attention mask really hides padding."""
    inputs, program = definition.inputs, Program(definition)
    length = inputs[MASK].shape[1:2] if MASK in inputs else ()
    name = str(length[0]) if length else ""
    if name not in definition.ranges or any(
        name in names_in(size) for input_type in inputs.values() for size in input_type.shape[2:]
    ):
        return {}
    fills = {key: known_fills.get(key, 0) for key in inputs if inputs[key].shape[1:2] == length}
    sizes = definition.sizes_for([array.shape for array in example])
    least, most = definition.ranges[name]
    # Padding shows most beside few tokens: a long text hides it from a maximum, or a convolution.
    for count, more in ((least, 24), (least + 1, 1), (least + 2, 5), (sizes[name], 2)):
        short_sizes = sizes | {name: max(min(count, most - 1), least)}
        short = dict(zip(inputs, resize_inputs(definition, example, short_sizes), strict=True))
        short[MASK], longer = np.ones_like(short[MASK]), min(count + more, most)
        whole = [
            pad_to_length(array, longer, fills[key], 1) if key in fills else array
            for key, array in short.items()
        ]
        if not _contains_results(program, whole, list(short.values())):
            return {}
    noted = replace(definition.notes, batches=True, padding=fills)
    return (
        fills
        if _gives_same_results(program, Program(replace(definition, notes=noted)), whole)
        else {}
    )


def _gives_same_results(padded: Program, noted: Program, batch: Arrays) -> bool:
    """The runtime skips whatever padding is noted, so that too must leave the results alone."""
    pairs = zip(noted(*batch).values(), padded(*batch).values(), strict=True)
    return all(relative_error(*pair) <= _TOLERANCE for pair in pairs)
