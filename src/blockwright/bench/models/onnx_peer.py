"""Models in ONNX Runtime, in each of the forms that its users would choose."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# ONNX Runtime reports its start before `disable_telemetry_events` can be called. This is set on
# import so that it comes first, and the processes that the benchmarks start inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def is_installed() -> bool:
    return all(map(find_spec, ("onnx", "onnxruntime")))


@contextlib.contextmanager
def silence() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


class _LogitsOnly(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self._names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self._names, inputs, strict=True))).logits  # type: ignore[no-any-return]


def export(model: nn.Module, inputs: Mapping[str, Tensor], path: Path) -> Path:
    return export_positional(_LogitsOnly(model, list(inputs)).eval(), inputs, path)


def export_positional(
    model: nn.Module, inputs: Mapping[str, Tensor], path: Path, opset: int | None = None
) -> Path:
    """`model` takes the inputs in order, and gives one tensor."""
    axes = {name: {0: "batch", 1: "length"} for name, tensor in inputs.items() if tensor.dim() == 2}
    with silence(), torch.no_grad():
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            dynamic_axes=axes or {name: {0: "batch"} for name in inputs},
            opset_version=opset,
            dynamo=False,
        )
    return path


def fuse_transformer(path: Path, heads: int, size: int) -> Path:
    from onnxruntime.transformers.optimizer import optimize_model

    with silence():
        model = optimize_model(str(path), num_heads=heads, hidden_size=size, opt_level=0)
        model.save_model_to_file(str(fused := path.with_suffix(".fused.onnx")))
    return fused


def quantise(path: Path, per_channel: bool = False) -> Path:
    """With int8 weights, and activations quantised on the fly."""
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    with silence():
        options = {"DefaultTensorType": TensorProto.FLOAT}
        quantised = path.with_suffix(".int8.onnx")
        quantize_dynamic(path, quantised, per_channel=per_channel, extra_options=options)
    return quantised


def _open_session(model: Path | bytes, threads: int, *, exact_sums: bool = False) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if exact_sums:
        options.add_session_config_entry("session.x64quantprecision", "1")
    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def load(path: Path, threads: int, *, exact_sums: bool = False) -> Callable[..., np.ndarray]:
    """On x86 without VNNI, int8 sums saturate unless you ask for the slower `exact_sums`."""
    session = _open_session(path, threads, exact_sums=exact_sums)
    return lambda **inputs: session.run(None, inputs)[0]


def load_matmul(weight: Tensor) -> Callable[[np.ndarray], np.ndarray]:
    """A model that is one product with a constant, which ONNX Runtime packs as it loads."""
    from onnx import TensorProto, helper, numpy_helper

    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", size])
        for name, size in zip("xy", weight.shape, strict=True)
    )
    constant = numpy_helper.from_array(weight.contiguous().numpy(), "w")
    graph = helper.make_graph([helper.make_node("MatMul", "xw", "y")], "gemm", [x], [y], [constant])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    session = _open_session(model.SerializeToString(), torch.get_num_threads())
    return lambda rows: session.run(None, {"x": np.ascontiguousarray(rows)})[0]
