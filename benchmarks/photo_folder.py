"""From a folder of JPEGs to labels, beside transformers' pipeline in float32.

    python benchmarks/photo_folder.py FILE MODEL PHOTOS

FILE is an export of MODEL. The pipeline gets the batch size and the loader that suit it best.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import transformers

import blockwright as bw
from blockwright.core import timing
from blockwright.jit.target import cpu_model

SETTINGS = (1, 0), (8, 0), (8, 1)  # the batch size, and the processes that decode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("file", "model", "photos"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    found = Path(arguments.photos).iterdir()
    paths = sorted(str(path) for path in found if path.suffix.lower() in (".jpg", ".jpeg"))
    theirs = transformers.pipeline("image-classification", arguments.model)
    runs = {"ours": partial(bw.pipeline(arguments.file), paths)} | {
        f"batches of {size}, {workers} workers": partial(
            theirs, paths, batch_size=size, num_workers=workers
        )
        for size, workers in SETTINGS
    }
    labels = [[best["label"] for best, *_ in run()] for run in list(runs.values())[:2]]
    seconds = timing.medians(runs, rounds=3, seconds=0, pause=0.2)
    for name, taken in seconds.items():
        print(f"{name}: {len(paths) / taken:.1f} pictures a second")
    ours, same = seconds.pop("ours"), np.mean(np.equal(*labels))
    print(f"{min(seconds.values()) / ours:.2f}x, with {same:.1%} of the labels, on {cpu_model()}")


if __name__ == "__main__":
    main()
