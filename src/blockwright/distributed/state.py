"""A model's state as the whole, unwrapped model has it, however its ranks have shared it out."""

from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from blockwright.distributed import exchanges, unsharding
from blockwright.distributed.data_parallel import ParallelWrapper
from blockwright.distributed.tensor_parallel import SplitLinear
from blockwright.interop import compat, shards
from blockwright.layout import Layout
from blockwright.nn.hooks import replicas
from blockwright.nn.io.saving import require_module
from blockwright.nn.layer_state import index_state


def unwrap_model(model: nn.Module) -> nn.Module:
    """The model inside any data-parallel wrappers, and those of `torch.compile`."""
    require_module(model)
    is_parallel = isinstance(model, ParallelWrapper | DistributedDataParallel)
    inner: Any = model.module if is_parallel else compat.unwrap_compiled(model)
    return model if inner is model else unwrap_model(inner)


def join_names(*names: str) -> str:
    return ".".join(filter(None, names))


class WholeModelView:
    """Names here are the whole model's, with no `local` in them. Making one is a collective."""

    def __init__(self, model: nn.Module) -> None:
        unsharding.reshard(model)
        self.model, modules = model, model.named_modules(remove_duplicate=False)
        self.splits = {name: layer for name, layer in modules if isinstance(layer, SplitLinear)}
        self._layouts = {name: layer._gather_layout() for name, layer in self.splits.items()}
        self._slices = {
            join_names(name, parameter): (dim, indices, layer._ranks)
            for name, layer in self.splits.items()
            for parameter, (dim, indices) in layer._parameter_slices(self._layouts[name]).items()
        }

    def whole_name(self, key: str) -> str:
        *path, last = key.split(".")
        is_part = path[-1:] == ["local"] and ".".join(path[:-1]) in self.splits
        return join_names(*path[:-1], last) if is_part else key

    def layouts(self) -> list[Layout]:
        """Those of all the sparse layers. A split layer's is whole."""
        parts = {layer.local for layer in self.splits.values()}
        unsplit = (m for m in replicas.sparse_layers_of(self.model).values() if m not in parts)
        return [*(layer.layout for layer in unsplit), *filter(None, self._layouts.values())]

    def state(self) -> dict[str, Any]:
        """The `state_dict`, with whole layouts, and parameters that are still this rank's."""
        state = {self.whole_name(key): value for key, value in self.model.state_dict().items()}
        for name, layout in self._layouts.items():
            if layout is not None:
                state |= {join_names(name, key): t for key, t in index_state(layout).items()}
        return state

    def parameter_names(self) -> dict[Tensor, str]:
        return {parameter: self.whole_name(key) for key, parameter in self.model.named_parameters()}

    def is_split(self, name: str) -> bool:
        return name in self._slices

    def whole_shape(self, name: str, part: Tensor) -> tuple[int, ...]:
        shape = list(part.shape)
        if self.is_split(name):
            dim, indices, _ = self._slices[name]
            shape[dim] = sum(map(len, indices))
        return tuple(shape)

    def gather(self, name: str, part: Tensor) -> Tensor:
        """The whole of a parameter, or of a tensor like it, from each rank's part."""
        if self.is_split(name):
            return exchanges.gather_parts(part, *self._slices[name])
        return shards.gather_whole(part)

    def select_part(self, name: str, whole: Tensor) -> Tensor:
        dim, indices, ranks = self._slices[name]
        return whole.index_select(dim, indices[ranks.rank].to(whole.device))


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Gather the `state_dict` that the model would have in one process. Every rank calls this.

    Args:
        model: The model, which may be wrapped, sharded or split.

    Returns:
        On every rank, a copy on the CPU. It loads into a model that has the same sparse layers.

    Raises:
        TypeError: `model` is not a module.
    """
    view = WholeModelView(unwrap_model(model))
    return {
        name: view.gather(name, value).to("cpu", copy=True) if isinstance(value, Tensor) else value
        for name, value in view.state().items()
    }
