"""Trained models on real texts, from raw text to result, beside OpenVINO and ONNX Runtime."""

import copy
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from blockwright.bench import kernel_sampling
from blockwright.bench.kernel_sampling import Measurement
from blockwright.bench.models import TEXT_ACTIVATIONS, text_peers
from blockwright.bench.models.text_peers import Peer
from blockwright.bench.models.text_pipeline import TextPipeline
from blockwright.bench.models.text_samples import Item, TextSamples, Workload
from blockwright.bench.sampling import MedianSeconds
from blockwright.core.errors import WrongResultError
from blockwright.finishing.precision import Precision
from blockwright.layout import patterns
from blockwright.nn import Linear
from blockwright.runtime import Program, load
from blockwright.tasks import Task
from blockwright.tasks.measures import correlation, mean_cosine, share_equal

PRUNED = "int8, pruned to 80% in 16x4"
_BLOCK, _DENSITY = (16, 4), 0.2
_PAUSE_SECONDS = 0.1  # ONNX Runtime's threads spin for tens of milliseconds
# Of the root mean square error. They are to catch what is plainly wrong, and "float" may be bf16.
_TOLERANCES = {"int8": 0.5, "float": 0.1}
_PRUNED_CHECKS = 4

RunItems = Callable[[Sequence[Item]], np.ndarray]


class TextTiming(NamedTuple):
    model: str
    variant: str
    """Our activations, or `PRUNED`."""
    workload: Workload
    measurement: Measurement


class TextQuality(NamedTuple):
    model: str
    contender: str
    measure: str
    value: float


class _Setting(NamedTuple):
    """A contender, and how it is run."""

    library: str
    mode: str = ""
    batch_size: int = 0

    def __str__(self) -> str:
        return f"{self.library} {self.mode}" + f" x{self.batch_size}" * (self.batch_size > 1)


def _run_program(program: Program, items: Sequence[Item]) -> np.ndarray:
    name = next(iter(program.outputs))
    if len(items) == 1:
        return program(*items[0])[name]
    results = program.map(item if len(item) > 1 else item[0] for item in items)
    return np.stack([outputs[name] for outputs in results])


def _prune(pipeline: TextPipeline) -> TextPipeline:
    """Only the encoder's layers, which are those in a list, and not the head."""
    body = copy.deepcopy(pipeline.body)
    for seed, (name, layer) in enumerate(list(body.named_modules())):
        if isinstance(layer, nn.Linear) and any(map(str.isdigit, name.split("."))):
            layout = patterns.random(layer.weight.shape, _BLOCK, _DENSITY, seed=seed)
            body.set_submodule(name, Linear.from_dense(layer, layout))
    return replace(pipeline, body=body)


def _is_reranker(task: Task) -> bool:
    return task.has_score and not task.has_label_names


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values, dtype=float).mean()))


class _ModelBenchmark:
    def __init__(
        self, pipeline: TextPipeline, samples: TextSamples, rounds: int, scratch: Path
    ) -> None:
        self._pipeline, self._rounds, self._scratch = pipeline, rounds, scratch
        self._threads, as_pairs = torch.get_num_threads(), _is_reranker(pipeline.task)
        self._workloads = samples.make_workloads(
            as_pairs, pipeline.max_tokens, pipeline.count_tokens
        )
        self.calibration = [*map(pipeline.make_batch, samples.make_calibration_batches(as_pairs))]
        self._expected = {w.name: pipeline.run_in_torch(w.items) for w in self._workloads}
        # One text's logits may be near zero, so errors are relative to those of all the texts.
        self._magnitude = _root_mean_square(np.concatenate([*self._expected.values()]))

    def _export(self, pipeline: TextPipeline, variant: str, activations: str) -> RunItems:
        path = self._scratch / f"{variant}.bwx"
        pipeline.export(pipeline.body, path, Precision.parse(None, None, activations))
        return partial(_run_program, load(path, threads=self._threads))

    def _check(self, name: str, output: np.ndarray, expected: np.ndarray, precision: str) -> None:
        is_same_shape = output.shape == expected.shape
        error = _root_mean_square(output - expected) / self._magnitude if is_same_shape else np.inf
        if not error <= _TOLERANCES[precision]:
            raise WrongResultError(f"{self._pipeline.name} in {name} is off by {error:.1e}")

    def _export_pruned(self) -> RunItems:
        """A random pattern ruins the model, so it is checked against its own form in PyTorch."""
        pruned = _prune(self._pipeline)
        run = self._export(pruned, "pruned", "int8")
        items = [item for w in self._workloads for item in w.items[:_PRUNED_CHECKS]]
        self._check(PRUNED, run(items), pruned.run_in_torch(items), "int8")
        return run

    def _time(
        self, runs: Mapping[_Setting, RunItems], items: Sequence[Item], rounds: int
    ) -> dict[_Setting, MedianSeconds]:
        calls = {setting: partial(run, items) for setting, run in runs.items()}
        return kernel_sampling.measure(calls, rounds=rounds, seconds=0.15, pause=_PAUSE_SECONDS)

    def _choose_settings(
        self, peers: Sequence[Peer], workload: Workload
    ) -> dict[_Setting, RunItems]:
        """The peers' settings that may be the fastest. Timing all in full would take hours."""
        runs: dict[_Setting, RunItems] = {
            _Setting(peer.library, peer.mode, size): partial(
                self._pipeline.run, peer.run_batches, size
            )
            for peer in peers
            if workload.is_corpus or not peer.needs_corpus
            for size in workload.batch_sizes
        }
        if not workload.is_corpus:
            return runs
        times = self._time(runs, workload.items[::2], rounds=1)
        ranked = sorted(runs, key=times.__getitem__)
        best_of_each = {setting.library: setting for setting in reversed(ranked)}
        # One turn is noisy, so the runner-up gets another chance.
        return {setting: runs[setting] for setting in (*ranked[:2], *best_of_each.values())}

    def _score(self, contender: str, outputs: Mapping[str, np.ndarray]) -> Iterator[TextQuality]:
        corpora = [workload for workload in self._workloads if workload.is_corpus]
        rows, expected = (
            np.concatenate([side[corpus.name] for corpus in corpora])
            for side in (outputs, self._expected)
        )
        quality, task = partial(TextQuality, self._pipeline.name, contender), self._pipeline.task
        if task.pools_tokens:
            yield quality("mean cosine", mean_cosine(rows, expected))
        elif not _is_reranker(task):
            yield quality("same label", share_equal(rows.argmax(1), expected.argmax(1)))
            for corpus in corpora:
                if corpus.labels and rows.shape[1] == 2:
                    predicted = outputs[corpus.name].argmax(1)
                    yield quality("SST-2 accuracy", share_equal(predicted, np.array(corpus.labels)))
        else:
            yield quality("score correlation", correlation(rows, expected))

    def score_reference(self) -> Iterator[TextQuality]:
        return self._score("PyTorch float32", self._expected)

    def measure(
        self, activations: Sequence[str], precision: str, peer_folder: Path
    ) -> Iterator[TextTiming | TextQuality]:
        """Our programs with these activations, beside the peers in `precision`."""
        peers = list(text_peers.load(peer_folder, precision, self._threads))
        ours = {_Setting("ours", a): self._export(self._pipeline, a, a) for a in activations}
        pruned = {_Setting("ours", PRUNED): self._export_pruned()} if precision == "int8" else {}
        outputs: dict[str, dict[str, np.ndarray]] = {}
        for workload in self._workloads:
            peer_runs, items = self._choose_settings(peers, workload), workload.items
            results = {setting: run(items) for setting, run in (ours | peer_runs).items()}
            for setting, result in results.items():
                name = f"{setting} ({precision}, {workload.name})"
                self._check(name, result, self._expected[workload.name], precision)
            contenders = ours | (pruned if workload.is_corpus else {}) | peer_runs
            times = self._time(contenders, items, self._rounds)
            slowest_first = sorted(peer_runs, key=times.__getitem__, reverse=True)
            best = {f"{setting.library} {precision}": setting for setting in slowest_first}
            for name, setting in ({str(setting): setting for setting in ours} | best).items():
                outputs.setdefault(name, {})[workload.name] = results[setting]
            yield from self._compare(workload, times, best)
        for name, by_workload in outputs.items():
            yield from self._score(name, by_workload)

    def _compare(
        self,
        workload: Workload,
        times: Mapping[_Setting, float],
        best_peers: Mapping[str, _Setting],
    ) -> Iterator[TextTiming]:
        model, tokens = self._pipeline.name, sum(map(self._pipeline.count_tokens, workload.items))
        for setting in (setting for setting in times if setting.library == "ours"):
            others = (
                {"ours dense": _Setting("ours", "int8")} if setting.mode == PRUNED else best_peers
            )
            figures = {"ours": times[setting]} | {name: times[s] for name, s in others.items()}
            fastest = min(others.values(), key=times.__getitem__)
            facts = {"texts": len(workload.items), "tokens": tokens, "peer_setting": str(fastest)}
            name = f"{model}/{setting.mode}/{workload.name}"
            yield TextTiming(model, setting.mode, workload, Measurement(name, figures, facts=facts))


def measure(
    pipelines: Iterable[TextPipeline],
    samples: TextSamples,
    activations: Sequence[str],
    rounds: int,
    peer_files: Path | None,
) -> Iterator[list[TextTiming | TextQuality]]:
    """A list for each model. The peers' converted files are kept in `peer_files`, if given."""
    if peer_files:
        peer_files.mkdir(parents=True, exist_ok=True)
    for pipeline in pipelines:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            benchmark = _ModelBenchmark(pipeline, samples, rounds, Path(scratch))
            folder = text_peers.convert(
                pipeline, benchmark.calibration, peer_files or Path(scratch)
            )
            figures: list[TextTiming | TextQuality] = [*benchmark.score_reference()]
            for precision in dict.fromkeys(TEXT_ACTIVATIONS[name] for name in activations):
                matching = [name for name in activations if TEXT_ACTIVATIONS[name] == precision]
                figures += benchmark.measure(matching, precision, folder)
            yield figures
