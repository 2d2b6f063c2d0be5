"""The dense int8 product as a share of the peak of the CPU's vector dot products.

    python benchmarks/integer_products.py [--rows 128 512 2048]

The layers are those of MiniLM and of BERT-base. A product takes float32 and gives float32, so its
time includes rounding the inputs, and scaling the sums.
"""

import argparse
import itertools
import statistics
from functools import partial

import numpy as np

from blockwright.bench import sampling
from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.common.dtypes import aligned_empty
from blockwright.cpu.integer import launch, quantising
from blockwright.cpu.probes.dots import DotPeakProbe
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit.scalars import f32, q8
from blockwright.jit.scratch import Scratch
from blockwright.jit.target import cpu_model
from blockwright.weights.blocks import cut_into_strips
from blockwright.weights.table import formats_for

LAYERS = [
    (ins * width, outs * width)
    for width in (384, 768)
    for ins, outs in ((1, 3), (1, 1), (1, 4), (4, 1))
]


def aligned(array):
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def prepare(rows, ins, outs, machine):
    """A checked call, and what it needs to stay alive."""
    random = np.random.default_rng(0)
    weight, x = random.standard_normal((outs, ins), "f"), random.standard_normal((rows, ins), "f")
    _, layout, values, scales = formats_for("int8")["int8"].store(
        cut_into_strips(weight), outs, None
    )
    described = SparseCall(layout, f32, rows, ins, outs, storage=q8)
    call = launch.forward(
        described, None, machine, formats_for("int8")["int8"].sum_outputs(values, layout)
    )
    scratch, y = Scratch(call.scratch_bytes), aligned_empty((rows, outs), x.dtype)
    call = call.bind(scratch=scratch.address, inputs=aligned(x), values=aligned(values), outputs=y)
    call = call.bind(scales=scales, bias=None, gate=None, residual=None)
    run = partial(machine.pool.run, call.packer()())
    run()
    wanted = quantising.reference(x[-1:]) @ weight.T
    assert np.linalg.norm(y[-1:] - wanted) < 0.02 * np.linalg.norm(wanted)
    return run, (call, scratch)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[128, 512, 2048])
    machine, shares = this_machine(), []
    peak = DotPeakProbe(machine)
    print(f"On {cpu_model()}, with {machine.threads} threads and {machine.target.dot_product}.")
    for rows, (ins, outs) in itertools.product(parser.parse_args().rows, LAYERS):
        run, _operands = prepare(rows, ins, outs, machine)
        times = sampling.measure({"ours": run, "peak": peak}, rounds=7, seconds=0.03)
        rate, most = 2 * rows * ins * outs / times["ours"], peak.operations / times["peak"]
        shares.append(rate / most)
        print(f"{rows}x{ins}x{outs}: {shares[-1]:.0%} of {most / 1e9:.0f} GOP/s")
    print(f"Geometric mean {statistics.geometric_mean(shares):.1%}, and at worst {min(shares):.0%}")


if __name__ == "__main__":
    main()
