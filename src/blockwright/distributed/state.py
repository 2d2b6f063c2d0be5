"""A model's state as the whole, unwrapped model has it, however its ranks have shared it out."""

from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from blockwright.distributed import exchanges, unsharding
from blockwright.distributed.data_parallel import Following
from blockwright.distributed.tensor_parallel import SplitLinear
from blockwright.interop import shards
from blockwright.layout import Layout
from blockwright.nn.io.saving import require_module
from blockwright.nn.layer_state import index_state


def unwrapped(model: Any) -> nn.Module:
    require_module(model)
    while True:
        if isinstance(model, Following | DistributedDataParallel):
            model = model.module
        elif hasattr(model, "_orig_mod"):
            model = model._orig_mod
        else:
            return model  # type: ignore[no-any-return]


def dotted(*names: str) -> str:
    return ".".join(filter(None, names))


def split_layers(model: nn.Module) -> dict[str, SplitLinear]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: own for name, own in modules if isinstance(own, SplitLinear)}


class WholeView:
    """Names here are the whole model's, with no `local` in them. Making one is a collective."""

    def __init__(self, model: nn.Module) -> None:
        unsharding.show_shards(model)
        self.model, self.splits = model, split_layers(model)
        self._layouts: dict[str, Layout | None] = {
            name: own._whole_layout() for name, own in self.splits.items()
        }
        self._split_parts = {
            dotted(name, part): (*cut, own._ranks)
            for name, own in self.splits.items()
            for part, cut in own._cuts(self._layouts[name]).items()
        }

    def name_of(self, key: str) -> str:
        *path, last = key.split(".")
        is_part = path[-1:] == ["local"] and ".".join(path[:-1]) in self.splits
        return dotted(*path[:-1], last) if is_part else key

    def state(self) -> dict[str, Any]:
        """Layouts are whole, and parameters are still this rank's."""
        state = {self.name_of(key): own for key, own in self.model.state_dict().items()}
        for name, layout in self._layouts.items():
            if layout is not None:
                state |= {dotted(name, key): own for key, own in index_state(layout).items()}
        return state

    def parameter_names(self) -> dict[Tensor, str]:
        return {own: self.name_of(key) for key, own in self.model.named_parameters()}

    def is_split(self, name: str) -> bool:
        return name in self._split_parts

    def whole_shape(self, name: str, part: Tensor) -> tuple[int, ...]:
        shape = list(part.shape)
        if self.is_split(name):
            dim, indices, _ = self._split_parts[name]
            shape[dim] = sum(map(len, indices))
        return tuple(shape)

    def whole(self, name: str, part: Tensor) -> Tensor:
        """From this rank's part of a parameter, or of a tensor like it."""
        return (
            exchanges.joined(part, *self._split_parts[name])
            if self.is_split(name)
            else shards.gather_whole(part)
        )

    def part(self, name: str, whole: Tensor) -> Tensor:
        dim, indices, ranks = self._split_parts[name]
        return whole.index_select(dim, indices[ranks.rank].to(whole.device))


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """On every rank, a copy on the CPU of what the model's `state_dict` would be in one process."""
    view = WholeView(unwrapped(model))
    return {
        name: view.whole(name, own).to("cpu", copy=True) if isinstance(own, Tensor) else own
        for name, own in view.state().items()
    }
