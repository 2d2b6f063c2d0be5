import json

import pytest

from blockwright.jit import listing
from blockwright.jit.target import BASELINES

KERNELS = [
    "forward",
    "forward --rows 1",
    "forward --block 2x2",
    "input-grad --gated",
    "sampled",
    "gemm",
    "gemm --shape 1x99x99",
    "attention",
    "attention --rows 1 --head-dim 128",
    "attention-grad --head-dim 16",
]


@pytest.mark.slow
@pytest.mark.parametrize("target", BASELINES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_any_kernel_for_any_target_and_its_schedule_reads_back(command, kernel, target, tmp_path):
    arguments = "inspect", "kernel", *kernel.split(), "--target", target, "--json"
    status, out, _ = command(*arguments)
    inspection = json.loads(out)
    assert status == 0
    assert f"define void @{inspection['kernel']}" in inspection["ir"]
    assert f"{inspection['kernel']}:" in inspection["assembly"]
    assert 0 < inspection["inner_loop"]["share_of_peak"] <= 1
    (tmp_path / "same.toml").write_text(inspection["schedule"])
    assert command(*arguments, "--schedule", tmp_path / "same.toml")[1] == out


@pytest.mark.parametrize(
    ("target", "height", "vectors", "expected"),
    [
        ("avx2", 6, 2, (48, 32, 15, 1.0, "arithmetic")),
        ("avx512", 8, 1, (32, 24, 11, 1.0, "arithmetic")),  # rows in pairs, weights loaded twice
        ("avx512", 9, 1, (36, 40, 10, 9 / 10, "loads")),
        ("neon", 6, 4, (96, 40, 29, 1.0, "arithmetic")),
    ],
)
def test_the_summary_counts_what_the_tile_implies(
    command, tmp_path, target, height, vectors, expected
):
    (tmp_path / "s.toml").write_text(f"heights = [{height}]\nvectors = {vectors}")
    options = "--block", "16x32", "--target", target, "--schedule", tmp_path / "s.toml", "--json"
    loop = json.loads(command("inspect", "kernel", "forward", *options)[1])["inner_loop"]
    names = "fmas", "loads", "registers_used", "share_of_peak", "bound_by"
    assert tuple(loop[name] for name in names) == expected


@pytest.mark.parametrize(
    ("kernel", "schedule"),
    [
        ("forward", "heights = [1]"),
        ("forward", "heights = [3, 4, 7]\nunroll = 3"),
        ("forward", "heights = [4]\nvectors = 3"),
        ("sampled", "columns = 3\nwidth = 32"),
        ("sampled", "columns = 1\nheight = 48"),
    ],
)
def test_a_schedule_may_give_a_tile_that_cannot_be_paired(command, tmp_path, kernel, schedule):
    (tmp_path / "s.toml").write_text(schedule)
    options = "--target", "avx512", "--schedule", tmp_path / "s.toml"
    status, out, err = command("inspect", "kernel", kernel, *options)
    assert (status, err) == (0, "")
    assert "Spills          0" in out


def test_too_few_sums_are_bound_by_latency():
    loop = listing.LoopListing(
        ("vfmadd231ps %ymm0, %ymm1, %ymm2", "vfmadd231ps %ymm0, %ymm1, %ymm3")
    )
    assert loop.bound(BASELINES["avx2"]) == (0.25, "latency")


def test_a_tile_that_exceeds_the_registers_is_built_and_says_so(command, tmp_path):
    (tmp_path / "s.toml").write_text("height = 8")
    options = "gemm", "--target", "avx2", "--schedule", tmp_path / "s.toml"
    status, out, _ = command("inspect", "kernel", *options)
    assert status == 1
    assert "exceeds the registers: it keeps 19 of 16" in out
    assert "Spills          0" not in out
    status, _, err = command("compile", *options, "-o", tmp_path / "big")
    assert (status, "exceeds the registers" in err) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["s.toml"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_schedule_as_editors_save_it(command, tmp_path, encoding, newline):
    (tmp_path / "s.toml").write_bytes(
        f"# café{newline}unroll = 2 {newline}{newline}".encode(encoding)
    )
    _, out, _ = command(
        "inspect", "kernel", "gemm", "--schedule", tmp_path / "s.toml", "--show", "schedule"
    )
    assert "unroll = 2" in out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("heights = [", "not valid TOML"),
        ("height = 6", "has no 'height'; it has heights, vectors"),
        ("lanes = 3", "has no 'lanes'"),
        ("heights = []", "heights must be up to 4 whole numbers, each from 1 to 32"),
        ("vectors = 0", "vectors must be from 1 to 8, got 0"),
        ("vectors = true", "got True"),
        ("unroll = 4.0", "got 4.0"),
        ("prefetch = 1", "one of false, true"),
        ("heights = [32]\nvectors = 8\nunroll = 32", "the limit is 4096"),
        pytest.param("#" * 100_000, "too long", id="long"),
    ],
)
def test_a_bad_schedule_is_named(command, tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    status, out, err = command("inspect", "kernel", "forward", "--schedule", tmp_path / "s.toml")
    assert (status, out) == (2, "")
    assert "s.toml" in err
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect kernel conv", "a kernel must be one of"),
        ("inspect kernel gemm --target sparc", "a target must be one of"),
        ("inspect kernel gemm --show all", "--show takes"),
        ("inspect kernel gemm --activation relu", "only forward has"),
        ("inspect kernel forward --storage int8 --dtype float16", "goes with float32"),
        ("inspect kernel forward --schedule missing.toml", "missing.toml"),
        ("compile sampled -o name", "gemm, and forward"),
        ("compile gemm -o my-gemm", "'my-gemm' cannot be"),
        ("compile gemm -o double", "'double' cannot be"),
        ("compile gemm -o main.o", "'main' cannot be"),
        ("compile gemm -o missing/name", "missing/name.o"),
    ],
)
def test_bad_options_exit_with_2(command, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = command(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err
