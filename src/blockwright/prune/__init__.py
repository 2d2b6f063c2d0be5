"""Making a model sparse, in one step or while it trains.

- In one step: start with `oneshot.py`, which is `bw.sparsify`. `selection.py` chooses the layers,
  `calibration.py` gathers the statistics of their inputs, and `refit.py` refits the kept weights.
  `second_order.py` is the default method with calibration, and `report.py` describes the result.
  `rows.py` makes a convolution look like a linear layer, and `experts.py` prunes a mixture's.
- By heads and neurons: `structured.py`, with `branches.py` and `unit_removal.py`.
- While training: `gradual.py`, `regrow.py` (SET and RigL) and `concrete.py` (hard-concrete gates),
  which share `training.py`. `distillation.py` has a loss for them, and `callback.py` runs the
  first two under transformers' `Trainer`. The commands' own training uses `mixed_precision.py` and
  `step_size.py`.
"""

from typing import TYPE_CHECKING

from blockwright.core.extras import require as _require
from blockwright.prune.concrete import HardConcreteGates
from blockwright.prune.distillation import distillation_loss
from blockwright.prune.gradual import GradualPruner, group_lasso_
from blockwright.prune.regrow import Regrower

__all__ = [
    "GradualPruner",
    "HardConcreteGates",
    "PruningCallback",
    "Regrower",
    "distillation_loss",
    "group_lasso_",
]

if TYPE_CHECKING:
    from blockwright.prune.callback import PruningCallback
else:

    def __getattr__(name):
        if name != "PruningCallback":
            raise AttributeError(f"module 'blockwright.prune' has no attribute {name!r}")
        _require("transformers", extra="hf", purpose="PruningCallback")
        from blockwright.prune.callback import PruningCallback

        return PruningCallback
