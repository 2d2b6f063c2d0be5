"""Two one-thread Ray workers against one, in turns, on the lines of a text file.

python benchmarks/ray_scaling.py model.bwx texts.txt
"""

import argparse
import statistics
import time
from pathlib import Path

import ray

import blockwright as bw
from blockwright.tuning import background


def measure_rates(
    program: bw.runtime.Program, texts: list[str], workers: int
) -> tuple[float, float]:
    """Texts a second: from the first result on, and with the workers' start."""
    data = ray.data.from_items(
        [{"text": text} for text in texts], override_num_blocks=len(texts) // 128
    )
    began, arrivals = time.perf_counter(), []
    scored = bw.runtime.map_dataset(program, data, columns=["text"], batch_size=16, workers=workers)
    for batch in scored.iter_batches(batch_size=None, prefetch_batches=0):
        arrivals.append((time.perf_counter(), len(batch["text"])))
    # Each worker's first batch was computed before the clock starts.
    (start, _), (end, _), rest = arrivals[workers - 1], arrivals[-1], arrivals[workers:]
    return sum(count for _, count in rest) / (end - start), len(texts) / (end - began)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program")
    parser.add_argument("texts", type=Path)
    parser.add_argument("--count", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    background.finish()
    program = bw.runtime.load(arguments.program)
    texts = (arguments.texts.read_text().splitlines() * arguments.count)[: arguments.count]
    with bw.runtime.local_ray(cpus=2):
        ray.data.DataContext.get_current().enable_progress_bars = False
        turns = [
            [measure_rates(program, texts, workers) for workers in (1, 2)]
            for _ in range(arguments.rounds)
        ]
    for index, name in enumerate(("running", "with start-up")):
        one, two = (statistics.median(turn[place][index] for turn in turns) for place in (0, 1))
        print(f"{name}: {one:.0f} and {two:.0f} texts a second, {two / one:.2f}x")
