import math
import os

import processes
import pytest
from cgroup_trees import V2, write_tree

from blockwright.jit import cgroups, cpus

NO_LIMIT_IN_V1 = 9223372036854771712


def v1(controllers, root="/"):
    return root, "cgroup", f"rw,{controllers}"


def v1_quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


QUOTAS = {
    "v2 parent": (
        "0::/a/b",
        V2,
        {"0/a/b/cpu.max": "max 100000", "0/a/cpu.max": "75000 50000"},
        1.5,
    ),
    "v2 child": ("0::/a", V2, {"0/a/cpu.max": "50000 100000", "0/cpu.max": "200000 100000"}, 0.5),
    "v2 container": ("0::/", V2, {"0/cpu.max": "400000 100000"}, 4),
    "v2 neighbour": ("0::/a", V2, {"0/b/cpu.max": "100000 100000"}, math.inf),
    "v2 outside the namespace": ("0::/../a", V2, {"0/cpu.max": "100000 100000"}, math.inf),
    "v2 colon": ("0::/pod:cri:1", V2, {"0/pod:cri:1/cpu.max": "200000 100000"}, 2),
    "v1 hybrid": (
        "3:cpuset:/other\n2:cpuacct,cpu:/job\n0::/",
        [v1("cpuset"), v1("cpu,cpuacct"), *V2],
        v1_quota("1/job", 50000) | v1_quota("1/other", 1000),
        0.5,
    ),
    "v1 inside a container": (
        "2:cpu:/docker/c0ffee/job",
        [v1("cpu", "/docker/c0ffee")],
        v1_quota("0", 400000) | v1_quota("0/job", 200000),
        2,
    ),
    "v1 another's mount": ("2:cpu:/a", [v1("cpu", "/b")], v1_quota("0", 100000), math.inf),
    "v1 unlimited": ("2:cpu:/", [v1("cpu")], v1_quota("0", -1), math.inf),
    "nothing mounted": ("0::/", [], {}, math.inf),
}


@pytest.mark.parametrize("name", QUOTAS)
def test_the_tightest_cpu_quota_counts(name, tmp_path, monkeypatch):
    *tree, expected = QUOTAS[name]
    monkeypatch.setattr(cgroups, "PROCESS", write_tree(tmp_path, *tree))
    assert cgroups.cpu_quota() == expected


MEMORY = {
    "v2 cached files are free": (
        "0::/",
        V2,
        {
            "0/memory.max": 1000,
            "0/memory.current": 900,
            "0/memory.stat": "anon 300\nfile 600\nshmem 100\ninactive_file 400\nactive_file 100",
        },
        (1000, 600),
    ),
    "v2 neighbours fill the parent": (
        "0::/a/b",
        V2,
        {
            "0/a/b/memory.max": 500,
            "0/a/b/memory.current": 100,
            "0/a/memory.max": 1000,
            "0/a/memory.current": 800,
        },
        (500, 200),
    ),
    "v2 past its throttle": (
        "0::/",
        V2,
        {"0/memory.max": "max", "0/memory.high": 700, "0/memory.current": 750},
        (700, 0),
    ),
    "v2 unlimited": ("0::/", V2, {"0/memory.max": "max", "0/memory.current": 5}, (math.inf,) * 2),
    "v1 parent": (
        "4:memory:/job/step\n0::/",
        [v1("memory"), *V2],
        {
            "0/job/step/memory.limit_in_bytes": NO_LIMIT_IN_V1,
            "0/job/memory.limit_in_bytes": 1000,
            "0/job/memory.usage_in_bytes": 500,
            "0/job/memory.stat": "inactive_file 0\ntotal_inactive_file 200",
        },
        (1000, 700),
    ),
    "v1 limit above the container": (
        "4:memory:/task/c0ffee",
        [v1("memory", "/task/c0ffee")],
        {
            "0/memory.limit_in_bytes": NO_LIMIT_IN_V1,
            "0/memory.usage_in_bytes": 100,
            "0/memory.stat": "cache 0\nhierarchical_memory_limit 1000",
        },
        (1000, 900),
    ),
    "v1 unlimited": (
        "4:memory:/",
        [v1("memory")],
        {"0/memory.limit_in_bytes": NO_LIMIT_IN_V1},
        (math.inf,) * 2,
    ),
}


@pytest.mark.parametrize("name", MEMORY)
def test_the_tightest_memory_limit_counts(name, tmp_path, monkeypatch):
    *tree, expected = MEMORY[name]
    monkeypatch.setattr(cgroups, "PROCESS", write_tree(tmp_path, *tree))
    assert cgroups.memory_limit() == expected


def test_a_system_without_cgroups_has_no_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    assert (cgroups.cpu_quota(), *cgroups.memory_limit()) == (math.inf,) * 3


@pytest.fixture
def set_quota(monkeypatch):
    """On a machine with 8 CPUs."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    return lambda quota: monkeypatch.setattr(cgroups, "cpu_quota", lambda: quota)


@pytest.mark.parametrize(("quota", "expected"), [(math.inf, 8), (20, 8), (2.5, 3), (0.1, 1)])
def test_the_pool_is_sized_by_affinity_and_quota(set_quota, quota, expected):
    set_quota(quota)
    assert cpus.usable_cpus() == expected


@pytest.mark.parametrize(
    ("quota", "settings", "added"),
    [
        (2.5, {}, {"OMP_NUM_THREADS": "3"}),
        (2.5, {"OMP_NUM_THREADS": ""}, {"OMP_NUM_THREADS": "3"}),
        (2.5, {"OMP_NUM_THREADS": "6"}, {}),
        (2.5, {"MKL_NUM_THREADS": "6"}, {}),
        (8, {}, {}),
        (math.inf, {}, {}),
    ],
)
def test_libraries_are_limited_only_by_a_quota_and_never_against_the_user(
    set_quota, monkeypatch, quota, settings, added
):
    set_quota(quota)
    monkeypatch.setattr(os, "environ", dict(settings))
    cpus.limit_library_threads()
    assert os.environ == settings | added


@pytest.mark.skipif(cpus.usable_cpus() < 2, reason="it needs two CPUs")
def test_a_command_keeps_pytorch_and_numpy_within_the_quota(tmp_path, monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    write_tree(tmp_path, "0::/", V2, {"0/cpu.max": "50000 100000", "0/memory.max": 2**32})
    out, _ = processes.run(
        f"""
        import contextlib, pathlib, sys, threadpoolctl
        from blockwright.cli import main
        from blockwright.jit import cgroups

        cgroups.PROCESS, sys.argv[1:] = pathlib.Path({str(tmp_path)!r}), ["doctor"]
        with contextlib.suppress(SystemExit):
            main()
        print("Pools:", set(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))
        """
    )
    assert "PyTorch operators use 1 of" in out
    assert "CPUs: 0.5; memory: 4 GiB" in out
    assert "Pools: {1}" in out
