"""Files from `blockwright optimize`, against OpenVINO and ONNX Runtime on the original in int8.

    python benchmarks/optimized_against_peers.py MODEL FILE... --eval DATA --datasets FOLDER

Each contender goes from raw text to outputs, on a seeded sample of the texts of `--eval`. The peers
are converted, calibrated and batched as in `blockwright bench model --case texts`.
"""

import argparse
import random
import tempfile
from collections import deque
from functools import partial
from pathlib import Path

import torch

import blockwright as bw
from blockwright.bench.models import openvino_peer, text_peers
from blockwright.bench.models.text_pipeline import TextPipeline
from blockwright.bench.models.text_samples import TextSamples
from blockwright.core.timing import medians
from blockwright.tasks.datasets import DataOptions
from blockwright.workflows.export import ExportSettings, load_source

TOKENS, PAUSE_SECONDS = 16_000, 0.1


def run_peer(pipeline, peer, size, items):
    encodings = sorted(pipeline._encode(items), key=len)
    peer.run_batches(pipeline._pad(encodings[at : at + size]) for at in range(0, len(items), size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--eval", type=Path, required=True)
    parser.add_argument("--datasets", type=Path, required=True, help="what calibrates the peers")
    parser.add_argument("--peer-files", type=Path, help="keep the converted models here")
    options = parser.parse_args()
    for package in ("openvino", "nncf"):
        openvino_peer.import_without_telemetry(package)
    source = load_source(ExportSettings(options.model), print)
    model, task = source.model, source.task
    pooling, name = model.head if task.pools_tokens else None, Path(options.model).name
    pipeline = TextPipeline(
        name, task, model.module, pooling, model.tokenizer, model.prompt, model.max_tokens, print
    )
    every = source.read_dataset(options.eval, DataOptions(candidates=10)).items
    items, tokens = [], 0
    for item in random.Random(0).sample(list(every), len(every)):
        if tokens < TOKENS:
            items.append(tuple(item))
            tokens += pipeline.count_tokens(item)
    batches = TextSamples(options.datasets).make_calibration_batches(len(items[0]) == 2)
    with tempfile.TemporaryDirectory() as scratch:
        (parent := options.peer_files or Path(scratch)).mkdir(parents=True, exist_ok=True)
        folder = text_peers.convert(pipeline, list(map(pipeline.make_batch, batches)), parent)
        peers = {
            f"{peer.library} {peer.mode} x{size}": partial(run_peer, pipeline, peer, size)
            for peer in text_peers.load(folder, "int8", torch.get_num_threads())
            for size in ((1, 8, 32) if tokens < 64 * len(items) else (1, 2, 8))
        }
        trials = {name: partial(run, items[::4]) for name, run in peers.items()}
        rough = medians(trials, rounds=1, pause=PAUSE_SECONDS)
        calls = {name: partial(peers[name], items) for name in sorted(rough, key=rough.get)[:3]}
        for file in options.files:
            calls[file.name] = lambda program=bw.runtime.load(file): deque(program.map(items), 0)  # noqa: B008
        seconds = medians(calls, rounds=7, pause=PAUSE_SECONDS)
    fastest = min(seconds[name] for name in seconds.keys() & peers.keys())
    print(f"{len(items)} items of {tokens:,} tokens")
    for name, taken in seconds.items():
        print(f"{name:32} {len(items) / taken:8.1f} a second {fastest / taken:6.2f}x")


if __name__ == "__main__":
    main()
