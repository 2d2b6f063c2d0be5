import numpy as np
import pytest

import blockwright as bw
from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.common.blocking import Blocking
from blockwright.cpu.probes.peaks import PeakProbe, ReadProbe
from blockwright.cpu.sparse import schedule


@pytest.mark.parametrize("by_columns", [False, True])
def test_tasks_get_equal_numbers_of_blocks_from_a_lopsided_layout(by_columns):
    layout = bw.Layout(np.tri(256, dtype=bool), 16)
    partition = schedule.partition_weight(
        layout, Blocking(4, (64,), (1, 1, 1, 1), 64, 500), by_columns=by_columns
    )
    bounds = partition.bounds
    counts = [(bounds[d, a:b] - bounds[c, a:b]).sum() for a, b, c, d in partition.parts]
    assert sum(counts) == layout.nnz
    assert len(counts) == 4
    assert max(counts) - min(counts) <= 2 * 256  # a strip at each end of a share


def test_the_probes_do_the_work_that_they_claim():
    machine = this_machine(3)
    peak, read = PeakProbe(machine, steps=1000), ReadProbe(machine, 100_000)
    peak()
    read()
    # Each multiply-add adds 1 to a sum that began at 1, and each float read is 1.
    assert 2 * peak.results.sum(dtype=float) == peak.flops * 1001 / 1000
    assert 4 * read.results.sum() == read.bytes
