"""A baseline beside named variants, the files that say so, and requirements from good runs."""

import csv
import json
import tomllib

import pytest
import synthetic_logs as synthetic

from blockwright.bench import result_files
from blockwright.bench.comparing.matching import match
from blockwright.bench.report import published
from blockwright.bench.results import MachineResults, Problem, Result


@pytest.fixture
def variants(tmp_path):
    """One of the baseline's five repeats is far off."""
    words = []
    for name, slowdowns in {"base": [1, 1, 1, 1, 9], "fast": [0.5], "@slow|": [2]}.items():
        for number, slowdown in enumerate(slowdowns):
            (folder := tmp_path / f"{len(words)}").mkdir()
            (folder / f"{number}.log").write_text(synthetic.rocshmem(4, slowdown))
            words.append(f"{name}={folder}")
    return words


def test_named_variants_as_markdown_csv_and_a_page(command, variants, tmp_path):
    outputs = [word for end in ("md", "csv", "html") for word in ("-o", tmp_path / f"a.{end}")]
    status, out, _ = command("compare", *variants, *outputs)
    assert (status, "fast against base" in out) == (1, True)
    assert (
        (tmp_path / "a.md")
        .read_text()
        .startswith("The check FAILED for \\@slow\\|.\n\n## fast against base")
    )
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    for name, slowdown in {"fast": -0.5, "'@slow|": 1}.items():
        own = [row for row in rows if row["new_source"] == name]
        assert [row["figure"] for row in own] == [*["value"] * 5, "latency", "peak", "area"]
        assert [float(row["slowdown"]) for row in own] == pytest.approx([slowdown] * 8, abs=0.01)
    page = (tmp_path / "a.html").read_text()
    assert all(f"{figure} of rocshmem/Put" in page for figure in ("Latency", "Bandwidth"))
    assert page.count('class="tile slower" style') == page.count('class="tile faster" style') == 5


def test_outputs_that_cannot_be_made_are_refused_first(command, variants, tmp_path):
    for words, arguments in {
        ".md": [*variants, "-o", tmp_path / "a.txt"],
        "needs a BASE and a NEW": [tmp_path, "-o", tmp_path / "a.csv"],
        "give another variant": variants[:2],
    }.items():
        status, _, err = command("compare", *arguments)
        assert (status, words in err) == (2, True), err


def write_machine(path, speed=1.0, *more):
    gpus = [f"cuda:{number}" for number in range(2)]
    results = [
        Result("memory/triad", "B/s", [3e12 * speed], device=gpu, size=2**30) for gpu in gpus
    ]
    results += [
        Result("transfer/device_to_device", "B/s", [4e11], device=gpu, variant=f"to {other}")
        for gpu, other in zip(gpus, gpus[::-1], strict=True)
    ]
    results += [Result('a "[b]"', "s", [2e-6]), Result("noisy", "s", [1, 2, 3])]
    machine = {"gpus": [{"device": gpu} for gpu in gpus]}
    result_files.write(MachineResults(path.stem, machine=machine).add([*results, *more]), path)
    return path


def test_requirements_accept_their_source_and_reject_a_slower_machine(command, tmp_path):
    (fleet := tmp_path / "fleet").mkdir()
    for name, speed in {"a": 1, "b": 1.02, "c": 0.5}.items():
        write_machine(fleet / f"{name}.json", speed)
    for source in fleet / "a.json", fleet:
        status, _, err = command(
            "compare", source, "--write-requirements", spec := tmp_path / "a.toml"
        )
        assert (status, "3 requirements" in err, "not alike: noisy" in err) == (0, True, True), err
        tables = tomllib.loads(spec.read_text())["require"]
        assert [table.get("min") or table["max"] for table in tables] == [
            "2.73 TB/s",
            "364 GB/s",
            "2.2 us",
        ]
        assert command("compare", fleet / "a.json", "--require", spec)[0] == 0
        verdict = json.loads(command("compare", fleet, "--require", spec, "--json")[1])[0]
        assert {failure["host"] for failure in verdict["failures"]} == {"c"}
    broken = write_machine(tmp_path / "d.json", 1, Problem("memory", "failed", "it crashed"))
    assert "not known to be good" in command("compare", broken, "--write-requirements", spec)[2]


def beside_published(*results, gpu=None):
    machine = MachineResults(machine={"gpus": [{"name": gpu}]} if gpu else {}).add(results)
    return [
        (row[0], row[1], *row[4:]) for row in published.compare_with(machine, binary=False).rows
    ]


def test_a_published_figure_stands_only_beside_the_same_work():
    def product(name="compute/float8", device="cuda:0", size=8192):
        return Result(name, "FLOP/s", [1223e12 / 2], device=device, size=size)

    wanted = "GEMM in float8, 8192 cubed", "50%", "MI300X", "July 2025"
    assert beside_published(product(), gpu="AMD Instinct MI300X VF") == [wanted]
    assert [row[2] for row in beside_published(product())] == [
        "H100 SXM",
        "H200",
        "MI300X",
        "GB200",
    ]
    small = Result("memory/triad", "B/s", [9e12], device="cuda:0", size=2**20)
    others = product("compute/bfloat16"), product(device="cpu"), product(size=8000), small
    assert beside_published(*others) == []
    for variant, count in {
        "8 ranks": 4,
        "8 ranks, NVLS": 2,
        "8 ranks, Tree": 0,
        "2 ranks": 0,
    }.items():
        name = "collectives/all_reduce/in_place"
        assert (
            len(beside_published(Result(name, "B/s", [1e9], None, "gpus", variant, 2**33))) == count
        )


@pytest.mark.parametrize(
    ("changes", "count"),
    [({}, 4), ({"direct": "0"}, 0), ({"size": "256m"}, 0), ({"numjobs": "1"}, 0)],
)
def test_a_published_disk_figure_needs_the_guides_job(changes, count):
    settings = {"rw": "read", "iodepth": "255", "numjobs": "4", "direct": "1", "size": "10G"}
    facts = {"settings": settings | changes}
    result = Result("disk/a/read/bandwidth", "B/s", [1e9], None, "disk", "", 2**20, facts=facts)
    assert len(beside_published(result)) == count


def test_products_of_other_shapes_are_never_paired():
    one, other = ([Result("compute/gemm", "FLOP/s", [1], variant=v)] for v in ("1x2x3", "1x2x4"))
    assert match(one, other) == ([], one, other)


def test_a_folder_gives_logs_that_are_tables_and_keeps_unlike_runs_apart(tmp_path):
    (tmp_path / "a.csv").write_text(synthetic.NEWER["hipblaslt"])
    (tmp_path / "README.md").write_text("Compare algbw  busbw here\n")
    (tmp_path / "a.json.unfinished").write_text("{}")
    for tokens in (100, 9000):
        text = f"Throughput: 1.00 requests/s, 9.00 tokens/s\nTotal num output tokens:  {tokens}\n"
        (tmp_path / f"{tokens}.log").write_text(text)
    names = [result.name for result in result_files.read(tmp_path).results]
    assert "compute/float8" in names
    assert names.count("throughput/vllm/offline/requests") == 2
