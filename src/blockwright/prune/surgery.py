"""Replacing a model's modules in a way that can be undone."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from blockwright.nn.hooks import tracking
from blockwright.nn.layer import SparseLayer


class Surgery:
    """Edits to `model`. As a context manager, it undoes them all if its block raises."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._originals: dict[nn.Module, nn.Module] = {}

    def __enter__(self) -> "Surgery":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self.undo()

    def undo(self) -> None:
        for module in reversed(list(self._originals)):
            self.restore(module)

    def replace(self, old: nn.Module, new: nn.Module) -> nn.Module:
        """Put `new` wherever `old` is, and return the module that is now in that place.

        The model itself has no parent to edit, so it trades classes and contents with `new`.
        """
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
                ours, theirs = getattr(old, attribute), getattr(new, attribute)
                object.__setattr__(old, attribute, theirs)
                object.__setattr__(new, attribute, ours)
            if isinstance(old, SparseLayer):
                tracking.track(old)
            return
        for parent in list(self._model.modules()):
            for name, child in list(parent._modules.items()):
                if child is old:
                    parent._modules[name] = new


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, then give each of its modules back the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training
