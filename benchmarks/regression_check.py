"""How often `blockwright compare` cries wolf, and how often it catches a real slowdown.

Each try runs the suite's linear benchmark three times: twice as it is, and once from a copy of
the source in which the sparse layer does 30% more work. Usage: regression_check.py FOLDER [TRIES]
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import blockwright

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
    _linear(x.detach()[: len(x) * 3 // 10], *others)
    return _linear(x, *others)
"""


def run(*arguments, source=None):
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    command = [sys.executable, "-m", "blockwright", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def main(folder, tries=20):
    folder = Path(folder).absolute()
    slowed = folder / "slowed"
    shutil.copytree(Path(blockwright.__file__).parent, slowed / "blockwright")
    with (slowed / "blockwright/bench/linear.py").open("a") as file:
        file.write(EXTRA_WORK)
    (folder / "suite.toml").write_text(SUITE)
    alarms = caught = 0
    for attempt in range(int(tries)):
        base, same, slow = (folder / f"{attempt}-{name}.json" for name in ("base", "same", "slow"))
        for path, source in ((base, None), (same, None), (slow, slowed)):
            run("bench", folder / "suite.toml", "-o", path, source=source).check_returncode()
        alarms += run("compare", base, same).returncode != 0
        changes = json.loads(run("compare", base, slow, "--json").stdout)[0]["changes"]
        change = next(own for own in changes if own["name"] == WATCHED)
        caught += change["verdict"] == "slower"
        seen = f"{change['slowdown']:+.0%}"
        print(f"{attempt + 1} tries: {alarms} false alarms, {caught} caught ({seen})", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
