"""A PyTorch model in ONNX Runtime, in each of the forms that its users would choose."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self._names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self._names, inputs, strict=True))).logits  # type: ignore[no-any-return]


def export(model: nn.Module, inputs: Mapping[str, Tensor], path: Path) -> Path:
    axes = {name: {0: "batch", 1: "length"} for name, own in inputs.items() if own.dim() == 2}
    with _quietly(), torch.no_grad():
        torch.onnx.export(
            _Logits(model, list(inputs)).eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            dynamic_axes=axes or {name: {0: "batch"} for name in inputs},
            dynamo=False,
        )
    return path


def with_transformer_fusions(path: Path, heads: int, size: int) -> Path:
    from onnxruntime.transformers.optimizer import optimize_model

    with _quietly():
        model = optimize_model(str(path), num_heads=heads, hidden_size=size, opt_level=0)
        model.save_model_to_file(str(fused := path.with_suffix(".fused.onnx")))
    return fused


def quantised(path: Path) -> Path:
    """With int8 weights, and activations quantised on the fly."""
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    with _quietly():
        options = {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(path, narrow := path.with_suffix(".int8.onnx"), extra_options=options)
    return narrow


def session(path: Path, threads: int) -> Callable[..., np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    onnxruntime.disable_telemetry_events()
    loaded = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda **inputs: loaded.run(None, inputs)[0]
