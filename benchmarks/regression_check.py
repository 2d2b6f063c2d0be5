"""How often `blockwright compare` raises a false alarm, and how often it catches a real slowdown.

The suite's linear benchmark runs again and again: as it is, and in between from a copy of the code
in which the sparse layer multiplies some rows twice, enough to take 30% longer. Each plain run is
compared with the next run of both kinds. Usage: regression_check.py FOLDER [TRIES]
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
from functools import partial
from operator import truediv
from pathlib import Path

import torch

import blockwright
from blockwright.core import timing
from blockwright.tuning import background

SUITE = """
[linear]
blocks = "16x1"
densities = 0.2
rows = 120
peers = false
"""
WATCHED = "linear/16x1 blocks, 768x3072, 20%/forward/ours"
EXTRA_WORK = """

_linear = linear


def linear(x, *others):
    _linear(x.detach()[:{rows}], *others)
    return _linear(x, *others)
"""


def choose_extra_rows():
    """As many as come nearest to 30% more time, going by turns in one process."""
    layout = blockwright.patterns.random((3072, 768), (16, 1), 0.2, seed=0)
    x, values = torch.randn(120, 768), layout.pack(torch.randn(layout.shape))

    def with_extra(rows):
        if rows:
            blockwright.linear(x.detach()[:rows], values, layout)
        blockwright.linear(x, values, layout)

    turns = timing.interleave(
        {n: partial(with_extra, n) for n in range(0, 41, 4)}, rounds=40, seconds=0.01
    )
    ratios = {n: statistics.median(map(truediv, times, turns[0])) for n, times in turns.items()}
    rows = min(ratios, key=lambda n: abs(ratios[n] - 1.3))
    print(f"{rows} more rows take {ratios[rows] - 1:.0%} longer.", flush=True)
    return rows


def run(*arguments, source=None):
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    command = [sys.executable, "-m", "blockwright", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def main(folder, tries=20):
    background.finish()
    folder = Path(folder).absolute()
    slowed = folder / "slowed"
    shutil.copytree(Path(blockwright.__file__).parent, slowed / "blockwright")
    with (slowed / "blockwright/bench/kernels/linear.py").open("a") as file:
        file.write(EXTRA_WORK.format(rows=choose_extra_rows()))
    (folder / "suite.toml").write_text(SUITE)

    def measure(name, source=None):
        path = folder / f"{name}.json"
        run("bench", folder / "suite.toml", "-o", path, source=source).check_returncode()
        return path

    alarms, caught, same = 0, 0, measure("plain-0")
    for attempt in range(int(tries)):
        base, slow, same = (
            same,
            measure(f"slow-{attempt}", slowed),
            measure(f"plain-{attempt + 1}"),
        )
        alarms += run("compare", base, same).returncode != 0
        changes = json.loads(run("compare", base, slow, "--json").stdout)[0]["changes"]
        change = next(change for change in changes if change["name"] == WATCHED)
        caught += change["verdict"] == "slower"
        slowdown = f"{change['slowdown']:+.0%}"
        print(
            f"{attempt + 1} tries: {alarms} false alarms, {caught} caught ({slowdown})", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
