"""Block-sparse neural networks that are actually faster.

Importing this package imports no PyTorch, nor NumPy: names load on first use.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from blockwright.core import old_paths as _old_paths
from blockwright.core.errors import FormatError
from blockwright.core.extras import require as _require

__version__ = "0.2.0"

_old_paths.install()

__all__ = [
    "FormatError",
    "Layout",
    "Mask",
    "PackedLinear",
    "attention",
    "attention_scores",
    "attention_softmax",
    "attention_values",
    "distributed",
    "export",
    "from_onnx",
    "linear",
    "load",
    "masks",
    "matmul",
    "nn",
    "optim",
    "optimize",
    "patterns",
    "pipeline",
    "prune",
    "quant",
    "runtime",
    "sampled_matmul",
    "save",
    "serving",
    "set_attention",
    "set_experts",
    "set_layout",
    "sparsify",
    "sparsity_report",
    "to_module",
]

if TYPE_CHECKING:
    from blockwright import distributed, nn, optim, prune, quant, runtime, serving
    from blockwright.cpu.products import PackedLinear, matmul
    from blockwright.exporter.exporting import export
    from blockwright.exporter.module import to_module
    from blockwright.importer.importing import from_onnx
    from blockwright.layout import Layout, Mask, masks, patterns
    from blockwright.nn.hf.attention import set_attention
    from blockwright.nn.hf.experts import set_experts
    from blockwright.nn.io.saving import load, save
    from blockwright.nn.relayout import set_layout
    from blockwright.ops.attention.fused import attention
    from blockwright.ops.attention.steps import (
        attention_scores,
        attention_softmax,
        attention_values,
    )
    from blockwright.ops.functional import linear, sampled_matmul
    from blockwright.prune.oneshot import sparsify
    from blockwright.prune.report import sparsity_report
    from blockwright.tasks.programs import pipeline
    from blockwright.workflows.optimizing.call import optimize
else:
    _HOMES = {
        **dict.fromkeys(("Layout", "Mask", "masks", "patterns"), "layout"),
        "export": "exporter.exporting",
        "from_onnx": "importer.importing",
        "matmul": "cpu.products",
        "PackedLinear": "cpu.products",
        "attention": "ops.attention.fused",
        "attention_scores": "ops.attention.steps",
        "attention_softmax": "ops.attention.steps",
        "attention_values": "ops.attention.steps",
        "linear": "ops.functional",
        "sampled_matmul": "ops.functional",
        "set_attention": "nn.hf.attention",
        "set_experts": "nn.hf.experts",
        "set_layout": "nn.relayout",
        "load": "nn.io.saving",
        "save": "nn.io.saving",
        "optimize": "workflows.optimizing.call",
        "pipeline": "tasks.programs",
        "sparsify": "prune.oneshot",
        "sparsity_report": "prune.report",
        "to_module": "exporter.module",
    }

    _WITHOUT_TORCH = (
        "layout",
        "cpu.products",
        "runtime",
        "serving",
        "tasks.programs",
        "importer.importing",
    )

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'blockwright' has no attribute {name!r}")
        if _HOMES.get(name, name) not in _WITHOUT_TORCH:
            _require("torch", extra="torch", purpose=f"blockwright.{name}")
        if name not in _HOMES:
            return _import_module(f"blockwright.{name}")
        value = globals()[name] = getattr(_import_module(f"blockwright.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
