"""Programs on a GPU, against the same programs on the CPU. With none, the CPU stands in for it."""

import json
import pickle
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import command
from programs import assembled

import blockwright as bw
from blockwright.exporter import on_device
from blockwright.runtime import LayerError

__all__ = ["command"]

pytestmark = pytest.mark.gpu

STORED = Path(__file__).parents[1] / "program/version_1.bwx"
IDS = np.arange(18).reshape(2, 9) % 10
IMAGE = np.linspace(-1, 2, 36, dtype=np.float32).reshape(2, 2, 3, 3)


class HostEvent:
    def __init__(self, **_):
        self.synchronize = lambda: None

    def record(self):
        self.time = time.perf_counter()

    def elapsed_time(self, later):
        return 1e3 * (later.time - self.time)


@pytest.fixture(autouse=True)
def ranges(monkeypatch):
    """The NVTX ranges that are opened, and None for each that is closed."""
    marks = []
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", marks.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: marks.append(None))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if not torch.cuda.is_available():
        monkeypatch.setattr(on_device, "require_gpu", lambda *_: torch.device("cpu", 0))
        monkeypatch.setattr(torch.cuda, "Event", HostEvent)
    return marks


def assert_same(found, wanted, tolerance=1e-5):
    assert list(found) == list(wanted)
    for name, array in wanted.items():
        assert (type(found[name]), found[name].dtype) == (np.ndarray, array.dtype)
        np.testing.assert_allclose(found[name], array, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.1)])
def test_calls_futures_threads_and_pickles_give_the_cpus_results(dtype, tolerance):
    wanted = bw.runtime.load(STORED)(IDS, IMAGE)
    program = bw.runtime.load(STORED, device="cuda", dtype=dtype)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(program, [IDS] * 6, [IMAGE] * 6))
    results += (
        program.submit(IDS, image=IMAGE).result(),
        pickle.loads(pickle.dumps(program))(IDS, IMAGE),
    )
    for found in results:
        assert_same(found, wanted, tolerance)
    assert (program.counters.requests, program._requests.state.engine.plans) == (7, 0)


@pytest.mark.parametrize(
    "inputs",
    [
        (IDS + 1, IMAGE),
        (IDS - 1, IMAGE),
        (IDS[0], IMAGE),
        (IDS, IMAGE.astype(float)),
        (IDS,),
        ("a",),
    ],
)
def test_errors_are_the_cpus(inputs):
    errors = []
    for device in ("cpu", "cuda"):
        with pytest.raises((ValueError, TypeError)) as raised:
            bw.runtime.load(STORED, device=device)(*inputs)
        errors.append((raised.type, str(raised.value)))
    assert errors[0] == errors[1]


def on_the_gpu(*lines):
    return bw.runtime.assemble(*assembled(*lines).disassemble(), device="cuda")


def test_a_failure_spoils_only_the_outputs_that_depend_on_it():
    lines = ["%q = floor_div(int64(7), %a)", "%r = add(%q, %b)", "%s = add(%b, %b)"]
    program = on_the_gpu(["%a: int64[]", "%b: int64[]"], lines, ["%r", "%s"])
    lost = Future()
    lost.set_exception(KeyError("lost"))
    for first, error in ((0, LayerError), (0, LayerError), (0, LayerError), (lost, KeyError)):
        future = program.submit(first, 4)
        assert future["s"].result() == 8
        assert isinstance(future["r"].exception(), error)
    assert program(2, 4) == {"r": 7, "s": 8}


def test_a_profile_times_each_operator_within_an_nvtx_range(ranges):
    program = bw.runtime.load(STORED, device="cuda")
    program(IDS, IMAGE)
    assert not ranges
    profile = program.profile(IDS, IMAGE)
    assert "words gather" in ranges
    assert len(ranges) == 2 * ranges.count(None) == 2 * len(profile.kernels)
    assert "gather words" in profile.table(by_layer=True)


def test_the_commands(command, tmp_path):
    program = assembled(["%x: float32[n, 2]"], ["%y = mul(%x, %x)"], ["%y"], sizes=["n"])
    program.save(file := tmp_path / "square.bwx")
    (data := tmp_path / "in.jsonl").write_text('{"x": [1, 2]}\n{"x": [3, 4]}\n')
    status, out, err = command("run", file, data, "--device", "cuda", "--dtype", "float16")
    assert (status, [json.loads(line)["y"] for line in out.splitlines()]) == (
        0,
        [[1, 4], [9, 16]],
    ), err
    options = "--data", data, "--seconds", 0, "--batch-size", 2, "--json"
    status, out, err = command("bench", "model", file, *options, "--device", "cuda")
    (result,) = json.loads(out)["results"]
    assert (status, result["device"].endswith(":0"), result["variant"]) == (0, True, "float32")
    for arguments, cause in (
        (("run", file, data, "--dtype", "float16"), "only for a GPU"),
        (
            ("run", file, data, "--device", "cuda", "--dtype", "int8"),
            "bfloat16, float16 or float32",
        ),
        (("run", file, data, "--device", "cuda", "--ray"), "takes no --device"),
        (("bench", "model", "--device", "cuda"), "only to a FILE"),
    ):
        status, _, err = command(*arguments)
        assert (status, cause in " ".join(err.split())) == (2, True), err


@pytest.mark.parametrize(("device", "cause"), [("cuda:99", "PyTorch sees"), ("gpu", "must be cpu")])
def test_a_device_that_is_not_there_is_named(device, cause, monkeypatch):
    monkeypatch.undo()
    with pytest.raises(ValueError, match=cause):
        bw.runtime.load(STORED, device=device)
