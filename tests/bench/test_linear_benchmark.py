"""What the benchmark counts and compares. Nothing here depends on how long anything takes."""

import pytest
import torch

import blockwright as bw
from blockwright.bench.kernel_sampling import Measurement
from blockwright.bench.kernels import gpu_report, linear, sparse_peers


def case_times(**changes):
    fields = {
        "block": (16, 1), "ins": 1, "outs": 1, "density": 1.0, "rows": 1, "flops": 100, "bytes": 40,
        "peak_flops_per_second": 100.0, "read_bytes_per_second": 20.0, "forward_seconds": 4.0,
        "training_seconds": 6.0, "dense_seconds": 8.0, "evicted_seconds": 10.0,
        "best_peer": "SciPy", "peer_seconds": {"SciPy": 12.0}, "evicted_peer_seconds": 15.0,
    }  # fmt: skip
    return linear.LinearCaseTimes(**fields | changes)


def test_ratios_and_their_means():
    assert case_times().ratios == {
        "forward_of_peak": 0.25,
        "training_of_peak": 0.5,
        "forward_of_roofline": 0.5,
        "over_dense": 2,
        "over_best_peer": 3,
        "evicted_of_peak": 0.1,
        "evicted_over_best_peer": 1.5,
    }
    means = linear.geometric_means([case_times(), case_times(forward_seconds=1.0, best_peer=None)])
    assert means["forward_of_peak"] == pytest.approx(0.5)
    assert means["over_best_peer"] is None


@pytest.mark.parametrize("block", [(16, 1), (32, 32)])
@pytest.mark.parametrize("rows", [1, 5])
def test_every_form_of_every_peer_gives_the_right_product(block, rows):
    layout = bw.patterns.random((64, 96), block, 0.5, seed=0)
    values, x = layout.pack(torch.randn(64, 96)), torch.randn(rows, 96)
    expected, names = x @ layout.unpack(values).T, set()
    for name, prepare in sparse_peers.SparsePeers(layout, values).list_forms(x):
        assert linear._is_product(prepare()(), expected), name
        names.add(name)
    wanted = {"torch CSR", "SciPy", "oneMKL"} | ({"torch BSR"} if block == (32, 32) else set())
    assert names == wanted - set(sparse_peers.missing_peers())


def test_the_break_even_density_is_where_the_times_meet():
    cases = [Measurement("a", {"ours": 0.2 + 2 * d, "dense": 1.0}, density=d) for d in (0.1, 0.5)]
    assert gpu_report.break_even_densities(cases) == {"a": pytest.approx(0.4)}


def test_a_wrong_product_is_not_timed(monkeypatch):
    monkeypatch.setattr(linear, "linear", lambda *args: bw.linear(*args) * 1.01)
    grid = linear.LinearGrid([(16, 1)], [(32, 32)], [0.5], [4])
    with pytest.raises(linear.WrongResultError):
        list(linear.measure(grid, rounds=1, with_peers=False))
