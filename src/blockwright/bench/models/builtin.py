"""Exported models beside ONNX Runtime, and what the runtime costs besides its kernels.

Weights and patterns are seeded and random, since speed does not depend on what was learned.
"""

import copy
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from blockwright.bench import gpu_timing, kernel_sampling
from blockwright.bench.models import onnx_peer, process_probes
from blockwright.bench.processes import in_new_process
from blockwright.bench.report.tables import make_table
from blockwright.bench.results import Result
from blockwright.bench.sampling import Seconds, as_result
from blockwright.core.errors import WrongResultError
from blockwright.core.units import format_bytes, format_seconds
from blockwright.exporter.checking import relative_error
from blockwright.exporter.exporting import export
from blockwright.exporter.module import to_module
from blockwright.layout import patterns
from blockwright.nn import Linear
from blockwright.runtime import load

DISTILBERT: dict[str, Any] = {}
RESNET_18: dict[str, Any] = {
    "layer_type": "basic",
    "depths": [2, 2, 2, 2],
    "hidden_sizes": [64, 128, 256, 512],
    "num_labels": 1000,
}
CHAIN = 1000
_DENSITY = 0.2
_LONGEST = 128
_PAUSE = 0.1  # ONNX Runtime's threads spin for tens of milliseconds
_TOLERANCES = {"fp32": 1e-3, "int8": 0.5}

# A title, our model and its arithmetic, and the peer's arithmetic.
_PAIRINGS = (
    ("80% sparse", "sparse", "fp32", "fp32"),
    ("80% sparse", "sparse", "fp32", "int8"),
    ("80% sparse in 16x4, int8", "sparse 16x4", "int8", "int8"),
    ("Dense", "dense", "fp32", "fp32"),
    ("Dense, int8", "dense", "int8", "int8"),
)


@dataclass(frozen=True)
class Comparison:
    name: str
    unit: str
    ours: float
    other: float
    other_name: str


class _Chain(nn.Module):
    """Tiny products, each of which needs the last one's whole result."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = [torch.linalg.qr(torch.randn(32, 32))[0].contiguous() for _ in range(8)]

    def forward(self, x: Tensor) -> Tensor:
        for weight in self.weights * (CHAIN // 8):
            x = F.linear(x, weight)
        return x


def _tokens(lengths: Sequence[int], vocabulary: int) -> dict[str, Tensor]:
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(1, vocabulary, mask.shape) * mask, "attention_mask": mask}


class Suite:
    def __init__(self, folder: Path, rounds: int, requests: int, device: str = "cpu") -> None:
        self._folder, self._rounds, self._requests = folder, rounds, requests
        self._threads, self._device = torch.get_num_threads(), device
        torch.manual_seed(0)

    @cached_property
    def _models(self) -> dict[str, Any]:
        config = transformers.DistilBertConfig(**DISTILBERT)
        models = {"dense": transformers.DistilBertForSequenceClassification(config).eval()}
        blocks = (
            {"sparse": (16, 1), "sparse 16x4": (16, 4)}
            if self._device == "cpu"
            else {"sparse": (64, 64)}
        )
        for kind, block in blocks.items():
            models[kind] = copy.deepcopy(models["dense"])
            encoder = models[kind].distilbert.transformer
            for seed, (name, layer) in enumerate(list(encoder.named_modules())):
                if isinstance(layer, nn.Linear):
                    layout = patterns.random(layer.weight.shape, block, _DENSITY, seed=seed)
                    encoder.set_submodule(name, Linear.from_dense(layer, layout))
        return models

    def _example(self, *lengths: int) -> dict[str, Tensor]:
        return _tokens(lengths, self._models["dense"].config.vocab_size)

    def _file(self, kind: str, activations: str = "float32") -> Path:
        path = self._folder / f"{kind}-{activations}.bwx"
        if not path.exists():
            export(
                self._models[kind], (), path, kwargs=self._example(9, 5), activations=activations
            )
        return path

    @cached_property
    def _onnx(self) -> Path:
        return onnx_peer.export(self._models["dense"], self._example(9, 5), self._folder / "d.onnx")

    def _timed(
        self, runs: dict[Any, tuple[Callable[..., Any], Any, str]], inputs: dict[str, Tensor]
    ) -> dict[Any, float]:
        """Each run comes with the model that it must agree with, and its precision."""
        arrays = {name: own.numpy() for name, own in inputs.items()}
        with torch.no_grad():
            wanted = {
                model: model(**inputs).logits.numpy() for model in {own[1] for own in runs.values()}
            }
        for name, (run, model, precision) in runs.items():
            found = run(**arrays)
            error = relative_error(
                found["logits"] if isinstance(found, dict) else found, wanted[model]
            )
            if not error <= _TOLERANCES[precision]:
                raise WrongResultError(f"{name} is off by {error:.1e}")
        contenders = {name: partial(own[0], **arrays) for name, own in runs.items()}
        return dict(
            kernel_sampling.measure(contenders, rounds=self._rounds, seconds=0.15, pause=_PAUSE)
        )

    def eager(self) -> Iterator[Comparison]:
        """Against the dense model in PyTorch, which needs no other peer."""
        dense, inputs = self._models["dense"], self._example(_LONGEST)

        def in_pytorch(**_: np.ndarray) -> Any:
            with torch.inference_mode():
                return dense(**inputs).logits.numpy()

        program = load(self._file("sparse"), threads=self._threads)
        runs: Any = {
            "ours": (program, self._models["sparse"], "fp32"),
            "peer": (in_pytorch, dense, "fp32"),
        }
        seconds = self._timed(runs, inputs)
        name = f"80% sparse, {_LONGEST} tokens"
        yield Comparison(name, "seconds", seconds["ours"], seconds["peer"], "dense PyTorch")

    def as_module(self, batch: int, dtype: torch.dtype) -> Iterator[Comparison]:
        """The program as a module on the device, against the dense model there."""
        device, timer = gpu_timing.select_device(self._device)
        module = to_module(self._file("sparse"), cuda_graphs=device.type == "cuda")
        inputs = {name: own.to(device) for name, own in self._example(*[_LONGEST] * batch).items()}
        dense, sparse = (
            own.to(device, dtype) for own in map(self._models.__getitem__, ("dense", "sparse"))
        )
        runs = {
            "ours": partial(module.to(device, dtype), **inputs),
            "peer": partial(dense, **inputs),
        }
        with torch.no_grad():
            pair = runs["ours"]()["logits"], sparse(**inputs).logits
            error = relative_error(*(own.float().cpu().numpy() for own in pair))
            if not error <= max(1e-3, 32 * torch.finfo(dtype).eps):
                raise WrongResultError(f"the program as a module is off by {error:.1e}")
            seconds = kernel_sampling.measure(
                runs, rounds=self._rounds, timer=timer, normalised=False
            )
        name = f"80% sparse, {batch} texts of {_LONGEST} tokens"
        yield Comparison(name, "seconds", seconds["ours"], seconds["peer"], "dense PyTorch")

    def distilbert(self) -> Iterator[Comparison]:
        dense, config = self._models["dense"], self._models["dense"].config
        runs: dict[Any, tuple[Callable[..., Any], Any, str]] = {}
        for _, kind, precision, _ in _PAIRINGS:
            file = self._file(kind, "int8" if precision == "int8" else "float32")
            runs[kind, precision] = load(file, threads=self._threads), self._models[kind], precision
        fused = onnx_peer.with_transformer_fusions(self._onnx, config.n_heads, config.dim)
        for form, path in (("plain", self._onnx), ("fused", fused)):
            for precision, own in (("fp32", path), ("int8", onnx_peer.quantised(path))):
                runs[precision, form] = onnx_peer.session(own, self._threads), dense, precision
        mixed = np.linspace(8, _LONGEST, 32).astype(int).tolist()
        for title, lengths in (
            ("16 tokens", [16]),
            ("128 tokens", [128]),
            ("32 texts of 8 to 128 tokens", mixed),
        ):
            seconds = self._timed(runs, self._example(*lengths))
            for name, kind, ours, precision in _PAIRINGS:
                peer = min(seconds[precision, form] for form in ("plain", "fused"))
                yield Comparison(
                    f"{name}, {title}",
                    "seconds",
                    seconds[kind, ours],
                    peer,
                    f"ONNX Runtime {precision}",
                )

    def resnet(self) -> Iterator[Comparison]:
        model = transformers.ResNetForImageClassification(
            transformers.ResNetConfig(**RESNET_18)
        ).eval()
        image, path = {"pixel_values": torch.randn(1, 3, 224, 224)}, self._folder / "resnet.bwx"
        export(model, (), path, kwargs=image)
        peer = onnx_peer.session(
            onnx_peer.export(model, image, path.with_suffix(".onnx")), self._threads
        )
        runs = {
            "ours": (load(path, threads=self._threads), model, "fp32"),
            "peer": (peer, model, "fp32"),
        }
        seconds = self._timed(runs, image)  # type: ignore[arg-type]
        yield Comparison(
            "ResNet-18, one image", "seconds", seconds["ours"], seconds["peer"], "ONNX Runtime fp32"
        )

    def dispatch(self) -> Iterator[Comparison]:
        chain, x, path = _Chain(), torch.randn(1, 32), self._folder / "chain.bwx"
        export(chain, (x,), path, dynamic_shapes=[None])
        program = load(path, threads=self._threads)
        kernels = len(program.profile(x.numpy()).kernels)
        with torch.inference_mode():
            runs = {"ours": partial(program, x.numpy()), "eager": partial(chain, x)}
            seconds = kernel_sampling.measure(runs, rounds=self._rounds, seconds=0.06)
        yield Comparison(
            f"A chain of {kernels:,} tiny kernels",
            "seconds",
            seconds["ours"],
            seconds["eager"],
            "PyTorch eager",
        )

    def start(self) -> Iterator[Comparison]:
        timed = process_probes.seconds_to_first_result
        for kind in ("sparse", "dense"):
            environment = os.environ | {"BLOCKWRIGHT_CACHE_DIR": tempfile.mkdtemp(dir=self._folder)}
            ours = partial(timed, process_probes.OURS, str(self._file(kind)), environment)
            peer = partial(timed, process_probes.ONNX_RUNTIME, str(self._onnx), environment)
            cold, _ = ours(), peer()
            warm, other = map(
                Seconds,
                zip(*((ours(), peer()) for _ in range(self._rounds)), strict=True),
            )
            for cache, seconds in (("warm", warm), ("cold", cold)):
                name = f"Start to first result, {kind}, kernel cache {cache}"
                yield Comparison(name, "seconds", seconds, other, "ONNX Runtime fp32")

    def memory(self) -> Iterator[Comparison]:
        path, count = self._file("sparse"), self._requests
        early, peak = in_new_process(process_probes.peak_bytes, str(path), count, _LONGEST)
        name = f"Peak memory, {count:,} requests of 1 to {_LONGEST} tokens"
        yield Comparison(name, "bytes", peak, path.stat().st_size, "the file")
        yield Comparison(name, "bytes", peak, early, f"after {count // 10:,}")


CASES = "eager", "distilbert", "resnet", "dispatch", "start", "memory"


def measure(cases: Sequence[str], rounds: int, requests: int) -> Iterator[list[Comparison]]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        suite = Suite(Path(folder), rounds, requests)
        for case in cases:
            yield list(getattr(suite, case)())


def choose_cases(names: Sequence[str]) -> Sequence[str]:
    if unknown := set(names) - set(CASES):
        raise ValueError(f"--case must be one of {', '.join(CASES)}, got {min(unknown)!r}")
    return names or CASES


def as_tables(rows: Sequence[Comparison]) -> Iterator[object]:
    made = make_table("Exported models", "", "ours", "other", "which is", "other / ours")
    for row in map(vars, rows):
        show = format_seconds if row["unit"] == "seconds" else format_bytes
        ratio = f"{row['other'] / row['ours']:.2f}x"
        made.add_row(row["name"], show(row["ours"]), show(row["other"]), row["other_name"], ratio)
    yield made


def as_results(rows: Sequence[Comparison], device: str = "cpu") -> list[Result]:
    """A figure that serves in several comparisons is given once."""
    found: dict[str, Result] = {}
    for row in map(vars, rows):
        stem, unit = f"model/{row['name']}", "s" if row["unit"] == "seconds" else "B"
        gain = (
            {"gain": row["other"] / row["ours"], "peer": row["other_name"]} if unit == "s" else {}
        )
        for name, value, facts in (
            ("ours", row["ours"], gain),
            (row["other_name"], row["other"], {}),
        ):
            own = as_result(f"{stem}/{name}", value, unit=unit, device=device, facts=facts)
            found.setdefault(own.name, own)
    return list(found.values())
