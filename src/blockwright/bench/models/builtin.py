"""Exported models beside ONNX Runtime, and what the runtime costs besides its kernels.

Weights and patterns are seeded and random, since speed does not depend on what was learned.
"""

import copy
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from blockwright.bench import gpu_timing, kernel_sampling
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.kernel_sampling import Measurement
from blockwright.bench.models import BUILTIN_CASES, onnx_peer, process_probes
from blockwright.bench.processes import in_new_process
from blockwright.bench.report.tables import make_table
from blockwright.bench.results import Finding, Problem, Result
from blockwright.bench.sampling import MedianSeconds
from blockwright.core.errors import WrongResultError
from blockwright.core.extras import install_advice
from blockwright.core.units import format_quantity
from blockwright.exporter.exporting import export
from blockwright.exporter.module import to_module
from blockwright.finishing.trials import relative_error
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
_MAX_TOKENS = 128
_PAUSE_SECONDS = 0.1  # ONNX Runtime's threads spin for tens of milliseconds
_TOLERANCES = {"fp32": 1e-3, "int8": 0.5}

# A title, our model and its arithmetic, and the peer's arithmetic.
_PAIRINGS = (
    ("80% sparse", "sparse", "fp32", "fp32"),
    ("80% sparse", "sparse", "fp32", "int8"),
    ("80% sparse in 16x4, int8", "sparse 16x4", "int8", "int8"),
    ("Dense", "dense", "fp32", "fp32"),
    ("Dense, int8", "dense", "int8", "int8"),
)


class _ProductChain(nn.Module):
    """Tiny products, each of which needs the last one's whole result."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = [torch.linalg.qr(torch.randn(32, 32))[0].contiguous() for _ in range(8)]

    def forward(self, x: Tensor) -> Tensor:
        for weight in self.weights * (CHAIN // 8):
            x = F.linear(x, weight)
        return x


class _Contender(NamedTuple):
    run: Callable[..., Any]
    reference_model: nn.Module
    """The model that it must agree with."""
    precision: str = "fp32"


class ModelCases:
    """Each case is a method that yields measurements with one peer each."""

    def __init__(self, folder: Path, rounds: int, requests: int, device: str = "cpu") -> None:
        self._folder, self._rounds, self._requests = folder, rounds, requests
        self._threads, self._device = torch.get_num_threads(), device
        torch.manual_seed(0)

    @cached_property
    def _models(self) -> dict[str, Any]:
        config = transformers.DistilBertConfig(**DISTILBERT)
        models = {"dense": transformers.DistilBertForSequenceClassification(config).eval()}
        is_cpu = self._device == "cpu"
        blocks = {"sparse": (16, 1), "sparse 16x4": (16, 4)} if is_cpu else {"sparse": (64, 64)}
        for variant, block in blocks.items():
            models[variant] = copy.deepcopy(models["dense"])
            encoder = models[variant].distilbert.transformer
            for seed, (name, layer) in enumerate(list(encoder.named_modules())):
                if isinstance(layer, nn.Linear):
                    layout = patterns.random(layer.weight.shape, block, _DENSITY, seed=seed)
                    encoder.set_submodule(name, Linear.from_dense(layer, layout))
        return models

    def _draw_inputs(self, *lengths: int) -> dict[str, Tensor]:
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        ids = torch.randint(1, self._models["dense"].config.vocab_size, mask.shape)
        return {"input_ids": ids * mask, "attention_mask": mask}

    def _export(self, variant: str, activations: str = "float32") -> Path:
        path = self._folder / f"{variant}-{activations}.bwx"
        if not path.exists():
            model = self._models[variant]
            export(model, (), path, kwargs=self._draw_inputs(9, 5), activations=activations)
        return path

    @cached_property
    def _onnx_path(self) -> Path:
        path = self._folder / "dense.onnx"
        return onnx_peer.export(self._models["dense"], self._draw_inputs(9, 5), path)

    def _check_and_time(
        self, contenders: dict[Any, _Contender], inputs: dict[str, Tensor]
    ) -> dict[Any, MedianSeconds]:
        arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
        models = {contender.reference_model for contender in contenders.values()}
        with torch.no_grad():
            expected = {model: model(**inputs).logits.numpy() for model in models}
        for name, (run, model, precision) in contenders.items():
            output = run(**arrays)
            logits = output["logits"] if isinstance(output, dict) else output
            if not (error := relative_error(logits, expected[model])) <= _TOLERANCES[precision]:
                raise WrongResultError(f"{name} is off by {error:.1e}")
        calls = {name: partial(contender.run, **arrays) for name, contender in contenders.items()}
        return kernel_sampling.measure(
            calls, rounds=self._rounds, seconds=0.15, pause=_PAUSE_SECONDS
        )

    def measure_eager(self) -> Iterator[Measurement]:
        """Against the dense model in PyTorch, which needs no other peer."""
        dense, inputs = self._models["dense"], self._draw_inputs(_MAX_TOKENS)

        def run_dense(**_: np.ndarray) -> Any:
            with torch.inference_mode():
                return dense(**inputs).logits.numpy()

        program = load(self._export("sparse"), threads=self._threads)
        ours = _Contender(program, self._models["sparse"])
        times = self._check_and_time({"ours": ours, "peer": _Contender(run_dense, dense)}, inputs)
        yield _compare(f"80% sparse, {_MAX_TOKENS} tokens", "dense PyTorch", *times.values())

    def measure_as_module(self, batch: int, dtype: torch.dtype) -> Iterator[Measurement]:
        """The program as a module on the device, against the dense model there."""
        device, timer = gpu_timing.select_device(self._device)
        module = to_module(self._export("sparse"), cuda_graphs=device.type == "cuda")
        tokens = self._draw_inputs(*[_MAX_TOKENS] * batch)
        inputs = {name: tensor.to(device) for name, tensor in tokens.items()}
        dense, sparse = (self._models[variant].to(device, dtype) for variant in ("dense", "sparse"))
        module = module.to(device, dtype)
        calls = {"ours": partial(module, **inputs), "peer": partial(dense, **inputs)}
        with torch.no_grad():
            pair = calls["ours"]()["logits"], sparse(**inputs).logits
            error = relative_error(*(logits.float().cpu().numpy() for logits in pair))
            if not error <= max(1e-3, 32 * torch.finfo(dtype).eps):
                raise WrongResultError(f"the program as a module is off by {error:.1e}")
            times = kernel_sampling.measure(
                calls, rounds=self._rounds, timer=timer, normalised=False
            )
        name = f"80% sparse, {batch} texts of {_MAX_TOKENS} tokens"
        yield _compare(name, "dense PyTorch", *times.values())

    def measure_distilbert(self) -> Iterator[Measurement]:
        dense, contenders = self._models["dense"], {}
        for _, variant, precision, _ in _PAIRINGS:
            path = self._export(variant, "int8" if precision == "int8" else "float32")
            program = load(path, threads=self._threads)
            contenders[variant, precision] = _Contender(program, self._models[variant], precision)
        fused = onnx_peer.fuse_transformer(self._onnx_path, dense.config.n_heads, dense.config.dim)
        for graph, fp32_path in (("plain", self._onnx_path), ("fused", fused)):
            for precision, path in (("fp32", fp32_path), ("int8", onnx_peer.quantise(fp32_path))):
                session = onnx_peer.load(path, self._threads)
                contenders[precision, graph] = _Contender(session, dense, precision)
        mixed = np.linspace(8, _MAX_TOKENS, 32).astype(int).tolist()
        batches = {"16 tokens": [16], "128 tokens": [128], "32 texts of 8 to 128 tokens": mixed}
        for title, lengths in batches.items():
            times = self._check_and_time(contenders, self._draw_inputs(*lengths))
            for name, variant, precision, peer_precision in _PAIRINGS:
                ours = times[variant, precision]
                peer = min(times[peer_precision, graph] for graph in ("plain", "fused"))
                yield _compare(f"{name}, {title}", f"ONNX Runtime {peer_precision}", ours, peer)

    def measure_resnet(self) -> Iterator[Measurement]:
        config = transformers.ResNetConfig(**RESNET_18)
        model = transformers.ResNetForImageClassification(config).eval()
        image, path = {"pixel_values": torch.randn(1, 3, 224, 224)}, self._folder / "resnet.bwx"
        export(model, (), path, kwargs=image)
        onnx_path = onnx_peer.export(model, image, path.with_suffix(".onnx"))
        peer = _Contender(onnx_peer.load(onnx_path, self._threads), model)
        ours = _Contender(load(path, threads=self._threads), model)
        times = self._check_and_time({"ours": ours, "peer": peer}, image)
        yield _compare("ResNet-18, one image", "ONNX Runtime fp32", *times.values())

    def measure_dispatch(self) -> Iterator[Measurement]:
        chain, x, path = _ProductChain(), torch.randn(1, 32), self._folder / "chain.bwx"
        export(chain, (x,), path, dynamic_shapes=[None])
        program = load(path, threads=self._threads)
        kernels = len(program.profile(x.numpy()).kernels)
        with torch.inference_mode():
            calls = {"ours": partial(program, x.numpy()), "PyTorch eager": partial(chain, x)}
            times = kernel_sampling.measure(calls, rounds=self._rounds, seconds=0.06)
        yield Measurement(f"A chain of {kernels:,} tiny kernels", times)

    def measure_start(self) -> Iterator[Measurement]:
        for variant in ("sparse", "dense"):
            environment = os.environ | {"BLOCKWRIGHT_CACHE_DIR": tempfile.mkdtemp(dir=self._folder)}
            time_script = partial(process_probes.time_first_result, environment=environment)
            ours = partial(time_script, process_probes.OUR_SCRIPT, str(self._export(variant)))
            peer = partial(time_script, process_probes.ONNX_RUNTIME_SCRIPT, str(self._onnx_path))
            cold, _ = ours(), peer()
            turns = [(ours(), peer()) for _ in range(self._rounds)]
            warm, peer_seconds = map(MedianSeconds, zip(*turns, strict=True))
            for cache, seconds in (("warm", warm), ("cold", cold)):
                name = f"Start to first result, {variant}, kernel cache {cache}"
                yield _compare(name, "ONNX Runtime fp32", seconds, peer_seconds)

    def measure_memory(self) -> Iterator[Measurement]:
        path, count = self._export("sparse"), self._requests
        early, peak = in_new_process(
            process_probes.measure_peak_bytes, str(path), count, _MAX_TOKENS
        )
        name = f"Peak memory, {count:,} requests of 1 to {_MAX_TOKENS} tokens"
        yield Measurement(name, {"ours": peak, "the file": path.stat().st_size}, unit="B")
        yield Measurement(name, {"ours": peak, f"after {count // 10:,}": early}, unit="B")


def _compare(name: str, peer: str, our_seconds: float, peer_seconds: float) -> Measurement:
    return Measurement(name, {"ours": our_seconds, peer: peer_seconds})


def measure(cases: Sequence[str], rounds: int, requests: int) -> Iterator[list[Measurement]]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model_cases = ModelCases(Path(folder), rounds, requests)
        for case in cases:
            yield list(getattr(model_cases, f"measure_{case}")())


def run(job: BenchmarkJob) -> Iterator[Finding]:
    """The suite's form of this benchmark."""
    model_cases = ModelCases(Path(job.scratch), job["rounds"], 1000, job.device)
    if job.device != "cpu":
        yield from as_results(model_cases.measure_as_module(32, torch.float16), job.device)
        return
    for case in job["cases"]:
        if case in ("distilbert", "resnet", "start") and not onnx_peer.is_installed():
            reason, remedy = "ONNX Runtime is not installed", install_advice("peers")
            yield Problem(f"model/{case}", "skipped", reason, remedy)
        else:
            yield from as_results(getattr(model_cases, f"measure_{case}")())


def choose_cases(names: Sequence[str]) -> Sequence[str]:
    if unknown := set(names) - set(BUILTIN_CASES):
        known = ", ".join((*BUILTIN_CASES, "texts"))
        raise ValueError(f"--case must be one of {known}, got {min(unknown)!r}")
    return names or BUILTIN_CASES


def as_results(measurements: Iterable[Measurement], device: str = "cpu") -> list[Result]:
    """A figure that serves in several measurements is given once."""
    results: dict[str, Result] = {}
    for measurement in measurements:
        for result in measurement.as_results(f"model/{measurement.name}", device=device):
            results.setdefault(result.name, result)
    return list(results.values())


def as_tables(measurements: Sequence[Measurement]) -> Iterator[object]:
    table = make_table("Exported models", "", "ours", "other", "which is", "other / ours")
    for measurement in measurements:
        ours, other = (format_quantity(n, measurement.unit) for n in measurement.figures.values())
        ratio = f"{measurement.gain:.2f}x"
        table.add_row(measurement.name, ours, other, measurement.best_peer, ratio)
    yield table
