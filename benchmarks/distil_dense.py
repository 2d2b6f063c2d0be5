"""The alternative to `blockwright optimize`: keep some whole layers, and distil for as long.

    python benchmarks/distil_dense.py MODEL DATA --layers 3 --time 30m -o dense.bwx

It has optimize's teacher, batches, loss and learning rate, and trains on all of DATA for all of the
time. The layers that it keeps are evenly spaced. Score its file with `blockwright evaluate`.
"""

import argparse
import copy
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from blockwright.finishing.precision import Precision
from blockwright.formats.options import parse_duration
from blockwright.prune.branches import find_branches
from blockwright.workflows.export import ExportSettings, load_source
from blockwright.workflows.optimizing.batches import stream_batches
from blockwright.workflows.optimizing.data import read_data
from blockwright.workflows.optimizing.readout import find_readout
from blockwright.workflows.optimizing.settings import OptimizeSettings
from blockwright.workflows.optimizing.student import Student
from blockwright.workflows.optimizing.teacher import make_teacher

EXPORT_SECONDS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--layers", type=int, required=True)
    parser.add_argument("--time", default="30m")
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    deadline = time.monotonic() + parse_duration(options.time, "--time") - EXPORT_SECONDS
    source, int8 = (
        load_source(ExportSettings(options.model), print),
        Precision.parse(None, None, "int8"),
    )
    data = read_data(
        source, OptimizeSettings(options.model, options.data, options.output, 0, 1), print
    )
    batches = stream_batches(source.model, data.items, data.extra, seed=0)
    probe = next(batches)
    branches = find_branches(source.module, partial(source.module, **probe))
    readout = find_readout(source.model, branches[-1].reader, probe)

    module, stack = copy.deepcopy(source.module), readout.last_layer.rpartition(".")[0]
    layers = module.get_submodule(stack)
    kept = np.linspace(0, len(layers) - 1, options.layers).round().astype(int)
    module.set_submodule(stack, nn.ModuleList(layers[number] for number in kept))
    module.config.num_hidden_layers = len(kept)
    own = readout._replace(last_layer=f"{stack}.{len(kept) - 1}")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "teacher.bwx")
        teacher = make_teacher(source.model, readout, batches, int8, file, torch.device("cpu"))
        student = Student(module, (), own, source.task)
        student.train(teacher, deadline - time.monotonic(), lambda: None)
    source.write(module, options.output, int8, data.items)


if __name__ == "__main__":
    main()
