"""The benchmarks and the tuner at a tiny size. With no GPU, the CPU stands in for the device."""

import json
import sys
import time

import pytest
import torch
from commands import command

import blockwright as bw
from blockwright.gpu import tuned
from blockwright.gpu.common import timing
from blockwright.gpu.common.device import gpu_of
from blockwright.gpu.dense.tiles import uses_triton_gemm
from blockwright.ops import devices
from blockwright.tuning import search, store

__all__ = ["command"]

pytestmark = pytest.mark.gpu
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = "--device", "cuda", "--dtype", "float16", "--rounds", 1


@pytest.fixture
def _device(monkeypatch):
    def on_the_host(run, *_):
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    if DEVICE == "cpu":
        monkeypatch.setattr(devices, "is_on_gpu", lambda _: True)
        monkeypatch.setattr(devices, "require_gpu", lambda *_: torch.device("cpu"))
        monkeypatch.setattr(timing, "seconds_per_call", on_the_host)


@pytest.mark.usefixtures("_device")
@pytest.mark.parametrize(
    ("arguments", "peer"),
    [
        (
            ["linear", "--layer", 64, "--rows", 8, "--block", 32, "--density", 0.5, "--density", 1],
            "dense",
        ),
        (["attention", "--length", 64, "--heads", 1, "--no-flex"], "dense causal SDPA"),
        (["gemm", "--shape", "4x64x64:NT"], "vendor"),
    ],
)
def test_benchmarks(command, arguments, peer):
    status, out, err = command("bench", *arguments, *ON_GPU, "--json")
    assert status == 0, err
    names = [result["name"].rpartition("/")[2] for result in json.loads(out)["results"]]
    assert names.count("ours") == names.count(peer) > 0
    assert peer in command("bench", *arguments, *ON_GPU)[1]


@pytest.mark.usefixtures("_device")
def test_a_benchmark_that_is_cut_short_has_shown_and_saved_its_rows(command, tmp_path):
    shapes = "--shape", "4x64x64", "--shape", "999x64x64"
    status, out, err = command("bench", "gemm", *shapes, *ON_GPU, "-o", tmp_path / "rows.json")
    assert (status, "at most 64 rows" in err, "x vendor" in out) == (2, True, True)
    assert len(json.loads((tmp_path / "rows.json").read_text())["results"]) == 2


@pytest.mark.usefixtures("_device")
def test_matmul_leaves_the_vendor_only_while_ours_is_faster(command, monkeypatch, tmp_path):
    monkeypatch.setenv("BLOCKWRIGHT_CACHE_DIR", str(tmp_path))
    store.winners.cache_clear()
    a, b = torch.ones(4, 64, device=DEVICE).half(), torch.ones(64, 64, device=DEVICE).half()
    for gain in (1.0, 2.0, 0.5):
        monkeypatch.setattr(search, "_race", lambda *_, gain=gain: (1.0, gain))
        status, _, err = command(
            "tune",
            "--gemm",
            "4x64x64",
            "--linear",
            "4x32x32",
            "--block",
            16,
            "--density",
            0.5,
            *ON_GPU,
        )
        assert status == 0, err
        store.winners.cache_clear()
        assert uses_triton_gemm(store.winners(gpu_of(a))[tuned.dense_class(a, b)]) == (gain > 1)
    store.winners.cache_clear()


def test_a_missing_gpu_or_a_missing_triton_is_named(command, monkeypatch):
    status, _, err = command("bench", "gemm", "--device", "cuda:99")
    assert (status, "cannot be used" in err) == (2, True)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(devices, "is_on_gpu", lambda _: True)
    devices.gpu_module.cache_clear()
    with pytest.raises(ImportError, match=r"needs triton.*\[gpu\] extra"):
        bw.linear(torch.ones(1, 8), torch.ones(1, 8, 8), bw.Layout([[1]], 8))
