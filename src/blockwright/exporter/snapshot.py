"""Putting a model back as it was, after export has called and traced it.

It covers what the modules hold, directly or in lists, dicts and sets. A copy of the model would not
do, since some models cannot be copied, and a hook or closure would still reach the original.
"""

from collections import deque
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from blockwright.interop.compat import PLAIN_TYPES


def _list_contents(container: Any) -> list[Any]:
    """A dict's keys and values alternate."""
    return list(chain(*container.items()) if isinstance(container, dict) else container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _is_plain_tensor(item: Any) -> bool:
    if item is None or type(item) not in PLAIN_TYPES:
        return False
    is_dense = item.layout == torch.strided and not (item.is_nested or item.is_quantized)
    return bool(is_dense and item.is_cpu)


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _name_parameters(model: nn.Module) -> set[str]:
    return {name for name, tensor in model.named_parameters() if not nn.parameter.is_lazy(tensor)}


class ModelSnapshot:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._record()

    def _record(self) -> None:
        self._parameter_names = _name_parameters(self._model)
        self._containers: list[tuple[Any, list[Any]]] = []
        self._aliases: dict[Tensor, Tensor] = {}  # for a model that assigns to a tensor's `data`
        self._copies: dict[Tensor, Tensor] = {}
        seen: set[int] = set()
        pending: list[Any] = [self._model]
        while pending:
            if id(item := pending.pop()) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, nn.Module):
                pending.append(vars(item))
            elif isinstance(item, dict | list | set | deque | tuple):
                self._containers.append((item, contents := _list_contents(item)))
                pending += contents
            elif _is_plain_tensor(item):
                self._aliases[item], self._copies[item] = item.data, item.data.clone()

    def note_first_call(self) -> None:
        """A lazy model keeps the weights that it has now made, since the file will have them."""
        if _name_parameters(self._model) - self._parameter_names:
            self._record()
        # Freed before the program takes as much memory again.
        for parameter in self._model.parameters():
            copy = self._copies.get(parameter)
            if copy is not None and _are_equal(self._aliases[parameter], copy):
                del self._copies[parameter]

    def restore(self) -> None:
        for container, contents in self._containers:
            if list(map(id, _list_contents(container))) != list(map(id, contents)):
                _refill(container, contents)
        for tensor, alias in self._aliases.items():
            if not tensor.is_set_to(alias):
                tensor.data = alias
        with torch.no_grad():
            for tensor, copy in self._copies.items():
                if not _are_equal(tensor, copy):
                    tensor.copy_(copy)
