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
_TOLERANCE = 0.02  # whole blocks seldom make the exact share


class PruningCallback(TrainerCallback):
    """Runs a `GradualPruner` or a `Regrower` under transformers' `Trainer`.

    Make the pruner before the trainer, and pass this in the trainer's `callbacks`. The pruner's
    steps are optimiser steps. Its state goes into each checkpoint, and `resume_from_checkpoint`
    finds it there if the checkpoint is in `output_dir`. The callback warns if the state is missing,
    and if the model ends more than 0.02 short of its sparsity, as `load_best_model_at_end` makes
    likely. Store the result with `bw.save`, since `from_pretrained` cannot read sparse layers.

    It needs the `[hf]` extra.

    Args:
        pruner: A `GradualPruner` or a `Regrower` for the trainer's model.

    Attributes:
        pruner: As given.

    Raises:
        TypeError: `pruner` is of another class.
        ValueError: When training begins, if the trainer uses FSDP, DeepSpeed, or several GPUs in
            one process.
    """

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
        if state.global_step and (file := _state_file(args, state)).is_file():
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
        if args.should_save and (file := _state_file(args, state)).parent.is_dir():
            with atomic_path(file) as temporary:
                torch.save(self.pruner.state_dict(), temporary)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The trainer may have gone back to its best model, which the optimiser's state is not for.
        self.pruner.finish(*([] if args.load_best_model_at_end else [kwargs["optimizer"]]))
        pruner = self.pruner
        if isinstance(pruner, GradualPruner) and pruner.sparsity < pruner._final - _TOLERANCE:
            cause = "training stopped early, or load_best_model_at_end chose an early checkpoint"
            warnings.warn(
                f"the model is {pruner.sparsity:.0%} sparse, not {pruner._final:.0%}: {cause}",
                stacklevel=1,
            )


def _state_file(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}", _FILE)
