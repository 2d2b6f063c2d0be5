"""Models in OpenVINO, in each of the forms that its users would choose."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from blockwright.core.extras import require

Batch = Mapping[str, np.ndarray]
RunBatches = Callable[[Iterable[Batch]], list[np.ndarray]]

# Both packages report their use, from the moment they are imported, unless told not to. With the
# first of these, openvino-telemetry 2026.5 sends and writes nothing. Older ones heed the others.
_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "CI": "true", "NNCF_CI": "1"}


def import_without_telemetry(package: str) -> Any:
    """The only way in which openvino and nncf may be imported."""
    os.environ.update(_NO_TELEMETRY)
    return require(package, extra="peers", purpose="blockwright bench model --case texts")


def convert(model: nn.Module, example: Batch, path: Path) -> None:
    """`model` takes the example's arrays in order. Their batch size and length may vary."""
    openvino = import_without_telemetry("openvino")
    tensors = tuple(map(torch.from_numpy, example.values()))
    with torch.no_grad():
        converted = openvino.convert_model(
            model, example_input=tensors, input=[([-1, -1], np.int64)] * len(tensors)
        )
    for port, name in zip(converted.inputs, example, strict=True):
        port.get_tensor().set_names({name})
    openvino.save_model(converted, path, compress_to_fp16=False)


def quantise(
    source: Path, calibration: Sequence[Batch], path: Path, *, is_transformer: bool = True
) -> None:
    """With int8 weights, and activations whose ranges are those of the calibration batches."""
    openvino, nncf = map(import_without_telemetry, ("openvino", "nncf"))
    quantised = nncf.quantize(
        openvino.Core().read_model(source),
        nncf.Dataset(calibration),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        subset_size=len(calibration),
    )
    openvino.save_model(quantised, path, compress_to_fp16=False)


def _compile(path: Path, threads: int, hint: str, in_float32: bool = False) -> Any:
    # Pinned threads would stay on their cores during the other contenders' turns.
    settings: dict[str, object] = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    if in_float32:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    core = import_without_telemetry("openvino").Core()
    return core.compile_model(path, "CPU", settings | {"PERFORMANCE_HINT": hint})


def load_for_latency(path: Path, threads: int, *, in_float32: bool = False) -> RunBatches:
    """One request at a time, on all the threads. By default it takes bf16 if the CPU has that."""
    request = _compile(path, threads, "LATENCY", in_float32).create_infer_request()
    return lambda batches: [request.infer(batch, share_inputs=True)[0] for batch in batches]


def load_for_throughput(path: Path, threads: int) -> RunBatches:
    """Several requests at once, among which OpenVINO divides the threads."""
    openvino, outputs = import_without_telemetry("openvino"), dict[int, np.ndarray]()
    queue = openvino.AsyncInferQueue(_compile(path, threads, "THROUGHPUT"))

    def keep_output(request: Any, number: int) -> None:
        outputs[number] = request.get_output_tensor(0).data.copy()

    def run(batches: Iterable[Batch]) -> list[np.ndarray]:
        outputs.clear()
        for number, batch in enumerate(batches):
            queue.start_async(batch, number)
        queue.wait_all()
        return [outputs[number] for number in range(len(outputs))]

    queue.set_callback(keep_output)
    return run
