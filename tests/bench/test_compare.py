import json
import math
import random

import pytest
import synthetic_logs as synthetic

from blockwright.bench import result_files
from blockwright.bench.comparing.changes import compare
from blockwright.bench.comparing.outliers import report_lagging_gpus
from blockwright.bench.comparing.verdicts import describe_unjudged
from blockwright.bench.results import MachineResults, Problem, Result

MACHINE = {"cpu": {"model": "a"}, "reference_kernel": 1}


def results_of(*findings, host="box", machine=MACHINE):
    return MachineResults(host, machine=machine).add(findings)


def rate(value, name="memory/triad", scatter=0.002, **details):
    return Result(name, "B/s", [value * (1 + scatter * i) for i in range(-3, 4)], **details)


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_text(content) if isinstance(content, str) else result_files.write(content, path)
        return path

    return write


def verdicts(base, new, **options):
    return [change.verdict for change in compare(base, new, **options).changes]


def test_each_unit_has_its_better_direction():
    def results(factor):
        times = [factor * (1 + i / 1000) for i in range(5)]
        units = ("s", None), ("B/s", None), ("FLOP/s", 9), ("IOPS", None), ("B", None)
        return results_of(*(Result(unit, unit, times, work) for unit, work in units))

    assert verdicts(results(1), results(1.3)) == ["slower", "faster", "slower", "faster", "slower"]
    assert verdicts(results(1), results(1.05)) == ["same"] * 5
    assert verdicts(results(1), results(1.05), threshold=0.02)[:2] == ["slower", "faster"]
    assert compare(results(1), results(1.3)).changes[0].slowdown == pytest.approx(0.3)


def test_a_change_within_the_noise_is_too_noisy():
    base, new = (results_of(rate(value, scatter=0.15)) for value in (100, 80))
    assert verdicts(base, new) == ["too noisy"]
    assert "a regression may have passed" in next(describe_unjudged(compare(base, new)))


def test_differences_between_processes_are_not_taken_for_regressions():
    """Each process is steady in itself, and 4% from the next."""
    draw = random.Random(0)

    def suite(slowdown):
        levels = [
            (n, math.exp(draw.gauss(0, 0.04)) * (1 + slowdown * (n == 0)))
            for n in list(range(40)) * 3
        ]
        return results_of(*(Result(f"a/{n}", "s", [t, t * 1.001, t * 0.999]) for n, t in levels))

    assert sum(not compare(suite(0), suite(0), threshold=0.01).has_passed for _ in range(60)) <= 5
    assert sum(verdicts(suite(0), suite(0.3))[0] == "slower" for _ in range(40)) >= 38


def test_a_busy_machine_is_no_regression_but_a_slower_machine_is():
    def timed(factor, machine=MACHINE):
        return results_of(Result("a", "s", [factor] * 5, reference=[factor] * 5), machine=machine)

    assert verdicts(timed(1), timed(1.5)) == ["same"]
    assert verdicts(timed(1), timed(1.5), normalise=False) == ["slower"]
    assert verdicts(timed(1), timed(1.5, MACHINE | {"cpu": {"model": "b"}})) == ["slower"]


def test_a_loose_match_must_be_the_only_one():
    ours = results_of(rate(1, variant="1 thread"), rate(2, variant="2 threads"))
    assert verdicts(results_of(rate(2, variant="2 threads")), results_of(rate(2))) == ["same"]
    assert verdicts(ours, results_of(rate(2))) == []
    assert verdicts(
        ours, results_of(rate(1, variant="1 thread"), rate(4, variant="4 threads"))
    ) == ["same"]
    assert verdicts(results_of(rate(1)), results_of(rate(1, device="cuda:0"))) == []


def test_the_command_lists_changes_sweeps_and_what_is_missing(command, save):
    base = save("base.log", synthetic.nccl(sizes=synthetic.SIZES[:4]))
    same, slow = (
        save("same.log", synthetic.nccl(1.01)),
        save("slow.log", synthetic.nccl(1.25, synthetic.SIZES[1:])),
    )
    assert (
        command("compare", base, same)[0]
        == command("compare", base, slow, "--threshold", "30%")[0]
        == 0
    )
    status, out, _ = command("compare", base, same, slow, "--binary")
    assert status == 1
    assert all(text in out for text in ("6 slower", f"Only in {base}", "1 GiB", "GiB/s", "-20.0%"))
    assert "GB/s" not in out
    (comparison,) = json.loads(command("compare", base, slow, "--json")[1])
    rates = [1.5 * size / synthetic.seconds_for(size) for size in synthetic.SIZES[1:4]]
    sweep = comparison["sweeps"][0]
    assert sweep["latency"][0] == pytest.approx(synthetic.seconds_for(2**15), rel=1e-3)
    assert sweep["peak"] == pytest.approx([rates[2], rates[2] / 1.25], rel=1e-3)
    assert sweep["area"][0] == pytest.approx(5 * (rates[0] / 2 + rates[1] + rates[2] / 2), rel=1e-3)


def test_wrong_values_fail_and_nothing_in_common_is_an_error(command, save):
    good = save("a.log", synthetic.nccl())
    assert command("compare", good, save("b.log", synthetic.nccl(wrong=1)))[0] == 1
    status, out, err = command("compare", good, save("c.log", synthetic.stream()))
    assert (status, out, "no result in common" in err) == (2, "", True)
    assert command("compare", good)[0] == 2


def test_a_folder_of_repeats_gives_an_interval(command, save, tmp_path):
    for i, slowdown in enumerate((1, 1.01, 0.99)):
        save(f"old/{i}.log", synthetic.rocshmem(2, slowdown))
        save(f"new/{i}.log", synthetic.rocshmem(4, 1.2 * slowdown))
    status, out, err = command("compare", tmp_path / "old", tmp_path / "new", "--json")
    low, high = json.loads(out)[0]["changes"][0]["interval"]
    assert (status, "labelled GB/s" in err) == (1, True)
    assert 0.15 < low < 0.2 < high < 0.25


def test_a_fleet_names_its_outliers(command, save, tmp_path):
    for i in range(5):
        gpus = [rate(70 if (i, gpu) == (3, 1) else 100 + i, device=f"cuda:{gpu}") for gpu in (0, 1)]
        save(f"fleet/{i}.json", results_of(*gpus[: 1 if i == 4 else 2], host=f"node{i}"))
    status, out, _ = command("compare", tmp_path / "fleet", "--json")
    (fleet,) = json.loads(out)
    assert (status, [(outlier["host"], outlier["device"]) for outlier in fleet["outliers"]]) == (
        1,
        [("node3", "cuda:1")],
    )
    assert list(fleet["missing"]) == ["node4"]
    assert "machines: node3." in command("compare", tmp_path / "fleet")[1]
    (tmp_path / "fleet/3.json").unlink()
    assert command("compare", tmp_path / "fleet")[0] == 0
    save("fleet/3.log", "Segmentation fault")
    assert "3.log, line 1" in command("compare", tmp_path / "fleet")[2]


def test_machines_that_share_a_name_are_kept_apart(command, save, tmp_path):
    for i in range(4):
        save(f"fleet/{i}.log", synthetic.nccl(2 if i == 2 else 1))
    assert "2.log" in command("compare", tmp_path / "fleet")[1].splitlines()[-1]


@pytest.mark.parametrize("count", [2, 8])
def test_a_gpu_that_lags_its_siblings_is_named(count):
    results = [rate(80 if i == 1 else 100, device=f"cuda:{i}") for i in range(count)]
    assert list(report_lagging_gpus(results)) == [
        "cuda:1 lags its siblings by 25% in memory/triad."
    ]
    assert not list(report_lagging_gpus(results[:1] + results[2:]))


LIMITS = """
[[require]]
name = "memory/triad"
device = "cuda:*"
size = "1 GiB"
min = "2 TB/s"
"""


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (rate(3e12, device="cuda:1", size=2**30), None),
        (rate(1e12, device="cuda:1", size=2**30), "1 TB/s is below 2 TB/s"),
        (rate(3e12, device="cuda:1", size=2**30, wrong=3), "wrong"),
        (rate(3e12, device="cuda:1", size=2**30, scatter=0.1), "too noisy"),
        (rate(3e12, device="cuda:1", size=2**20), "missing"),
        (Problem("memory", "skipped", "it is busy", device="cuda:1"), "skipped: it is busy"),
    ],
)
def test_acceptance_names_the_host_and_the_device(command, save, second, cause):
    machine = {"gpus": [{"device": "cuda:0"}, {"device": "cuda:1"}]}
    machine_results = results_of(
        rate(1e9), rate(3e12, device="cuda:0", size=2**30), second, machine=machine
    )
    status, out, _ = command(
        "compare", save("a.json", machine_results), "--require", save("a.toml", LIMITS)
    )
    assert status == bool(cause)
    wanted = ("box", "cuda:1", cause) if cause else ("Accepted: box",)
    assert any(all(word in line for word in wanted) for line in out.splitlines())


def test_a_limit_in_seconds_applies_to_a_rates_time(command, save):
    limits = '[[require]]\nname = "collectives/all_reduce"\nsize = 1024\nmax = "{} us"'
    log = save("a.log", synthetic.nccl())
    assert [
        command("compare", log, "--require", save("a.toml", limits.format(us)))[0] for us in (9, 8)
    ] == [0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold [[require]]"),
        ("[[require", "is not TOML"),
        ('[[require]]\nname = "memory"\nminimum = 3', "requirement 1: 'minimum' is not one of"),
        ('[[require]]\nname = "memory"\nmin = "3 Gbit"', "not a known unit"),
        ('[[require]]\nname = "memory"\nmin = 3', "is in B/s, but the limit"),
    ],
)
def test_bad_limits(command, save, text, message):
    status, _, err = command(
        "compare", save("a.json", results_of(rate(1))), "--require", save("a.toml", text)
    )
    assert (status, message in err) == (2, True), err


def test_a_failed_benchmark_fails_a_comparison_and_a_fleet(command, save, tmp_path):
    good = [save(f"fleet/{i}.json", results_of(rate(1), host=f"n{i}")) for i in range(3)]
    dead = save("fleet/3.json", results_of(Problem("memory", "failed", "it hung"), host="n3"))
    for paths in ([good[0], dead], [tmp_path / "fleet"]):
        status, out, _ = command("compare", *paths, "--json")
        assert (status, json.loads(out)[0]["faults"][0]["reason"]) == (1, "it hung")
    assert "several machines" in command("report", tmp_path / "fleet", "-o", tmp_path / "a.html")[2]


def test_a_subfolder_with_repeats_is_one_machine(command, save, tmp_path):
    for host in "abc":
        for name, text in {
            "1": synthetic.nccl(),
            "2": synthetic.nccl(1.01),
            "3": synthetic.stream(),
        }.items():
            save(f"fleet/{host}/{name}.log", text)
    limits = save("a.toml", '[[require]]\nname = "memory"\n[[require]]\nname = "collectives"')
    assert "Accepted: a; b; c" in command("compare", tmp_path / "fleet", "--require", limits)[1]


def test_a_limit_finds_printed_sizes_any_gpu_and_results_in_its_unit(command, save):
    both = (
        rate(3e12, device="gpu", size=3_200_000_000),
        Result("memory/wait", "s", [1], device="gpu"),
    )
    file, limits = save("a.json", results_of(*both)), LIMITS.replace("/triad", "")
    for text, status, message in (
        (limits.replace("1 GiB", "2.98 GiB"), 0, "Accepted"),
        (limits.replace('size = "1 GiB"', ""), 0, "on 1 result"),
        (limits, 1, "missing; there is gpu, 2.98 GiB"),
    ):
        actual_status, out, _ = command("compare", file, "--require", save("a.toml", text))
        assert (actual_status, message in out) == (status, True), out


@pytest.mark.parametrize(
    "text", [synthetic.nccl(), synthetic.rocshmem(4)], ids=["nccl", "rocshmem"]
)
@pytest.mark.parametrize(
    "form",
    ["WARNING: foo {}", "{} UCX WARN foo", "12345\n{}", "x10c0s0b0n0 0: {}", "(Worker pid=12) {}"],
)
def test_text_on_the_line_of_a_row_loses_no_row(save, text, form):
    lines = (form.format(line) if line.strip()[:1].isdigit() else line for line in text.split("\n"))
    clean, dirty = (result_files.read(save("a.log", log)) for log in (text, "\n".join(lines)))
    assert dirty.results == clean.results


def test_missing_results_get_a_last_warning_and_fail_on_request(command, save, tmp_path):
    whole, part = save("a.log", synthetic.nccl()), save("b.log", synthetic.nccl(sizes=[1024]))
    status, _, err = command("compare", whole, part)
    assert (status, err.count("\n")) == (0, 1)
    assert f"warning: {part} lacks 8 of the 10 results in {whole}: collectives/all_reduce" in err
    status, out, err = command("compare", whole, part, "--fail-on-missing", "--json")
    assert (status, json.loads(out)[0]["passed"], "fails the check" in err) == (1, False, True)
    assert command("compare", part, whole, "--fail-on-missing")[::2] == (0, "")
    for host in "abcd":
        save(f"fleet/{host}.log", synthetic.nccl(sizes=synthetic.SIZES[host == "d" :], host=host))
    for flags in ([], ["--fail-on-missing"]):
        status, _, err = command("compare", tmp_path / "fleet", *flags)
        assert (status, "are missing on d." in err) == (len(flags), True)


def test_runs_on_several_hosts_get_a_warning_as_repeats(command, save, tmp_path):
    logs = [synthetic.nccl(host=host) for host in "ab"]
    base, _ = (save(f"both/{i}.log", log) for i, log in enumerate(logs))
    for new in (tmp_path / "both", save("both.log", "".join(logs))):
        assert f"{new} holds runs on several hosts: a; b." in command("compare", base, new)[2]
    assert "on several hosts: a; b." in command("report", new, "-o", tmp_path / "a.html")[2]


def test_a_limit_covers_a_folder_of_rocshmem_logs(command, save, tmp_path):
    text = synthetic.rocshmem(3)
    for groups in (1, 8):
        save(f"logs/put_n2_w{groups}_z1.log", text + text.partition("\n")[2])
    # The driver runs this test twice, with only another largest size.
    for size in (512, 32768):
        save(f"logs/fcollect_n2_w1_z1_{size}B.log", text.replace("Put", "Fcollect"))
    limits = save("a.toml", '[[require]]\nname = "rocshmem"\nvariant = "* W=8 *"\nsize = 1024')
    status, out, err = command("compare", tmp_path / "logs", "--require", limits)
    assert (status, "on 2 results" in out) == (0, True)
    (warning,) = err.splitlines()
    assert warning.endswith("in GiB/s, and were read so. The same holds in 3 more.")


def test_machines_that_name_no_host_stay_apart_when_their_settings_differ(save, tmp_path):
    for disk in "abc":
        save(f"fleet/{disk}.json", synthetic.fio().replace('"bs"', f'"filename": "{disk}", "bs"'))
    assert len(result_files.read_machines(tmp_path / "fleet")) == 3


@pytest.mark.parametrize("name", synthetic.ALL)
def test_a_log_copied_from_a_web_page_reads_the_same(save, name):
    text = synthetic.ALL[name]
    clean, copied = (result_files.read(save("a.log", text.replace(" ", gap))) for gap in " \xa0")
    assert copied == clean


def test_a_rocshmem_table_with_an_unknown_header_is_not_taken_for_no_table(command, save):
    text = synthetic.rocshmem(2)
    good, odd = save("a.log", text), save("put_n2_w1_z1.log", text.replace("Latency", "Time"))
    status, _, err = command("compare", good, odd)
    assert (status, "line 3: this row has no header" in err) == (2, True)


def test_a_header_with_stray_words_does_not_join_two_rows(command, save):
    text = synthetic.nccl(sizes=synthetic.SIZES[:4])
    odd = save("b.log", text.replace("#wrong\n", "#wrong stray words\n"))
    status, _, err = command("compare", save("a.log", text), odd)
    assert (status, "line 9: this row does not fit the header" in err) == (2, True)
