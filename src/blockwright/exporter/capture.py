"""Tracing a model with `torch.export`, behind a module that takes and gives plain tensors."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from blockwright.exporter.translation import RULES
from blockwright.runtime.text import FIELDS


def _leaves(tree: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    if hasattr(tree, "_asdict"):
        tree = tree._asdict()
    if isinstance(tree, Mapping):
        return [leaf for key, own in tree.items() for leaf in _leaves(own, (*path, key))]
    if isinstance(tree, list | tuple):
        return [leaf for key, own in enumerate(tree) for leaf in _leaves(own, (*path, key))]
    return [] if tree is None else [(path, tree)]


def _with_leaves(tree: Any, tensors: Any) -> Any:
    """`tree` with the next of `tensors` in place of each of its own."""
    if isinstance(tree, Tensor):
        return next(tensors)
    if isinstance(tree, Mapping):
        return {key: _with_leaves(own, tensors) for key, own in tree.items()}
    if not isinstance(tree, list | tuple):
        return tree
    parts = [_with_leaves(own, tensors) for own in tree]
    return type(tree)(*parts) if hasattr(tree, "_asdict") else type(tree)(parts)


def _argument_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"input_{number}" for number in range(len(names), count))][:count]


class Flat(nn.Module):
    """Arguments that are not tensors keep the values that they were given here."""

    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self._count = model, len(args)
        self._arguments = dict(zip(_argument_names(model, len(args)), args, strict=True))
        if twice := self._arguments.keys() & kwargs.keys():
            raise TypeError(f"{min(twice)} is in both args and kwargs")
        self._arguments |= kwargs
        self._given = list(self._arguments)
        # A program keeps nothing between requests, so a cache of keys would be wasted.
        if getattr(getattr(model, "config", None), "use_cache", False) and (
            "use_cache" in inspect.signature(model.forward).parameters
        ):
            self._arguments.setdefault("use_cache", False)
        found = [own for own in _leaves(self._arguments) if isinstance(own[1], Tensor)]
        self._paths, self.examples = [path for path, _ in found], [own for _, own in found]
        self.input_names = tuple("_".join(map(str, path)) for path in self._paths)
        self._outputs: list[str] = []
        self.watching: Callable[[], Any] = nullcontext
        tokens = [number for number, name in enumerate(self.input_names) if name in FIELDS]
        self._tokens = tokens * (len({self.examples[own].shape for own in tokens}) == 1)

    @property
    def output_names(self) -> tuple[str, ...]:
        """As of the last call."""
        return tuple(self._outputs)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        # A model only indexes its mask, so nothing else tells the tracer that these are alike.
        for number in self._tokens[1:]:
            for size, first in zip(
                tensors[number].shape, tensors[self._tokens[0]].shape, strict=True
            ):
                torch._check(size == first)
        arguments = list(_with_leaves(self._arguments, iter(tensors)).items())
        args = (own for _, own in arguments[: self._count])
        with self.watching():
            result = self.model(*args, **dict(arguments[self._count :]))
        if is_dataclass(result) and not isinstance(result, Mapping):
            result = vars(result)
        found = [own for own in _leaves(result) if own[0][:1] != ("past_key_values",)]
        if not found or not all(isinstance(own, Tensor) for _, own in found):
            kinds = {type(own).__name__ for _, own in found if not isinstance(own, Tensor)}
            raise TypeError(f"the model must return tensors, but gave {', '.join(kinds) or 'none'}")
        names = (
            "_".join(map(str, path)) if path and isinstance(path[0], str) else f"output_{number}"
            for number, (path, _) in enumerate(found)
        )
        self._outputs[:] = names
        return tuple(own for _, own in found)

    def axes(self, dynamic_shapes: Any) -> list[Any]:
        """`torch.export`'s `dynamic_shapes`, as one entry for each tensor."""
        if dynamic_shapes is None:
            counts = (2 if own.dim() in (2, 3) else min(own.dim(), 1) for own in self.examples)
            return [dict.fromkeys(range(count), Dim.AUTO) for count in counts]
        if not isinstance(dynamic_shapes, Mapping):
            if not isinstance(dynamic_shapes, list | tuple) or len(dynamic_shapes) != len(
                self._given
            ):
                raise ValueError(
                    f"dynamic_shapes must be a dict, or have an entry for each of {self._given}"
                )
            dynamic_shapes = dict(zip(self._given, dynamic_shapes, strict=True))
        if unknown := dynamic_shapes.keys() - self._given:
            raise ValueError(
                f"dynamic_shapes names {min(unknown)!r}, but the inputs are {self._given}"
            )
        entries = []
        for path in self._paths:
            entry: Any = dynamic_shapes
            for key in path:
                entry = entry and (entry.get(key) if isinstance(entry, Mapping) else entry[key])
            entries.append(entry)
        return entries


def _decompositions() -> Any:
    table: Any = torch.export.default_decompositions()
    for op in list(table):
        if f"{op.namespace}.{op._opname}" in RULES:
            del table[op]
    return table


def captured(flat: Flat, tensors: Sequence[Tensor], axes: Sequence[Any]) -> ExportedProgram:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            shapes = (tuple(axes),) if tensors else None
            traced = torch.export.export(flat, tuple(tensors), dynamic_shapes=shapes, strict=False)
            return traced.run_decompositions(_decompositions())  # type: ignore[no-any-return]
    except Exception as error:  # the tracer has dozens of kinds
        cause = "\n".join(str(error).strip().splitlines()[:12])
        raise ValueError(f"torch.export cannot trace the model: {cause}") from error
