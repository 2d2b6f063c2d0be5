"""Making a model sparse while it trains. `blockwright.sparsify` does it in one step."""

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
