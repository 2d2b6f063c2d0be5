"""`sparsify`'s method that removes whole heads and neurons."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from blockwright.prune.branches import find_branches
from blockwright.prune.calibration import Batch
from blockwright.prune.editing import ModelEditor, eval_mode
from blockwright.prune.layers import weight_of
from blockwright.prune.padding import PaddingFilter
from blockwright.prune.runner import CalibrationRunner
from blockwright.prune.second_order import PruningMonitor
from blockwright.prune.sensitivity import random_objective
from blockwright.prune.unit_removal import Objective, keep_cheapest, rank_units


def prune_structured(
    model: nn.Module,
    editor: ModelEditor,
    chosen: Collection[str],
    batches: Sequence[Batch],
    sparsity: float,
    monitor: PruningMonitor,
) -> None:
    """`sparsity` is a share of the weights of the branches whose layers are all `chosen`."""
    runner, generator = CalibrationRunner(model, batches), torch.Generator().manual_seed(0)
    with eval_mode(model):
        found = find_branches(model, partial(runner.run, 0))
        branches = [one for one in found if {*one.writers, one.reader} <= {*chosen}]
        if not branches:
            raise ValueError(
                f"{type(model).__name__} has no heads or neurons that can be removed; that needs "
                "transformer layers in a list, with dense nn.Linear layers that are all included"
            )
        padding = PaddingFilter(model, branches[-1].reader)

        def project(batch: int) -> Tensor:
            real_rows = partial(padding.real_rows, arguments=runner.arguments(batch))
            if (objective := random_objective(runner.run(batch), real_rows, generator)) is None:
                raise ValueError("the model's output has no gradient, which this method needs")
            return objective

        def objectives(task: str, numbers: range) -> Iterator[Objective]:
            for done, batch in enumerate(numbers, 1):
                yield partial(project, batch)
                monitor.progress(task, done, len(numbers))

        fitting = objectives("Ranking heads and neurons", range(0, len(batches), 2))
        judging = objectives("Measuring their costs", range(len(batches) > 1, len(batches), 2))
        rankings, prices = rank_units(model, model, branches, fitting, judging), []
    for branch in branches:
        names = *branch.writers, branch.reader
        weights = sum(weight_of(model.get_submodule(name)).numel() for name in names)
        prices.append(torch.linspace(0, weights, branch.count_units(model) + 1, dtype=torch.double))
    budget = (1 - sparsity) * sum(float(row[-1]) for row in prices)
    keep_cheapest(model, rankings, prices, budget, editor)
