"""Running calibration batches through a model, and gathering statistics of its layers' inputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from blockwright.interop.ranks import ALONE, Ranks
from blockwright.prune.editing import eval_mode
from blockwright.prune.layers import input_of, weight_of, working_dtype
from blockwright.prune.padding import named_arguments
from blockwright.prune.rows import LayerRows
from blockwright.prune.statistics import InputStatistics

Batch = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]

# Statistics take in_features squared numbers a layer. Beyond this, the data is run again.
STATISTICS_BYTES = 2**30


def check_calibration(calibration: object) -> None:
    if isinstance(calibration, Tensor | Mapping):
        raise TypeError(
            f"calibration must be an iterable of batches, got one {type(calibration).__name__}; "
            "put a single batch in a list"
        )
    iterable = isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    if not iterable or isinstance(calibration, str | bytes):
        raise TypeError(
            f"calibration must be an iterable of batches, got {type(calibration).__name__}"
        )


def collect_statistics(
    model: nn.Module,
    layers: Mapping[str, nn.Module],
    batches: Iterable[Batch],
    ranks: Ranks = ALONE,
) -> Iterator[tuple[str, InputStatistics]]:
    """Yield each layer's name, and its statistics over the batches of all `ranks`."""
    groups = _group_within_budget(layers)
    if len(groups) > 1 and isinstance(batches, Iterator):
        batches = list(batches)
    for group in groups:
        statistics = _run_batches(model, group, batches, ranks)
        for name in group:
            statistics[name].sum_over(ranks)
            yield name, statistics.pop(name)


def empty_statistics(layer: nn.Module) -> InputStatistics:
    weight = weight_of(layer)
    return InputStatistics(weight.shape[1], working_dtype(weight), weight.device)


def _group_within_budget(layers: Mapping[str, nn.Module]) -> list[dict[str, nn.Module]]:
    groups: list[dict[str, nn.Module]] = []
    free_bytes = 0
    for name, layer in layers.items():
        weight = weight_of(layer)
        size = weight.shape[1] ** 2 * working_dtype(weight).itemsize
        if size > free_bytes:
            groups.append({})
            free_bytes = STATISTICS_BYTES
        groups[-1][name] = layer
        free_bytes -= size
    return groups


def _run_batches(
    model: nn.Module, layers: Mapping[str, nn.Module], batches: Iterable[Batch], ranks: Ranks
) -> dict[str, InputStatistics]:
    statistics = {name: empty_statistics(layer) for name, layer in layers.items()}
    arguments: dict[str, Any] = {}

    def make_hook(name: str, layer: nn.Module) -> Callable[..., None]:
        rows = LayerRows(model, name, layer)
        return lambda _, args, kwargs, y: statistics[name].add(
            rows.inputs(input_of(args, kwargs), y, arguments)
        )

    with ExitStack() as stack:
        stack.enter_context(eval_mode(model))
        for name, layer in layers.items():
            record = make_hook(name, layer)
            stack.enter_context(layer.register_forward_hook(record, with_kwargs=True))
        index = -1
        for index, batch in enumerate(batches):
            args, kwargs = as_call(batch, index)
            arguments = named_arguments(model, args, kwargs)
            with note_batch_on_error(index), torch.no_grad():
                model(*args, **kwargs)
    check_not_empty(index + 1, ranks)
    return statistics


def check_not_empty(batches: int, ranks: Ranks) -> None:
    if 0 in (counts := ranks.from_each(batches)):
        on_rank = f" on rank {counts.index(0)}" * (ranks.size > 1)
        raise ValueError(f"calibration gave no batches{on_rank}; at least one is needed")


@contextmanager
def note_batch_on_error(index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"while running the model on calibration batch {index}")
        raise


def as_call(batch: object, index: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(batch, Tensor):
        return (batch,), {}
    if isinstance(batch, Mapping):
        return (), dict(batch)
    if isinstance(batch, tuple | list):
        return tuple(batch), {}
    advice = "; tokenize text first" if isinstance(batch, str) else ""
    raise TypeError(
        f"calibration batch {index} is a {type(batch).__name__}; each must be a tensor, "
        f"or a tuple or dict of the model's arguments{advice}"
    )
