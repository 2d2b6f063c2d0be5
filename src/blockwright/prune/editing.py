"""Changes to a model that can be undone: to its modules, their modes and their `forward`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from blockwright.interop import compat
from blockwright.nn.hooks import tracking
from blockwright.nn.layer import SparseLayer
from blockwright.nn.narrowing import inherit_sizes, set_sizes


class ModelEditor:
    """Replaces modules of `model`. As a context manager, it undoes that if its block raises."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._originals: dict[nn.Module, nn.Module] = {}
        self._attributes: dict[nn.Module, dict[str, Any]] = {}

    def __enter__(self) -> "ModelEditor":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self.undo()

    def undo(self) -> None:
        for module in reversed(list(self._originals)):
            self.restore(module)
        while self._attributes:
            module, attributes = self._attributes.popitem()
            vars(module).clear()
            vars(module).update(attributes)

    def set_sizes(self, module: nn.Module, sizes: Mapping[str, int]) -> None:
        self._attributes.setdefault(module, dict(vars(module)))
        set_sizes(module, sizes)

    def replace(self, old: nn.Module, new: nn.Module) -> nn.Module:
        """Put `new` wherever `old` is, and return the module that is now in that place.

        The model itself has no parent to edit, so it trades classes and contents with `new`.
        """
        inherit_sizes(old, new)
        self._swap(old, new)
        placed, removed = (old, new) if old is self._model else (new, old)
        self._originals[placed] = removed
        return placed

    def restore(self, placed: nn.Module) -> nn.Module:
        """Undo the `replace` that returned `placed`, and return the module now in its place."""
        original = self._originals.pop(placed)
        self._swap(placed, original)
        return placed if placed is self._model else original

    def _swap(self, old: nn.Module, new: nn.Module) -> None:
        if old is self._model:
            for attribute in ("__dict__", "__class__"):
                of_old, of_new = getattr(old, attribute), getattr(new, attribute)
                object.__setattr__(old, attribute, of_new)
                object.__setattr__(new, attribute, of_old)
            if isinstance(old, SparseLayer):
                tracking.track(old)
            return
        for parent in list(self._model.modules()):
            for name, child in list(compat.children_of(parent).items()):
                if child is old:
                    compat.set_child(parent, name, new)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, then give each of its modules back the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def replace_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Within the block, each module runs the given function in place of its `forward`."""
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, original in before.items():
            vars(module).pop("forward", None)
            if original is not None:
                vars(module)["forward"] = original
