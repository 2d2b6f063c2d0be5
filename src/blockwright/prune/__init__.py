"""Making a trained model sparse."""

from blockwright.prune.oneshot import sparsify
from blockwright.prune.report import sparsity_report

__all__ = ["sparsify", "sparsity_report"]
