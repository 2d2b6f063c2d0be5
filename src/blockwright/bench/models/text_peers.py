"""A text model converted for OpenVINO and ONNX Runtime, and every way of running it there."""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from blockwright.bench.models import onnx_peer, openvino_peer
from blockwright.bench.models.openvino_peer import Batch, RunBatches
from blockwright.bench.models.text_pipeline import PLAIN_ENCODERS, TextPipeline
from blockwright.interop import compat

# In later ones ONNX Runtime cannot infer the shape of a vector's norm, and then fuses less.
_OPSET = 17
_RECIPE = 1
"""Raise it when the conversion changes, so that files which were kept are made again."""


class Peer(NamedTuple):
    library: str
    mode: str
    run_batches: RunBatches
    needs_corpus: bool = False


def _fingerprint(pipeline: TextPipeline, calibration: Sequence[Batch]) -> str:
    """Of all that the converted files depend on, so that stale ones are never timed."""
    converters = "openvino", "nncf", "onnxruntime", "torch", "transformers"
    pooling_modes = getattr(pipeline.pooling, "modes", None)
    digest = hashlib.sha256(f"{[*map(version, converters), pooling_modes, _RECIPE]}".encode())
    for tensor in pipeline.module.state_dict().values():
        digest.update(tensor.contiguous().numpy().data)
    for batch in calibration:
        digest.update(batch["input_ids"].data)
    return digest.hexdigest()[:12]


def _attend(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    scores = query @ key.transpose(2, 3) / (1 / options["scaling"]) + mask
    return (scores.softmax(-1) @ value).transpose(1, 2), None


@contextmanager
def _fusable_attention(model: Any) -> Iterator[None]:
    """ONNX Runtime's optimiser recognises attention only if it divides the scores."""
    usual = compat.attention_implementation(model.config)
    if model.config.model_type in PLAIN_ENCODERS:
        transformers.AttentionInterface.register("divided", _attend)
        model.set_attn_implementation("divided")
    try:
        yield
    finally:
        model.set_attn_implementation(usual)


def _write_files(pipeline: TextPipeline, calibration: Sequence[Batch], folder: Path) -> None:
    # With padding, so that tracing keeps the mask.
    example = pipeline.make_batch([("A fine film, and one that I would see again.",), ("Dull.",)])
    tensors = {name: torch.from_numpy(array) for name, array in example.items()}
    with _fusable_attention(pipeline.body):
        plain = onnx_peer.export_positional(pipeline.module, tensors, folder / "model.onnx", _OPSET)
    config = pipeline.body.config
    fused = onnx_peer.fuse_transformer(plain, config.num_attention_heads, config.hidden_size)
    for path in (plain, fused):
        onnx_peer.quantise(path, per_channel=True)
    with onnx_peer.silence():
        openvino_peer.convert(pipeline.module, example, folder / "model.xml")
        openvino_peer.quantise(folder / "model.xml", calibration, folder / "model.int8.xml")


def convert(pipeline: TextPipeline, calibration: Sequence[Batch], parent: Path) -> Path:
    """The folder in `parent` that holds the peers' files. They are made unless they are there."""
    folder = parent / f"{pipeline.name}-{_fingerprint(pipeline, calibration)}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=parent, prefix="unfinished-") as scratch:
            (unfinished := Path(scratch, "files")).mkdir()
            _write_files(pipeline, calibration, unfinished)
            unfinished.rename(folder)
    return folder


def _load_onnx(path: Path, threads: int) -> RunBatches:
    run = onnx_peer.load(path, threads)
    return lambda batches: [run(**batch) for batch in batches]


def load(folder: Path, precision: str, threads: int) -> Iterator[Peer]:
    """`precision` is "int8", or "float" for a peer's default. OpenVINO's is bf16 if it can be."""
    suffix = ".int8" if precision == "int8" else ""
    path = folder / f"model{suffix}.xml"
    yield Peer("OpenVINO", "latency", openvino_peer.load_for_latency(path, threads))
    yield Peer("OpenVINO", "throughput", openvino_peer.load_for_throughput(path, threads), True)
    for mode, stem in (("plain", "model"), ("fused", "model.fused")):
        yield Peer("ONNX Runtime", mode, _load_onnx(folder / f"{stem}{suffix}.onnx", threads))
