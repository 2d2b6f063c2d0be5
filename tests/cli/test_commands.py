import json
from importlib.metadata import version

import processes
import pytest

from blockwright.bench.kernels import gemm
from blockwright.tuning import store

SMALL = ["bench", "linear", "--layer", "96x64", "--density", "0.5", "--rounds", "1", "--rows", "8"]


def test_doctor(command, monkeypatch, tmp_path):
    monkeypatch.setenv("BLOCKWRIGHT_CACHE_DIR", str(tmp_path / "[bold]"))
    status, out, _ = command("doctor")
    assert status == 0
    assert [line.split()[0] for line in out.splitlines()[:4]] == [
        "CPU",
        "Target",
        "Threads",
        "Kernel",
    ]
    assert str(tmp_path / "[bold]") in out
    facts = json.loads(command("doctor", "--json")[1])
    assert facts["versions"]["torch"] == version("torch")
    assert facts["kernel_cache"]["writable"]
    assert facts["machine_search"] == {"state": "off", "winners": {}}


def test_without_pytorch_doctor_works_and_bench_names_the_extra():
    out, err = processes.run(
        """
        import sys
        sys.modules["torch"] = None
        from blockwright.cli import main

        for sys.argv[1:] in (["doctor"], ["bench", "linear"]):
            try:
                main()
            except SystemExit as ended:
                print("status", ended.code)
        """
    )
    assert out.endswith("status 0\nstatus 2\n")
    assert "[torch] extra" in err


@pytest.mark.slow
def test_bench_linear_counts_only_the_blocks_present(command):
    status, out, _ = command(*SMALL, "--rows", "1", "--json")
    results = json.loads(out)["results"]
    assert status == 0
    flops = [result["work"] for result in results if result["name"].endswith("forward/ours")]
    assert flops == [8 * 96 * 64, 96 * 64] * 2
    assert sum("/overheads/" in result["name"] for result in results) == 7


def test_bench_linear_prints_every_cell_and_the_means(command):
    status, out, _ = command(*SMALL, "--no-peers", "--no-overheads")
    assert status == 0
    assert sum(line.split()[:4] == ["96", "64", "50%", "8"] for line in out.splitlines()) == 2
    assert "Geometric means" in out


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--block", "16by1", "--block takes a size"),
        ("--block", "256", "block sides must be from 1 to 128"),
        ("--layer", "0x8", "--layer takes a size"),
        ("--layer", "1000000", "the limit"),
        ("--density", "20", "at most 1, got 20"),
        ("--density", "1e-9", "nothing to time"),
        ("--rows", "0", "at least 1"),
    ],
)
def test_bad_input_exits_with_2(command, option, value, message):
    status, out, err = command("bench", "linear", option, value)
    assert (status, out) == (2, "")
    assert message in err


def test_bench_gemm_gives_errors_beside_times(command, monkeypatch):
    monkeypatch.setattr("blockwright.bench.kernels.gemm.cache_bytes", lambda level: 1)
    monkeypatch.setattr("blockwright.bench.kernels.gemm.PAUSE_SECONDS", 0)
    shapes = "--shape", "8x40x24:nt", "--shape", "130x140x9:TN"
    status, out, _ = command("bench", "gemm", *shapes, "--rounds", "1", "--json")
    results = json.loads(out)["results"]
    assert status == 0
    ours = [result for result in results if result["name"].endswith("/ours")]
    assert [(r["name"].split("/")[1], sorted(r["facts"]["peer_errors"])) for r in ours] == [
        ("small", ["NumPy", "torch"]),
        ("packed", ["ONNX Runtime"]),
        ("float16", ["torch"]),
        ("bfloat16", ["torch"]),
        ("large", ["NumPy", "torch"]),
    ]
    assert len(results) == 12
    errors = [(r["facts"]["error"], *r["facts"]["peer_errors"].values()) for r in ours]
    assert all(0 < error < 1e-2 for group in errors for error in group)
    status, out, _ = command("bench", "gemm", "--case", "one-row", "--rounds", "1")
    assert (status, out.count("reading")) == (0, 4)


def test_bench_gemm_ships_deepbench_and_is_quick_by_default():
    shapes = gemm.deepbench_shapes()
    assert (len(shapes), shapes[0]) == (78, (16, 1760, 1760, "NN"))
    assert len(gemm.choose_cases(["small", "large"], [], full=True)) == 78
    quick = gemm.choose_cases([], [], full=False)
    assert {case for case, _ in quick} == set(gemm.CASES)
    assert len(quick) < 40


def test_a_wrong_result_in_a_benchmark_exits_with_1(command, monkeypatch):
    monkeypatch.setattr(gemm, "matmul", lambda a, b, out: a @ b * 1.01)
    status, out, err = command("bench", "gemm", "--shape", "8", "--case", "small")
    assert (status, out) == (1, "")
    assert "is off by" in err


def test_tune_stores_a_winner_for_each_product(command, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "path", lambda _: tmp_path / "tuning.json")
    products = "--gemm", "8x32x32:NT", "--linear", "8x32x32", "--packed", "1x32x256"
    status, out, _ = command("tune", *products, "--storage", "int8", "--rounds", "1", "--json")
    store.winners.cache_clear()
    classes = [result["shape_class"] for result in json.loads(out)]
    assert status == 0
    assert [name.split()[0] for name in classes] == [
        "gemm",
        "forward",
        "input_grad",
        "sampled",
        "forward",
    ]
    assert sorted(json.loads((tmp_path / "tuning.json").read_text())["winners"]) == sorted(classes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench gemm --case tiny", "a case must be one of"),
        ("bench gemm --shape 8x8", "--shape takes a size such as 16x3072x768"),
        ("bench gemm --shape 8:XY", "an op must be one of"),
        ("bench gemm --shape 99999", "past the limit"),
        ("bench gemm --shape 8 --case large", "no shape suits"),
        ("tune --gemm 99999", "past the limit"),
        ("tune --linear 8 --density 0", "above 0"),
        ("tune --dtype int8", "the dtype must be one of"),
    ],
)
def test_bad_products_exit_with_2(command, arguments, message):
    status, out, err = command(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err
