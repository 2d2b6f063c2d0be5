"""The machine's benchmarks at tiny sizes. The CPU stands in for a GPU. No speed is asserted."""

import sys
import types
from functools import partial
from importlib import import_module

import pynvml
import pytest
import torch
from cgroup_trees import write_tree

from blockwright.bench.job import BenchmarkJob
from blockwright.bench.kernels import jobs, training
from blockwright.bench.machine import (
    accelerator,
    cpu,
    dense_attention,
    sensors,
    sustained,
    topology,
)
from blockwright.bench.machine.bus_bandwidth import bus_factor
from blockwright.bench.models import builtin, llm
from blockwright.bench.results import MachineResults
from blockwright.bench.suite import plan
from blockwright.bench.suite.catalog import CATALOG
from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.probes import memory
from blockwright.jit import cgroups, kernel
from blockwright.jit.target import BASELINES


def findings(function, name, devices=("cpu",), scratch="", **settings):
    usual = plan.choose_benchmarks([name], full=False, flags={})[name]
    return MachineResults().add(
        function(BenchmarkJob(name, "", usual | {"rounds": 1} | settings, devices, {}, scratch))
    )


@pytest.fixture(autouse=True)
def _small_caches(monkeypatch):
    monkeypatch.setattr(cpu, "cache_bytes", lambda level: 2**14)


def test_compute_gives_all_cores_and_each():
    measured = findings(cpu.measure_compute, "compute")
    assert [result.variant for result in measured.results[1:]] == [
        f"CPU {number}" for number in topology.cpus()
    ]
    assert not measured.wrong


def test_sizes_that_a_cgroup_has_no_room_for_are_skipped(tmp_path, monkeypatch):
    files = {"0/job/memory.limit_in_bytes": 2**30, "0/job/memory.usage_in_bytes": 2**30 - 2**20}
    write_tree(tmp_path, "4:memory:/job/step", [("/", "cgroup", "rw,memory")], files)
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    measured = findings(cpu.measure_memory, "memory", sizes=[2**23], threads=[1])
    assert not measured.results
    assert [problem.reason for problem in measured.problems] == ["32 MiB of memory is not free"]


def test_memory_counts_streams_bytes_and_checks_every_kernel():
    measured = findings(cpu.measure_memory, "memory", sizes=[1000, 2**23], threads=[1, 99_999])
    moved = {
        result.name.removeprefix("memory/"): result.work / 2**23 for result in measured.results[1:]
    }
    assert moved == memory.ARRAYS_MOVED | {"copy_streaming": 2, "triad_streaming": 3}
    assert ([problem.kind for problem in measured.problems], measured.wrong) == (["skipped"], [])


def test_a_wrong_kernel_is_counted():
    arrays = memory.StreamArrays(this_machine(2), 2**16)
    assert arrays.wrong_values("triad", arrays.probe("triad")) == 0
    assert arrays.wrong_values("triad", arrays.probe("add")) == 2**13
    assert arrays.wrong_values("dot", arrays.probe("copy")) == 2


@pytest.mark.parametrize("isa", BASELINES)
def test_streaming_stores_are_marked_on_every_target(isa):
    assert "!nontemporal" in kernel.generate(memory.StreamKernel("triad", True), BASELINES[isa])


def test_a_chase_visits_every_line_once_a_lap():
    probe, seen = memory.ChaseProbe(this_machine(), 64 * 50, steps=1), set()
    for _ in range(50):
        probe()
        seen.add(probe.results[0, :2].tobytes())
    assert (len(seen), probe.wrong_values()) == (50, 0)


def test_what_does_not_fit_in_memory_is_skipped():
    for function in (cpu.measure_memory, cpu.measure_latency):
        measured = findings(
            function, function.__name__.removeprefix("measure_"), sizes=[2**43], threads=[1]
        )
        assert all(result.size != 2**43 for result in measured.results)
        assert "of memory is not free" in measured.problems[0].reason


@pytest.mark.skipif(len(topology.cpus()) < 2, reason="it needs two CPUs")
def test_two_numa_nodes_give_a_matrix(monkeypatch, tmp_path):
    before = topology.cpus()
    for node, text in enumerate((f"{before[0]}\n", f"{before[1]}-{before[1]},99999\n", "\n")):
        (tmp_path / f"node{node}").mkdir()
        (tmp_path / f"node{node}/cpulist").write_text(text)
    monkeypatch.setattr(topology, "NODES", tmp_path)
    cells = [f"node {node} to CPU {number}" for node in (0, 1) for number in before[:2]]
    for function in (cpu.measure_latency, cpu.measure_transfer):
        measured = findings(function, function.__name__.removeprefix("measure_"))
        assert [
            result.variant for result in measured.results if result.name.endswith("numa")
        ] == cells
        assert measured.wrong + measured.problems == []
    assert topology.cpus() == before


def test_the_gpus_code_on_the_cpu():
    small = {"sides": [32], "sizes": [10_000], "siblings": ["cpu"]}
    by_name = {
        name: findings(getattr(accelerator, f"measure_{name}"), name, **small)
        for name in ("compute", "memory", "latency", "transfer")
    }
    counts = [len(measured.results + measured.problems) for measured in by_name.values()]
    assert counts == [6, 5, 2, 5]
    assert not any(measured.wrong for measured in by_name.values())
    assert by_name["compute"].results[0].work == 2 * 32**3


def test_a_wrong_matrix_unit_is_counted(monkeypatch):
    monkeypatch.setattr(torch, "mm", lambda a, b, out: a @ b + 1)
    assert findings(accelerator.measure_compute, "compute", sides=[32], dtypes=["float16"]).wrong


def test_sustained_loads_devices_together_and_sees_a_late_fault(monkeypatch):
    load = partial(findings, sustained.run, "sustained", seconds=0.02, side=32)
    (result,) = load(devices=("cpu", "cpu")).results
    assert (len(result.processes), result.wrong) == (2, 0)

    def faulty(a, b, out=None):
        return a @ b if out is None else torch.add(a @ b, torch.eye(32), out=out)

    monkeypatch.setattr(sustained, "matmul", faulty)
    assert load().wrong


def test_the_cpus_sensors(monkeypatch, tmp_path):
    monkeypatch.setattr(sensors, "SYS", tmp_path)
    monkeypatch.setattr(sensors, "PROC", tmp_path)
    assert sensors.Sensors().read() == {}
    for name, text in {
        "devices/system/cpu/cpu0/cpufreq/scaling_cur_freq": "3000000",
        "class/hwmon/hwmon0/name": "k10temp",
        "class/hwmon/hwmon0/temp1_input": "61500",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert sensors.Sensors().read() == {"clock": 3e9, "temperature": 61.5}


def test_nvml_is_only_read(monkeypatch):
    class FakeNvml:
        def __getattr__(self, name):
            real = getattr(pynvml, name)
            assert name == "nvmlInit" or "Get" in name or name.isupper() or name == "__spec__"
            return (lambda *_: 0x44) if callable(real) else real

    monkeypatch.setitem(sys.modules, "pynvml", FakeNvml())
    readings = sensors.Sensors("0000:01:00.0").read()
    assert (len(readings), readings["clock"], readings["power"]) == (9, 68e6, 0.068)
    assert readings["throttles"] == ["power cap", "heat, by hardware"]


def test_what_an_amd_gpu_lacks_is_left_out(monkeypatch):
    metrics = {"current_gfxclk": 2100, "current_socket_power": "N/A", "average_socket_power": 550}
    fake_amdsmi = types.SimpleNamespace(
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handle_from_bdf=str,
        amdsmi_get_gpu_metrics_info=lambda _: metrics | {"throttle_status": "N/A"},
    )
    monkeypatch.setitem(sys.modules, "amdsmi", fake_amdsmi)
    assert sensors.Sensors("0000:01:00.0", is_amd=True).read() == {"clock": 2.1e9, "power": 550}
    monkeypatch.setitem(sys.modules, "amdsmi", None)
    assert (
        "amdsmi cannot be used" in sensors.Sensors("0000:01:00.0", is_amd=True).unavailable_reason
    )


def test_changes_in_health():
    well = {"link_width": 16, "full_link_width": 16, "corrected_errors": 1, "uncorrected_errors": 0}
    sick = well | {
        "link_width": 8,
        "corrected_errors": 4,
        "uncorrected_errors": 1,
        "throttles": ["heat"],
    }
    assert not list(sensors.compare_health("cuda:0", well, well))
    measured = MachineResults().add(sensors.compare_health("cuda:0", well, sick))
    assert (len(measured.wrong), len(measured.notes)) == (1, 3)


def test_bus_factors():
    names = "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_receive"
    assert [bus_factor(name, 8) for name in names] == [1.75, 0.875, 0.875, 0.875, 1, 1]


def test_llm_counts_output_tokens_and_skips_what_is_too_long(monkeypatch):
    tiny = {"n_layer": 1, "n_embd": 32, "n_head": 2, "n_positions": 16, "vocab_size": 64}
    monkeypatch.setattr(llm, "RANDOM_MODEL", tiny | {"eos_token_id": 1, "bos_token_id": 1})
    measured = findings(llm.run, "llm", batches=[2], inputs=[4, 99], outputs=[3])
    assert [(result.name.split("/", 3)[3], result.work) for result in measured.results] == [
        ("first token/dense", None),
        ("first token/sparse", None),
        ("generation/dense", 6),
        ("generation/sparse", 6),
    ]
    assert "the model takes 16 tokens" in str(measured.problems[0])


def test_the_kernels_jobs(monkeypatch, tmp_path):
    monkeypatch.setattr("blockwright.bench.kernels.gemm.PAUSE_SECONDS", 0)
    tiny = {"vocab_size": 99, "dim": 64, "n_heads": 2, "n_layers": 1, "hidden_dim": 320}
    monkeypatch.setattr(builtin, "DISTILBERT", tiny | {"dim": 128})
    sweeps = findings(jobs.measure_gemm, "gemm", sweep=[3, 40], fixed=8).results
    assert (len(sweeps), {result.work for result in sweeps}) == (18, {2 * 3 * 64, 2 * 40 * 64})
    linear = findings(
        jobs.measure_linear, "linear", layers=[(64, 64)], densities=[0.5], peers=False
    )
    assert [result.facts["density"] for result in linear.results if "series" in result.facts] == [
        0.5
    ]
    assert len(findings(jobs.measure_attention, "attention", lengths=[128], heads=1).results) == 4
    assert len(findings(builtin.run, "model", scratch=str(tmp_path)).results) == 2
    (tmp_path / "b").mkdir()
    cases = builtin.ModelCases(tmp_path / "b", 1, 10, "cpu:0")
    (measurement,) = cases.measure_as_module(2, torch.float32)
    assert measurement.ours > 0 < measurement.peers["dense PyTorch"]


@pytest.mark.parametrize("benchmark", CATALOG.values(), ids=list(CATALOG))
def test_the_catalogue_names_functions_that_exist(benchmark):
    for function in filter(None, (benchmark.function, benchmark.gpu_function)):
        module, _, name = function.partition(":")
        assert callable(getattr(import_module(f"blockwright.bench.{module}"), name))


@pytest.mark.parametrize(
    ("name", "settings", "count"),
    [
        ("conv", {"channels": 16, "side": 4, "batch": 1}, 8),
        ("lstm", {"hidden": 16, "steps": 2, "batch": 2}, 2),
        ("adamw", {"values": [100], "tensors": 3}, 2),
    ],
)
def test_the_training_jobs(name, settings, count):
    results = findings(getattr(training, f"measure_{name}"), name, **settings).results
    assert (len(results), results[0].facts["gain"] > 0) == (count, True)


def test_a_chase_stays_in_each_window_until_it_has_read_every_stride():
    probe = memory.ChaseProbe(this_machine(), 512 * 64, steps=1, stride=512, window=512 * 8)
    visited = []
    for _ in range(64):
        visited.append(int(probe.results.view("i8")[0, 0]))
        probe()
    strides = [(address - min(probe._cycle) // 64 * 64 + 448) // 512 for address in visited]
    assert (len(set(visited)), probe.wrong_values()) == (64, 0)
    assert all(max(strides[n : n + 8]) - min(strides[n : n + 8]) <= 8 for n in range(0, 64, 8))


def test_products_of_any_shape_and_dense_attention_count_their_work():
    products = findings(cpu.measure_compute, "compute", shapes=[(32, 21, 16), (16, 16, 16)])
    shaped = [(one.variant, one.size, one.work) for one in products.results[1:3]]
    assert shaped == [("32x21x16", None, 2 * 32 * 21 * 16), ("", 16, 2 * 16**3)]
    sizes = {"lengths": [70], "width": 32, "head_dims": [16]}
    attended = findings(dense_attention.run, "dense_attention", **sizes)
    assert {one.work for one in attended.results} == {3.5 * 4 * 2 * 70**2 * 32}
    assert (len(attended.results), products.wrong + attended.wrong) == (3, [])


def test_the_preset_is_the_guides_on_gpus_and_says_where_it_is_scaled_down(tmp_path):
    chosen = plan.choose_benchmarks([], full=False, flags={"path": str(tmp_path)}, preset="azure")
    for devices, size in (["cpu"], 2**28), (["cpu", "cuda:0", "cuda:1"], 10 * 2**30):
        jobs, remarks = plan.make_jobs(chosen, devices)
        by_place = {(job.name, job.device): job for job in jobs}
        assert (by_place["disk", "disk"]["size"], by_place["disk", "disk"]["depth"]) == (size, 255)
        assert by_place["dense_attention", "cpu"]["lengths"] == [1024]
        assert (
            "On the CPU, dense_attention is scaled down to attention over 1,024 tokens." in remarks
        )
    assert by_place["dense_attention", "cuda:1"]["lengths"] == [8192]
    assert (802816, 192, 768) in by_place["compute", "cuda:0"]["shapes"]
    assert [job.environment["NCCL_ALGO"] for job in jobs if job.environment] == [
        "Tree",
        "Ring",
        "NVLS",
        "NVLSTree",
    ]
