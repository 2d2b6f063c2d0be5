"""All that a `.bwx` file holds: a graph, its signature, and what is known of the model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from blockwright.program.graph import VALUE_TYPES, Graph, Type, Value, require
from blockwright.program.sizes import Size, evaluate, names_in

LARGEST_SIZE = 2**31 - 1
TASKS = "label", "labels", "score", "next_token", "embedding", "tokens", "other"


class Condition(NamedTuple):
    """Something that the model's code assumed of its sizes: `size` is not negative."""

    size: Size
    words: str


@dataclass(frozen=True)
class Notes:
    model: str = ""
    task: str = "other"
    """What the first output stands for."""
    labels: tuple[str, ...] = ()
    batches: bool = False
    """Every input and output has a row for each item, which the other rows do not affect."""
    padding: Mapping[str, int] = field(default_factory=dict)
    """What the second axis of each input can be filled out with, if that changes no result."""


@dataclass(frozen=True)
class Definition:
    graph: Graph
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The least and the most that each named size may be."""
    conditions: tuple[Condition, ...] = ()
    notes: Notes = Notes()
    tokenizer: np.ndarray | None = None
    """The bytes of a `tokenizer.json`."""

    def __post_init__(self) -> None:
        require(self.output_names, "the program has no outputs")
        for names in (self.input_names, self.output_names):
            require(len(set(names)) == len(names), f"a name comes twice among {', '.join(names)}")
        for value in self.graph.inputs + self.graph.outputs:
            require(value.dtype in VALUE_TYPES, f"an input or output cannot be {value.dtype}")
        for name, (low, high) in self.ranges.items():
            require(1 <= low <= high <= LARGEST_SIZE, f"{name} must lie from 1 to {LARGEST_SIZE}")
        unknown = set(self.ranges) - {name for *_, name in self._sources()}
        require(not unknown, f"no input gives the size {min(unknown, default='')}")
        if self.notes.batches:
            firsts = {own.shape[:1] for own in self.graph.inputs + self.graph.outputs}
            is_named = len(firsts) == 1 and str(next(iter(firsts)))[1:-2] in self.ranges
            require(is_named and self.input_names, "only a program with one batch size can batch")
        for name, fill in self.notes.padding.items():
            kind = self.inputs.get(name)
            require(kind and kind.rank > 1 and self.notes.batches, f"{name!r} cannot be padded")
            require(0 <= fill <= LARGEST_SIZE, f"{fill} is no padding")

    @property
    def inputs(self) -> dict[str, Type]:
        return dict(zip(self.input_names, (own.type for own in self.graph.inputs), strict=True))

    @property
    def outputs(self) -> dict[str, Type]:
        return dict(zip(self.output_names, (own.type for own in self.graph.outputs), strict=True))

    @property
    def signature(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {kind}" for name, kind in own.items())
            for own in (self.inputs, self.outputs)
        )
        limits = [
            f"{name} is at least {low}"
            if high == LARGEST_SIZE
            else f"{name} is from {low} to {high}"
            for name, (low, high) in self.ranges.items()
            if (low, high) != (1, LARGEST_SIZE)
        ]
        limits += [condition.words for condition in self.conditions]
        return f"({inputs}) -> ({outputs})" + f", where {' and '.join(limits)}" * bool(limits)

    def _sources(self) -> list[tuple[int, int, str]]:
        """The input and axis of each size that rises evenly with one name, and that name."""
        return [
            (number, axis, *names)  # type: ignore[misc]
            for number, value in enumerate(self.graph.inputs)
            for axis, size in enumerate(value.shape)
            if not isinstance(size, int)
            and len(names := names_in(size)) == 1
            and all(len(own) < 2 and not any(f.function for f in own) for own in size.terms)
        ]

    def sizes_for(self, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
        """The named sizes that these shapes give. Raises if the program cannot take them."""
        inputs = list(zip(self.input_names, self.graph.inputs, shapes, strict=True))
        for name, value, shape in inputs:
            require(
                len(shape) == value.type.rank,
                f"{name} has shape {list(shape)}, but needs {value.type.rank} dimensions",
            )
        sizes: dict[str, int] = {}
        for number, axis, name in self._sources():
            start, end = (evaluate(inputs[number][1].shape[axis], {name: n}) for n in (0, 1))
            sizes.setdefault(name, (shapes[number][axis] - start) // (end - start))
        for name, (low, high) in self.ranges.items():
            require(low <= sizes[name] <= high, f"{name} is {sizes[name]}, which is out of range")
        for name, value, shape in inputs:
            wanted = [evaluate(size, sizes) for size in value.shape]
            require(list(shape) == wanted, f"{name} has shape {list(shape)}, but needs {wanted}")
        # The tracer takes every size to be at least 2. Export checks a size of 1 by running it.
        traced = {name: max(size, 2) for name, size in sizes.items()}
        for size, words in self.conditions:
            require(evaluate(size, traced) >= 0, f"the model was exported for {words}")
        return sizes

    def without(self, missing: Collection[str]) -> "Definition":
        """The part that needs none of these inputs. Raises if there is none."""
        kept = {
            n: v
            for n, v in zip(self.input_names, self.graph.inputs, strict=True)
            if n not in missing
        }
        lost = set[Value | None](self.graph.inputs) - set(kept.values())
        for node in self.graph.nodes:
            if lost.intersection(node.inputs):
                lost.update(node.outputs)
        outputs = {
            n: v
            for n, v in zip(self.output_names, self.graph.outputs, strict=True)
            if v not in lost
        }
        names = {name for own in kept.values() for size in own.shape for name in names_in(size)}
        return replace(
            self,
            graph=Graph(tuple(kept.values()), tuple(outputs.values())),
            input_names=tuple(kept),
            output_names=tuple(outputs),
            ranges={name: own for name, own in self.ranges.items() if name in names},
            conditions=tuple(own for own in self.conditions if names_in(own.size) <= names),
            notes=Notes(),
        )
