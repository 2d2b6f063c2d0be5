"""Runs that a tool made with different settings are kept apart, and each is read as it was set."""

import json
import re
import shutil
import subprocess

import pytest
import synthetic_logs as synthetic

from blockwright.bench import result_files
from blockwright.bench.comparing.settings import label_variants

needs_fio = pytest.mark.skipif(not shutil.which("fio"), reason="fio is not installed")


@pytest.fixture
def read(tmp_path):
    def from_text(text, name="a.log"):
        (tmp_path / name).write_text(text)
        return label_variants([result_files.read(tmp_path / name)])[0]

    return from_text


@pytest.fixture
def compare_folders(command, tmp_path):
    def run(base, new, *flags):
        for side, files in (("base", base), ("new", new)):
            (tmp_path / side).mkdir()
            for name, text in files.items():
                (tmp_path / side / f"{name}.log").write_text(text)
        status, out, err = command("compare", tmp_path / "base", tmp_path / "new", "--json", *flags)
        assert out, err
        return status, json.loads(out)[0]

    return run


def variants(parsed):
    return list(dict.fromkeys(result.variant for result in parsed.results))


def slower(comparison):
    return {change["variant"] for change in comparison["changes"] if change["verdict"] == "slower"}


@pytest.mark.parametrize("layout", [0, 3])
@pytest.mark.parametrize(
    ("second", "variant"),
    [
        ("put_n2_w16_z64_512B", "PE=2 W=16 Z=64"),
        ("put_n4_w1_z64", "PE=4 W=1 Z=64"),
        ("put_n2_w1_z1024_512B.retry", "PE=2 W=1 Z=1024"),
        ("put_n2_w1_z64_v4096B", "PE=2 W=1 Z=64, max=v4096"),
    ],
)
def test_rocshmem_finds_a_regression_in_one_file(compare_folders, layout, second, variant):
    def run(slowdown):
        first = synthetic.rocshmem(layout)
        return {"put_n2_w1_z64_512B": first, second: synthetic.rocshmem(layout, slowdown)}

    status, comparison = compare_folders(run(0.2), run(0.4))
    assert (status, slower(comparison), len(comparison["changes"])) == (1, {variant}, 10)


def test_rocshmem_matches_settings_in_file_names_with_those_in_titles(compare_folders):
    names = {groups: f"put_n2_w{groups}_z64_512B" for groups in (1, 4)}
    base = {name: synthetic.rocshmem(2, groups) for groups, name in names.items()}
    new = {
        name: synthetic.rocshmem(4, groups**2).replace("W=4", f"W={groups}")
        for groups, name in names.items()
    }
    status, comparison = compare_folders(base, new, "--fail-on-missing")
    assert (status, slower(comparison), comparison["only_in_base"]) == (1, {"PE=2 W=4 Z=64"}, [])


def test_two_sweeps_are_not_matched_where_a_third_ends(compare_folders):
    short = "".join(synthetic.rocshmem(2).splitlines(True)[:3])
    base = {"put_n2_w1_z1": synthetic.rocshmem(2), "put_n2_w1_z1024": short}
    new = {"put_n2_w8_z1": synthetic.rocshmem(2, 3), "put_n2_w1_z1024": short}
    status, comparison = compare_folders(base, new)
    assert (status, len(comparison["changes"]), len(comparison["only_in_base"])) == (0, 1, 5)


def test_rocshmem_logs_keep_their_settings_when_joined(read):
    logs = [synthetic.rocshmem_command(f"put_n2_w{w}_z1") + synthetic.rocshmem(2) for w in (1, 8)]
    init = synthetic.rocshmem_command("init_n2_w1_z1") + "### Creating Test: Init ###\n"
    parsed = read("".join([init, *logs, logs[1].replace("heap", "host")]))
    assert variants(parsed) == ["PE=2 W=1 Z=1", "PE=2 W=8 Z=1", "PE=2 W=8 Z=1, buffer=host"]
    assert [(problem.name, problem.kind) for problem in parsed.problems] == [
        ("rocshmem/Init", "skipped")
    ]


@pytest.mark.parametrize("layout", [0, 3])
def test_each_table_of_a_rocshmem_test_is_of_another_type(read, layout):
    first, second = synthetic.rocshmem(layout), synthetic.rocshmem(layout, 2)
    assert variants(read(first + second.partition("\n")[2])) == ["", "table=2"]
    assert [len(result.samples) for result in read(first + second).results] == [2] * 5


def test_a_rocshmem_test_that_is_not_timed_is_skipped(read):
    head = "".join(synthetic.rocshmem(4).splitlines(True)[:2])
    (problem,) = read(head + "8    8    1    0.00    inf    inf\n").problems
    assert (problem.kind, problem.reason) == ("skipped", "it was not timed")


@pytest.mark.parametrize("has_ranks", [True, False])
@pytest.mark.parametrize(
    ("test", "factors", "groups"),
    [
        ("all_reduce", (1, 1.5), 2),
        ("all_reduce_bias", (1, 1.5), 1),
        ("alltoallv", (1, 0.75), 1),
        ("hypercube", (0.75, 0.75), 1),
    ],
)
def test_nccl_ranks_times_and_rates(read, test, factors, groups, has_ranks):
    text = synthetic.nccl(test=test, factors=factors, groups=groups)
    parsed = read(text if has_ranks else re.sub(r"#  Rank.*\n", "", text))
    assert (variants(parsed), parsed.notes) == (["4 ranks"], [])
    for result in parsed.results:
        time = synthetic.seconds_for(result.size)
        assert (result.seconds, result.value, result.facts["algorithm_bytes"]) == pytest.approx(
            (time, factors[1] * result.size / time, factors[0] * result.size), rel=1e-3
        )


def test_an_unnamed_hypercube_is_known_by_its_equal_rates(read):
    text = synthetic.nccl(test="hypercube", factors=(0.75, 0.75)).partition("\n")[2]
    assert read(text).results[0].name == "collectives/hypercube/out_of_place"


@pytest.mark.parametrize(
    ("banner", "blank", "place"),
    [
        ("#      in-place   \n", "", "in_place"),
        ("", "", "in_place"),
        ("#      out-of-place   \n", "", "out_of_place"),
        ("#   out-of-place      in-place\n", " " * 32, "in_place"),
    ],
)
def test_nccl_rows_with_one_half(read, banner, blank, place):
    """rccl-tests drops the other half's headings too. nccl-tests leaves its columns blank."""
    text = re.sub(r"(?<= -1)(?: +\S+){4}", blank, synthetic.nccl())
    text = text.replace("#  size", f"{banner}#  size")
    text = text if blank else text.replace("  time  algbw  busbw #wrong", "", 1)
    whole = read(synthetic.nccl()).results
    assert read(text).results == [result for result in whole if result.name.endswith(f"/{place}")]


def test_a_remark_before_the_first_line_hides_no_name(read):
    text = synthetic.nccl(test="alltoallv", factors=(1, 0.75))
    assert read("On gfx942 architecture, using FNUZ FP8 types" + text) == read(text)


@pytest.mark.parametrize(
    ("text", "old", "new", "label"),
    [
        (synthetic.nccl(), "graph: 0", "graph: 20", "graph=20"),
        (synthetic.nccl(), "agg iters: 1", "agg iters: 8", "agg_iters=8"),
        (synthetic.nccl(), "nThread 1 nGpus 1", "nThread: 1 nGpus: 4", "nGpus=4"),
        (synthetic.nccl(), "#  size", "# Blocking Enabled: wait\n#  size", "blocking=1"),
        (synthetic.nccl(), " time ", " cputime ", "cputime=1"),
        (synthetic.nccl(), "   -1 ", "   2 ", "root=2"),
        (synthetic.nccl(), "node-a device  3", "node-b device  3", "nodes=2"),
        (synthetic.nccl(), synthetic.nccl(), synthetic.nccl(groups=2), "groups=2"),
        (synthetic.babelstream(), "HIP", "OpenCL", "implementation=OpenCL"),
        (synthetic.babelstream(), "Function", "Using HIP device B\nFunction", "device=B"),
        (synthetic.fio(), '"bs"', '"iodepth": "64", "bs"', "iodepth=64"),
        (synthetic.fio(), '"bs"', '"filename": "/dev/b", "bs"', "filename=/dev/b"),
        (synthetic.gbench(), '"host_name"', '"executable": "a/b", "host_name"', "executable=b"),
        (synthetic.nvbandwidth_multinode(), "tray-2", "tray-1", "nodes=2"),
    ],
    ids=lambda text: "" if len(text) > 30 else text,
)
def test_other_settings_are_no_repeats_and_get_a_warning(
    command, read, tmp_path, text, old, new, label
):
    other = text.replace(old, new)
    alone, both = read(text), read(text + other, "both.log")
    assert len({result.key for result in both.results}) == 2 * len(alone.results)
    assert sum(result.variant.endswith(label) for result in both.results) == len(alone.results)
    assert label not in "".join(variants(read(other, "b.log")))
    status, out, _ = command("compare", tmp_path / "a.log", tmp_path / "b.log")
    assert status == 0
    assert re.search(f"The settings differ: .*{label}", out)


def test_a_run_with_one_setting_meets_its_partner_among_several(compare_folders):
    def graphed(slowdown):
        return synthetic.nccl(slowdown).replace("graph: 0", "graph: 1")

    status, comparison = compare_folders(
        {"a": synthetic.nccl(), "b": graphed(0.5)}, {"b": graphed(1)}
    )
    assert (status, slower(comparison)) == (1, {"4 ranks, graph=1"})
    assert {result["variant"] for result in comparison["only_in_base"]} == {"4 ranks"}


def test_nvbandwidth_over_several_nodes(read):
    text = synthetic.nvbandwidth_multinode()
    parsed = read(text)
    assert (parsed.hosts, parsed.notes, parsed.problems) == (["tray-1"], [], [])
    assert [(result.device, result.variant, result.value) for result in parsed.results] == [
        ("cuda:0", "", 700e9),
        ("cuda:1", "", 710e9),
        ("cuda:2", "GPU 2 -> GPU 10", 390e9),
        ("cuda:10", "GPU 10 -> GPU 2", 395.5e9),
    ]
    assert read(re.sub(r"SUM (.*)", r"&&&& PERF \1 +GB/s", text)) == parsed


def test_nvbandwidth_names_its_host(read):
    text = synthetic.nvbandwidth().replace("\n", "\n\nbox-1\nDevice 0: GPU (0:1:0)\n\n", 1)
    assert read(text).hosts == ["box-1"]


@pytest.fixture
def run_fio(tmp_path):
    def run(options):
        start = "fio --thread --output-format=json --name=a --filename=data --size=1m --rw=randrw"
        words = f"{start} {options}".split()
        return subprocess.run(
            words, cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout

    return run


@needs_fio
@pytest.mark.parametrize(
    ("options", "requests"),
    [
        ("--unified_rw_reporting=mixed", {"mixed": 4096}),
        ("--unified_rw_reporting=both --bs=8k", {"read": 8192, "write": 8192, "mixed": 8192}),
        ("--bs=4k,8k", {"read": 4096, "write": 8192}),
        ("--bs=,8k --unified_rw_reporting=mixed", {"mixed": "bs=,8k"}),
        ("--rw=read --bs=4KiB", {"read": 4000}),
        ("--rw=read --bssplit=4k/50:64k/50", {"read": "bssplit=4k/50:64k/50"}),
        ("--rw=read --bsrange=4k-64k", {"read": "bsrange=4k-64k"}),
    ],
)
def test_real_fio_directions_and_sizes(read, run_fio, options, requests):
    text = run_fio(options)
    job = json.loads(text)["jobs"][0]
    rates = [result for result in read(text).results if result.unit == "B/s"]
    assert {r.name: (r.variant, r.size, r.value) for r in rates} == {
        f"disk/a/{direction}/bandwidth": (
            *((size, None) if isinstance(size, str) else ("", size)),
            job[direction]["bw_bytes"],
        )
        for direction, size in requests.items()
    }


@needs_fio
def test_real_fio_jobs_of_one_name(read, run_fio):
    second = "--name=a --stonewall --filename=data --rw=randread"
    assert variants(read(run_fio(f"--rw=read {second} --size=1m"))) == ["rw=read", "rw=randread"]


@pytest.mark.parametrize(("printed_at", "rates"), [(6000, [2e6]), (9000, [4e6, 2e6])])
def test_fio_reports_count_once_for_each_run(read, printed_at, rates):
    """Under --status-interval, the second report covers the time of the first too."""

    def report(time, runtime):
        stats = {"io_bytes": 4e6, "bw_bytes": 4e9 / runtime, "iops": 1, "runtime": runtime}
        jobs = [{"jobname": "a", "read": stats}]
        return json.dumps({"fio version": "fio-3.33", "timestamp_ms": time, "jobs": jobs}) + "\n"

    assert list(read(report(5000, 1000) + report(printed_at, 2000)).results[0].samples) == rates


def test_the_clients_of_fio_are_kept_apart(read):
    job = json.loads(synthetic.fio())["jobs"][0]
    total = {"jobname": "All clients", "hostname": "b", "read": job["read"]}
    clients = [job | {"hostname": "a"}, job | {"hostname": "b"}, total]
    parsed = read(json.dumps({"fio version": "fio-3.33", "client_stats": clients}))
    assert (parsed.hosts, variants(parsed)) == (["a", "b"], ["host=a", "host=b", ""])
