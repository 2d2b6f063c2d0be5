"""Running the calibration batches again and again, as a model is pruned from front to back.

The model is never edited: a pruned layer stands in for the dense one's `forward` during a run. A
finished transformer layer replays its stored outputs, and a run stops at the layers under study, so
the work grows with the model's depth and not with its square.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from blockwright.prune.calibration import Batch, as_call, on_batch
from blockwright.prune.padding import PaddingFilter, named_arguments

_REPLAY_BYTES = 2**31

Forwards = Mapping[nn.Module, Callable[..., Any]]


class Seen(NamedTuple):
    """One call of a layer, as [rows, features] without the padding."""

    x: Tensor
    y: Tensor


class _Enough(BaseException):
    """Not an Exception, which a model's own code might catch."""


@contextmanager
def replace_forwards(forwards: Forwards) -> Iterator[None]:
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in before.items():
            vars(module).pop("forward", None)
            if own is not None:
                vars(module)["forward"] = own


def transformer_layer_of(model: nn.Module, name: str) -> nn.Module | None:
    """The outermost member of a list of modules that holds the layer: its transformer layer."""
    parent, path = model, name.split(".")
    for step in path[:-1]:
        child = parent.get_submodule(step)
        if isinstance(parent, nn.ModuleList | nn.Sequential):
            return child
        parent = child
    return None


class Sweep:
    """One version of the model, dense or partly pruned."""

    def __init__(self, model: nn.Module, batches: Sequence[Batch]) -> None:
        calls = [as_call(batch, index) for index, batch in enumerate(batches)]
        # A backward pass cannot go through tensors that were made in inference mode.
        self._calls = pytree.tree_map_only(
            Tensor, lambda t: t.clone() if t.is_inference() else t, calls
        )
        self.model = model
        self.forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._outputs: dict[nn.Module, dict[int, Any]] = {}
        self._room = _REPLAY_BYTES

    def __len__(self) -> int:
        return len(self._calls)

    def arguments(self, batch: int) -> dict[str, Any]:
        return named_arguments(self.model, *self._calls[batch])

    def finish(self, unit: nn.Module) -> None:
        """Promise that this module is called once a batch, and its output will change no more."""
        self._outputs.setdefault(unit, {})

    def run(self, batch: int) -> Any:
        args, kwargs = self._calls[batch]
        replays = {unit: self._replay(unit, batch) for unit in self._outputs}
        with replace_forwards({**self.forwards, **replays}), on_batch(batch):
            return self.model(*args, **kwargs)

    def _replay(self, unit: nn.Module, batch: int) -> Callable[..., Any]:
        stored, forward = self._outputs[unit], unit.forward

        def replay(*args: Any, **kwargs: Any) -> Any:
            if batch not in stored:
                output = forward(*args, **kwargs)
                leaves = [leaf for leaf in pytree.tree_leaves(output) if leaf is not None]
                is_plain = all(isinstance(leaf, Tensor) and not leaf.is_nested for leaf in leaves)
                if not is_plain or (size := sum(leaf.nbytes for leaf in leaves)) > self._room:
                    return output
                stored[batch], self._room = output, self._room - size
            # What follows may work in place.
            return pytree.tree_map_only(Tensor, Tensor.clone, stored[batch])

        return replay

    def watch(
        self, batch: int, layers: Mapping[str, nn.Module], called_once: Collection[str]
    ) -> dict[str, list[Seen]]:
        """What each of these layers takes and gives in one batch."""
        seen: dict[str, list[Seen]] = {name: [] for name in layers}
        arguments, can_stop = self.arguments(batch), all(name in called_once for name in layers)

        def recorder(name: str) -> Callable[..., None]:
            padding = PaddingFilter(self.model, name)

            def record(_: nn.Module, args: Any, kwargs: Any, y: Tensor) -> None:
                x = args[0] if args else next(iter(kwargs.values()))
                seen[name].append(Seen(*(padding.real_rows(t, arguments).clone() for t in (x, y))))
                if can_stop and all(seen.values()):
                    raise _Enough

            return record

        with ExitStack() as stack, torch.no_grad(), suppress(_Enough):
            for name, layer in layers.items():
                stack.enter_context(layer.register_forward_hook(recorder(name), with_kwargs=True))
            self.run(batch)
        return seen
