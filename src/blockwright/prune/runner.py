"""Running the calibration batches many times, as a model is pruned from front to back.

The model is never edited: a pruned layer replaces the dense one's `forward` during a run. A
finished transformer layer replays its cached outputs, and a run stops at the layers being recorded,
so the work grows with the model's depth and not with its square.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from blockwright.interop import compat
from blockwright.prune.calibration import Batch, as_call, note_batch_on_error
from blockwright.prune.editing import replace_forwards
from blockwright.prune.layers import input_of
from blockwright.prune.padding import PaddingFilter, named_arguments
from blockwright.prune.rows import LayerRows

_REPLAY_BYTES = 2**31


class LayerCall(NamedTuple):
    """One call of a layer, as [rows, features] without the padding."""

    x: Tensor
    y: Tensor


class _StopForward(BaseException):
    """Ends a run early. It is not an Exception, which a model might catch."""


def transformer_layer_of(model: nn.Module, name: str) -> nn.Module | None:
    """The outermost member of a list of modules that holds the layer: its transformer layer."""
    parent, path = model, name.split(".")
    for part in path[:-1]:
        child = parent.get_submodule(part)
        if isinstance(parent, nn.ModuleList | nn.Sequential):
            return child
        parent = child
    return None


class CalibrationRunner:
    """Runs the batches through one version of the model, dense or partly pruned."""

    def __init__(self, model: nn.Module, batches: Sequence[Batch]) -> None:
        calls = [as_call(batch, index) for index, batch in enumerate(batches)]
        # A backward pass cannot go through tensors that were made in inference mode.
        self._calls = compat.tree_map_only(
            Tensor, lambda t: t.clone() if t.is_inference() else t, calls
        )
        self.model = model
        self.forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._outputs: dict[nn.Module, dict[int, Any]] = {}
        self._free_bytes = _REPLAY_BYTES

    def __len__(self) -> int:
        return len(self._calls)

    def arguments(self, batch: int) -> dict[str, Any]:
        return named_arguments(self.model, *self._calls[batch])

    def cache_output(self, module: nn.Module) -> None:
        """Promise that this module is called once a batch, and its output will change no more."""
        self._outputs.setdefault(module, {})

    def run(self, batch: int) -> Any:
        args, kwargs = self._calls[batch]
        replays = {module: self._make_replay(module, batch) for module in self._outputs}
        with replace_forwards({**self.forwards, **replays}), note_batch_on_error(batch):
            return self.model(*args, **kwargs)

    def _make_replay(self, module: nn.Module, batch: int) -> Callable[..., Any]:
        cached, forward = self._outputs[module], module.forward

        def replay(*args: Any, **kwargs: Any) -> Any:
            if batch not in cached:
                output = forward(*args, **kwargs)
                leaves = [leaf for leaf in compat.tree_leaves(output) if leaf is not None]
                is_plain = all(isinstance(leaf, Tensor) and not leaf.is_nested for leaf in leaves)
                if not is_plain or (size := sum(leaf.nbytes for leaf in leaves)) > self._free_bytes:
                    return output
                cached[batch], self._free_bytes = output, self._free_bytes - size
            # What follows may work in place.
            return compat.tree_map_only(Tensor, Tensor.clone, cached[batch])

        return replay

    def record_calls(
        self, batch: int, layers: Mapping[str, nn.Module], called_once: Collection[str]
    ) -> dict[str, list[LayerCall]]:
        """What each of these layers takes and gives in one batch."""
        recorded: dict[str, list[LayerCall]] = {name: [] for name in layers}
        arguments, can_stop = self.arguments(batch), all(name in called_once for name in layers)

        def make_hook(name: str) -> Callable[..., None]:
            rows = LayerRows(self.model, name, layers[name])

            def record(_: nn.Module, args: Any, kwargs: Any, y: Tensor) -> None:
                x = rows.inputs(input_of(args, kwargs), y, arguments)
                recorded[name].append(LayerCall(x.clone(), rows.outputs(y, arguments).clone()))
                if can_stop and all(recorded.values()):
                    raise _StopForward

            return record

        with ExitStack() as stack, torch.no_grad(), suppress(_StopForward):
            for name, layer in layers.items():
                stack.enter_context(layer.register_forward_hook(make_hook(name), with_kwargs=True))
            self.run(batch)
        return recorded

    def record_arguments(
        self, batch: int, name: str, *, is_called_once: bool
    ) -> list[list[Tensor]]:
        """The real tokens' rows of every argument, for each of this module's calls in one batch."""
        padding, arguments, calls = PaddingFilter(self.model, name), self.arguments(batch), []

        def record(module: nn.Module, args: Any, kwargs: Any) -> None:
            given = named_arguments(module, args, kwargs).values()
            calls.append([padding.real_rows(tensor, arguments).clone() for tensor in given])
            if is_called_once:
                raise _StopForward

        hook = self.model.get_submodule(name).register_forward_pre_hook(record, with_kwargs=True)
        with hook, torch.no_grad(), suppress(_StopForward):
            self.run(batch)
        return calls
