"""All that a `.bwx` file holds: a graph, its signature, and what is known of the model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from blockwright.program.graph import VALUE_TYPES, Graph, Type, Value, require
from blockwright.program.notes import FIRST_STAGE, MASK, Notes
from blockwright.program.sizes import Size, evaluate, names_in

LARGEST_SIZE = 2**31 - 1


class Condition(NamedTuple):
    """Something that the model's code assumed of its sizes: `size` is not negative."""

    size: Size
    words: str
    """The same, for error messages."""


def _types_by_name(names: Sequence[str], values: Sequence[Value]) -> dict[str, Type]:
    return {name: value.type for name, value in zip(names, values, strict=True)}


@dataclass(frozen=True)
class Definition:
    graph: Graph
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The least and the most that each named size may be."""
    conditions: tuple[Condition, ...] = ()
    notes: Notes = field(default_factory=Notes)
    tokenizer: np.ndarray | None = None
    """The bytes of a `tokenizer.json`."""
    entries: Mapping[str, "Definition"] = field(default_factory=dict)
    """Further graphs over the same tensors, by name."""
    state: tuple[str, ...] = ()
    """The buffers of an entry. They are its last inputs, and their new values its last outputs."""

    def __post_init__(self) -> None:
        require(self.output_names, "the program has no outputs")
        for names in (self.input_names, self.output_names):
            require(len(set(names)) == len(names), f"a name comes twice among {', '.join(names)}")
        self._check_state()
        for name, given in (*self.inputs.items(), *self.outputs.items()):
            is_allowed = given.dtype in VALUE_TYPES or (
                name in self.state and given.dtype == "float16"
            )
            require(is_allowed, f"an input or output cannot be {given.dtype}")
        for name, (low, high) in self.ranges.items():
            require(1 <= low <= high <= LARGEST_SIZE, f"{name} must lie from 1 to {LARGEST_SIZE}")
        unknown = set(self.ranges) - {name for *_, name in self._size_sources()}
        require(not unknown, f"no input gives the size {min(unknown, default='')}")
        if self.notes.batches:
            first_axes = {value.shape[:1] for value in self.graph.inputs + self.graph.outputs}
            is_named = len(first_axes) == 1 and str(next(iter(first_axes)))[1:-2] in self.ranges
            require(is_named and self.input_names, "only a program with one batch size can batch")
        prompt = self.notes.prompt_name
        require(not prompt or prompt in self.notes.prompts, f"no prompt is called {prompt[:40]!r}")
        for name, fill in self.notes.padding.items():
            rank = self.inputs[name].rank if name in self.inputs else 0
            require(rank > 1 and self.notes.batches, f"{name!r} cannot be padded")
            require(0 <= fill <= LARGEST_SIZE, f"{fill} is no padding")
        if self.notes.is_cascade:
            self._check_cascade()

    def _check_cascade(self) -> None:
        first, logits = self.entries.get(FIRST_STAGE), self.graph.outputs[0].type
        require(first, f"a cascade needs an entry called {FIRST_STAGE}")
        assert first is not None
        require(
            first.signature == self.signature and not first.state,
            f"the first stage of a cascade must be {self.signature}, and is {first.signature}",
        )
        require(self.notes.batches and first.notes.batches, "a cascade's stages must batch")
        if self.notes.defers_shorter_than:
            require(not self.notes.defers_below, "a cascade defers by confidence or by length")
            require(MASK in self.notes.padding, f"a cascade by length needs a padded {MASK}")
            return
        has_labels = isinstance(logits.shape[-1], int) and logits.shape[-1] > 1
        require(
            logits.dtype == "float32" and logits.rank in (2, 3) and has_labels,
            f"a cascade's first output must hold logits, and is {logits}",
        )

    def _check_state(self) -> None:
        require(not any(entry.entries for entry in self.entries.values()), "entries cannot nest")
        for names in (self.input_names, self.output_names) if self.state else ():
            is_last = names[-len(self.state) :] == self.state
            require(is_last, "the state must be the last inputs and the last outputs, in order")
        inputs, outputs = self.inputs, self.outputs
        for name in self.state:
            require(
                inputs[name] == outputs[name],
                f"the buffer {name} is {inputs[name]}, but its new value is {outputs[name]}",
            )
        types: dict[str, Type] = {}
        for entry in self.entries.values():
            for name, given in list(entry.inputs.items())[len(entry.inputs) - len(entry.state) :]:
                require(
                    types.setdefault(name, given) == given, f"entries disagree on {name}'s type"
                )

    @property
    def inputs(self) -> dict[str, Type]:
        return _types_by_name(self.input_names, self.graph.inputs)

    @property
    def outputs(self) -> dict[str, Type]:
        return _types_by_name(self.output_names, self.graph.outputs)

    @property
    def signature(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {value_type}" for name, value_type in types.items())
            for types in (self.inputs, self.outputs)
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

    def _size_sources(self) -> list[tuple[int, int, str]]:
        """The input and axis of each size that rises evenly with one name, and that name."""
        return [
            (number, axis, *names)  # type: ignore[misc]
            for number, value in enumerate(self.graph.inputs)
            for axis, size in enumerate(value.shape)
            if not isinstance(size, int)
            and len(names := names_in(size)) == 1
            and all(len(term) < 2 and not any(f.function for f in term) for term in size.terms)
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
        for number, axis, name in self._size_sources():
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

    def drop_inputs(self, missing: Collection[str]) -> "Definition":
        """The part that needs none of these inputs. Raises if there is none."""
        inputs = zip(self.input_names, self.graph.inputs, strict=True)
        kept = {name: value for name, value in inputs if name not in missing}
        lost = set[Value | None](self.graph.inputs) - set(kept.values())
        for node in self.graph.nodes:
            if lost.intersection(node.inputs):
                lost.update(node.outputs)
        all_outputs = zip(self.output_names, self.graph.outputs, strict=True)
        outputs = {name: value for name, value in all_outputs if value not in lost}
        names = {name for value in kept.values() for size in value.shape for name in names_in(size)}
        return replace(
            self,
            graph=Graph(tuple(kept.values()), tuple(outputs.values())),
            input_names=tuple(kept),
            output_names=tuple(outputs),
            ranges={name: limits for name, limits in self.ranges.items() if name in names},
            conditions=tuple(rule for rule in self.conditions if names_in(rule.size) <= names),
            notes=Notes(),
        )
