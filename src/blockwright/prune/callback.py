"""Pruning, or regrowing, under transformers' `Trainer`."""

import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from blockwright.core.files import atomic_path
from blockwright.prune.gradual import GradualPruner
from blockwright.prune.regrow import Regrower

_FILE = "blockwright_pruner.pt"
_NEAR = 0.02  # whole blocks seldom make the exact share


class PruningCallback(TrainerCallback):
    """Steps `pruner` with the optimiser, and keeps its state in the trainer's checkpoints."""

    def __init__(self, pruner: GradualPruner | Regrower) -> None:
        if not isinstance(pruner, GradualPruner | Regrower):
            raise TypeError(f"pruner must be a GradualPruner or a Regrower, got {pruner!r}")
        self.pruner = pruner

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.n_gpu > 1 or args.fsdp or args.deepspeed:
            raise ValueError(
                "PruningCallback needs the whole model on one device in each process; "
                "use torchrun, with neither FSDP nor DeepSpeed"
            )
        if state.global_step and (file := _file(args, state)).is_file():
            self.pruner.load_state_dict(torch.load(file, weights_only=True))
        elif state.global_step:
            warnings.warn(
                f"there is no {file}, so the pruner's scores start afresh; "
                "resume from a checkpoint in output_dir to keep them",
                stacklevel=1,
            )

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.pruner.step(kwargs["optimizer"], at=state.global_step + 1)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save and (file := _file(args, state)).parent.is_dir():
            with atomic_path(file) as temporary:
                torch.save(self.pruner.state_dict(), temporary)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The trainer may have gone back to its best model, which the optimiser's state is not for.
        self.pruner.finish(*([] if args.load_best_model_at_end else [kwargs["optimizer"]]))
        pruner = self.pruner
        if isinstance(pruner, GradualPruner) and pruner.sparsity < pruner._final - _NEAR:
            cause = "training stopped early, or load_best_model_at_end chose an early checkpoint"
            warnings.warn(
                f"the model is {pruner.sparsity:.0%} sparse, not {pruner._final:.0%}: {cause}",
                stacklevel=1,
            )


def _file(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}", _FILE)
