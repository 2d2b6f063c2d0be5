import os
import random
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import synthetic_logs as synthetic

from blockwright import FormatError
from blockwright.bench.comparing.changes import compare
from blockwright.bench.logs import log_text, readers

SAMPLES = os.environ.get("BLOCKWRIGHT_TEST_SAMPLES")
needs_samples = pytest.mark.skipif(not SAMPLES, reason="BLOCKWRIGHT_TEST_SAMPLES is not set")


@pytest.fixture
def read(tmp_path):
    def from_text(text, encoding="utf-8"):
        (tmp_path / "a.log").write_bytes(text.encode(encoding))
        return readers.read(tmp_path / "a.log")

    return from_text


def values(parsed):
    return {result.key: result.value for result in parsed.results}


def named(parsed, name):
    return [result for result in parsed.results if result.name == name]


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(True))


MESSES = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "mark": lambda text: "\ufeff" + text,
    "no last newline": str.rstrip,
    "colour": lambda text: "".join(f"\x1b[1;32m{line}\x1b[0m\n" for line in text.splitlines()),
    "Open MPI": prefixed("[1,0]<stdout>:"),
    "srun": prefixed(" 0: "),
    "torchrun": prefixed("[rank0]:"),
    "pdsh": prefixed("gpu-07.example: "),
    "timestamps": prefixed("2026-01-02T03:04:05.678Z [0] "),
    "warnings": lambda text: f"Warning: 3 things {{a}} are odd\n{text}12 processes ended\n",
}


@pytest.mark.parametrize("tool", synthetic.ALL)
def test_a_messy_log_reads_like_a_clean_one(read, tool):
    clean = values(read(synthetic.ALL[tool]))
    assert clean
    for name, mess in MESSES.items():
        assert values(read(mess(synthetic.ALL[tool]))) == clean, name
    assert values(read(synthetic.ALL[tool], "utf-16")) == clean
    if tool not in ("fio", "gbench"):
        stray = "\n2 warnings: node:12:13 [0] libibverbs is 1 version old\n"
        assert values(read(synthetic.ALL[tool].replace("\n", stray))) == clean


@pytest.mark.parametrize("tool", synthetic.ALL)
def test_a_cut_log_is_refused_with_its_line_or_gives_no_false_figure(read, tool):
    text, refusals = synthetic.ALL[tool], []
    whole = values(read(text))
    for end in range(0, len(text), 3):
        try:
            partial = values(read(text[:end]))
        except FormatError as error:
            refusals.append(str(error))
        else:
            # These two have no last line to miss, if they are cut between rows or tests.
            is_open_ended = tool.startswith(("rocshmem", "nvbandwidth"))
            assert partial == whole or (
                is_open_ended and partial and partial.items() <= whole.items()
            ), end
    assert len(refusals) > len(text) / 6
    assert all(re.search(r"a\.log, line \d+: ", message) for message in refusals)


@pytest.mark.parametrize("tool", synthetic.ALL)
def test_damage_never_ends_in_a_traceback(read, tool):
    words, draw = re.split(r"(\s+)", synthetic.ALL[tool]), random.Random(0)
    odd = "", "0", "0.00", "-1", "N/A", "nan", "1e99", "9" * 30, "\n", "#", "null,", "\u00b2", "[],"
    for _ in range(300):
        damaged = list(words)
        damaged[draw.randrange(len(words))] = draw.choice(odd)
        try:
            parsed = read("".join(damaged))
        except FormatError:
            continue
        assert all(0 < result.value < float("inf") for result in parsed.results)
        assert compare(parsed, parsed).has_passed or parsed.faults


def test_nccl(read):
    parsed = read(synthetic.nccl())
    last = named(parsed, "collectives/all_reduce/in_place")[-1]
    assert (parsed.host, parsed.notes, last.variant, last.size) == ("node-a", [], "4 ranks", 2**30)
    assert last.value == pytest.approx(1.5 * 2**30 / synthetic.seconds_for(2**30), rel=1e-5)
    assert len(read(synthetic.nccl(wrong=2)).wrong) == 10


def test_nccl_is_read_by_column_name_and_through_a_message_in_a_row(read):
    clean = values(read(synthetic.nccl()))
    split = synthetic.nccl().replace("sum   -1 ", "sum   -1box:12:12 [0] NCCL INFO Launch 3\n", 1)
    wider = re.sub(r"(?m)^(?=.*(float|#wrong)).*", r"\g<0>  2026-01-02 03:04:05", synthetic.nccl())
    wider = wider.replace("2026-01-02 03:04:05", "timestamp", 1).replace("#wrong", "#wrong i_min")
    wider = re.sub(r"(\.\d\d +0)(?= )", r"\1 1.5", wider)
    assert values(read(split)) == values(read(wider)) == clean


def test_a_wrong_label_or_a_wrong_rate_gets_a_warning(read):
    binary = read(synthetic.nccl(unit=2**30))
    assert values(binary) == pytest.approx(values(read(synthetic.nccl())), rel=1e-3)
    assert "labelled GB/s, but they are in GiB/s" in binary.notes[0]
    assert "does not follow from the size and the time" in read(synthetic.nccl(unit=2e9)).notes[0]
    assert (
        "labelled MB/s, but they are in MiB/s" in read(synthetic.babelstream(unit=2**20)).notes[0]
    )


@pytest.mark.parametrize("layout", range(4))
def test_old_and_new_rocshmem_logs_of_one_run_are_equal(read, layout):
    old, new = read(synthetic.rocshmem(layout)), read(synthetic.rocshmem(4))
    changes = compare(old, new, threshold=0.001).changes
    assert [change.verdict for change in changes] == ["same"] * 5
    assert [result.value for result in old.results] == pytest.approx(
        [size / synthetic.seconds_for(size) for size in synthetic.SIZES], rel=1e-4
    )
    assert "labelled GB/s, but they are in GiB/s" in old.notes[0]
    assert (new.notes, new.results[0].variant) == ([], "B=ipc PE=2 W=4 Z=64")


def test_the_streams_agree_whatever_their_columns_and_units(read):
    for text in (
        synthetic.stream(),
        synthetic.babelstream(),
        synthetic.babelstream("MiBytes/sec", 2**20),
    ):
        parsed = read(text)
        assert [result.name for result in parsed.results[:2]] == ["memory/copy", "memory/scale"]
        assert all(
            (result.value, result.size) == (pytest.approx(1e11), 2**28) for result in parsed.results
        )
        assert not parsed.notes
    assert read(synthetic.stream("Failed Validation on array a[]")).wrong


def test_nvbandwidth(read):
    parsed = read(synthetic.nvbandwidth())
    assert [result.value for result in parsed.results] == pytest.approx(
        [100.25e9, 101.5e9, 200.5e9, 203e9, 700e-9, 710e-9]
    )
    assert [result.direction for result in parsed.results[3:5]] == ["higher", "lower"]
    assert [(problem.name, problem.kind) for problem in parsed.problems] == [
        ("nvbandwidth/one_to_all_write_ce", "skipped")
    ]


def test_fio_adds_up_jobs_that_ran_side_by_side(read):
    parsed = read(synthetic.fio())
    assert [result.value for result in parsed.results] == pytest.approx(
        [8192_000, 2000, 5e-6, 9e-6]
    )
    assert {result.size for result in parsed.results} == {4096}


def test_google_benchmark(read):
    (result,) = read(synthetic.gbench()).results
    assert (result.name, result.samples) == (
        "gbench/BM_Copy/8",
        pytest.approx([2e-6, 2.1e-6, 1.9e-6]),
    )
    assert [problem.kind for problem in read(synthetic.gbench(times=[float("nan")])).problems] == [
        "failed"
    ]


@pytest.mark.parametrize("text", ["", "\n\nhello\n", '{"a": 1}', "\x00\x01\x02", "[" * 99_999])
def test_an_unknown_file_is_refused(read, text):
    with pytest.raises(FormatError, match=r"a\.log, line \d"):
        read(text)


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(log_text, "MAX_FILE_BYTES", 99)
    with pytest.raises(FormatError, match="over the limit"):
        read(synthetic.nccl())


@needs_samples
@pytest.mark.parametrize(
    ("file", "name", "variant", "value"),
    [
        ("nccl/a100_allreduce.log", "collectives/all_reduce/in_place", "8 ranks", 235.03e9),
        ("nccl/a100_allgather.log", "collectives/all_gather/in_place", "8 ranks", 230.07e9),
        ("nccl/a100_alltoall.log", "collectives/all_to_all/in_place", "8 ranks", 226.16e9),
        ("nccl/a100_broadcast.log", "collectives/broadcast/in_place", "8 ranks", 234.7e9),
        ("nccl/a100_reduce.log", "collectives/reduce/in_place", "8 ranks", 228.83e9),
        ("nccl/a100_reducescatter.log", "collectives/reduce_scatter/in_place", "8 ranks", 231.25e9),
        (
            "nccl/b300_allreduce_abridged.log",
            "collectives/all_reduce/in_place",
            "8 ranks",
            835.61e9,
        ),
        ("nccl/b300_alltoall_abridged.log", "collectives/all_to_all/in_place", "8 ranks", 670.76e9),
        (
            "rccl/mi355x_allreduce_abridged.log",
            "collectives/all_reduce/in_place",
            "8 ranks",
            406.73e9,
        ),
        (
            "rccl/mi355x_alltoall_abridged.log",
            "collectives/all_to_all/in_place",
            "8 ranks",
            361.2e9,
        ),
        ("stream/stream_zen.log", "memory/triad", "32 threads", 363208.7e6),
        ("stream/babelstream_3.3_titanxp.log", "memory/dot", "", 435969.304e6),
        ("stream/gpustream_0.9_k40c.log", "memory/add", "", 191294.438e6),
        (
            "nvbandwidth/gh200_v0.6.log",
            "nvbandwidth/host_device_latency_sm",
            "CPU 0 <-> GPU 0",
            772.58e-9,
        ),
        (
            "nvbandwidth/d2d_8gpu_excerpt.log",
            "nvbandwidth/device_to_device_memcpy_write_ce",
            "GPU 7 <- GPU 6",
            276.45e9,
        ),
        ("fio/randrw_4k_fio3.16.json", "disk/rand_read_write/read/bandwidth", "", 348743777),
        ("gbench/run1.json", "gbench/BM_NotBadTimeUnit", "", 0.4),
    ],
)
def test_real_logs(file, name, variant, value):
    parsed = readers.read(Path(SAMPLES) / file)
    last = named(parsed, name)[-1]
    assert (last.variant, last.value) == (variant, pytest.approx(value, rel=1e-4))
    assert not parsed.problems
    warnings = [note for note in parsed.notes if "does not name its collective" not in note]
    assert ["size is in MiB" in note for note in warnings] == [True] * ("k40c" in file)


REAL_TOOLS = {
    "cublaslt-gemm": {("compute/gemm", "2208x2048x5608"): 141.598150e12},
    "cublaslt-gemm-ncu": {("compute/gemm", "2208x2048x5608"): 141.598150e12},
    "hipblaslt-bench-v600": {("compute/gemm", ""): 58624.5e9},
    "hipblaslt-bench-v1500": {
        ("compute/float16", ""): 678209e9,
        ("hipblaslt/float16/bandwidth", ""): 462.62 * 2**30,
    },
    "fio-read": {
        ("disk/read/read/bandwidth", ""): 549e6,
        ("disk/read/read/requests", ""): 523,
        ("disk/read/read/latency", ""): 1820.84e-6,
        ("disk/read/read/latency_p99", ""): 9896e-6,
    },
    "fio-write": {("disk/write/write/bandwidth", ""): 488e6},
    "llama-bench-m2-ultra": {
        ("throughput/gpt-oss 20B MXFP4 MoE/2048 in, 0 out/input tokens", ""): 2713.40,
        ("throughput/gpt-oss 20B MXFP4 MoE/0 in, 32 out, after 32768/output tokens", ""): 98.25,
    },
    "transferbench-htod-csv": {("transferbench/copy", "P0 -> D0:1 -> G0"): 0.535e9},
    "transferbench-p2p-mi300x": {
        ("transferbench/one_way", "GPU 7 -> CPU 1"): 55.34e9,
        ("transferbench/both_ways", "CPU 1 <-> GPU 7"): 90.78e9,
        ("transferbench/both_ways", "GPU 0 <- GPU 1"): 46.21e9,
    },
    "trtllm-bench-0.17": {
        ("throughput/Llama-3.1-8B/128 in, 128 out/output tokens", "TP=1"): 20685.5510,
        ("throughput/Llama-3.1-8B/128 in, 128 out/requests", "TP=1"): 161.6059,
    },
    "trtllm-bench-multimodal": {
        ("throughput/trtllm-bench/412 in, 129 out/output tokens", "TP=1"): 185.8351,
        ("throughput/trtllm-bench/412 in, 129 out/total tokens", "TP=1"): 780.1607,
    },
    "vllm-throughput-instructcoder": {("throughput/vllm/offline/output tokens", ""): 10477.10},
    "vllm-throughput-sonnet": {
        ("throughput/vllm/offline/total tokens", ""): 4656.00,
        ("throughput/vllm/offline/output tokens", ""): 1072.15,
    },
}
WRITTEN_TOOLS = {
    "multichase": {("latency/chase", ""): 97.125e-9},
    "multichase-table": {("latency/numa", "node 0 to CPU 64"): 187.9e-9},
    "flash-attention": {
        ("dense_attention/flash/both", "batch 2, head size 128"): 315.25e12,
        ("dense_attention/flash/forward", "batch 2, head size 128, causal"): 320e12,
    },
    "osu": {
        ("osu/bandwidth", "MPI-CUDA"): round(synthetic.SIZES[2] / 3.2, 2) * 1e6,
        ("osu/allreduce latency", "MPI"): 10.25e-6,
        ("osu/barrier latency", "MPI"): 13.57e-6,
    },
    "hipblaslt": {("compute/float8", ""): 1.09896e15},
    "transferbench": {
        ("transferbench/copy", "G0 -> G000:004 -> G2"): 50.526e9,
        ("transferbench/total", "G0 -> G000:004 -> G1 and 1 more"): 80e9,
    },
    "vllm": {
        ("throughput/vllm/serving/output tokens", ""): 1280,
        ("throughput/vllm/serving/first token", ""): 60.25e-3,
        ("throughput/vllm/offline/total tokens", ""): 1792.25,
        ("throughput/vllm/offline/latency", ""): 1.25,
    },
}


@pytest.fixture(
    params=[*WRITTEN_TOOLS, *(pytest.param(x, marks=needs_samples) for x in REAL_TOOLS)]
)
def tool_log(request):
    """Its text, and some of its figures."""
    if (name := request.param) in WRITTEN_TOOLS:
        return synthetic.NEWER[name], WRITTEN_TOOLS[name]
    return Path(SAMPLES, "tools", f"{name}.log").read_text("utf-8"), REAL_TOOLS[name]


def test_figures_are_as_printed_however_the_log_was_saved(read, tool_log):
    text, wanted = tool_log
    clean = values(parsed := read(text))
    found = {key[:2]: value for key, value in clean.items()}
    assert {key: found.get(key) for key in wanted} == pytest.approx(wanted, rel=1e-12)
    assert parsed.problems + parsed.notes == []
    for name, mess in MESSES.items():
        assert values(read(mess(text))) == clean, name
    assert values(read(text, "utf-16")) == values(read(text, "cp1252")) == clean
    with_host = read(prefixed("node01: ")(text))
    assert [one.settings for one in with_host.results] == [one.settings for one in parsed.results]
    assert values(read(text.replace("\n", "\n2 warnings: node:12 [0] is old\n"))) == clean


def test_the_interleaved_lines_of_several_hosts_are_read_apart(read):
    lines = synthetic.NEWER["osu"].splitlines()
    both = read("".join(f"n1: {line}\nn2: {line.replace('13.57', '20.00')}\n" for line in lines))
    (barrier,) = (one for one in both.results if "barrier" in one.name)
    assert (both.hosts, barrier.value) == (["n1", "n2"], pytest.approx(16.785e-6))


@pytest.mark.slow
def test_a_cut_or_damaged_log_gives_no_wrong_figure(read, tool_log):
    text, draw = tool_log[0][:6100], random.Random(0)
    whole, words = values(read(text)), re.split(r"([\s,]+)", text)
    for end in range(0, len(text), 1 + len(text) // 1500):
        with suppress(FormatError):
            assert values(read(text[:end])).items() <= whole.items(), end
    for _ in range(100):
        damaged = list(words)
        damaged[draw.randrange(len(words))] = draw.choice(["", "0", "-1", "nan", "1e99", "9" * 30])
        with suppress(FormatError):
            assert all(0 < one.value < float("inf") for one in read("".join(damaged)).results)


@pytest.mark.skipif(not shutil.which("fio"), reason="fio is not installed")
def test_fios_text_agrees_with_its_json(read, tmp_path):
    options = "--name=a", "--size=2m", "--rw=randrw", "--bs=4k,8k", "--numjobs=2", "--thread"
    options += "--rate=20m", "--output-format=normal,json"
    output = subprocess.run(
        ["fio", *options], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    text = re.sub(r"(?ms)^\{$.*^\}$", "", output.stdout)
    assert values(read(text)) == pytest.approx(values(read(output.stdout)), rel=0.02)


@needs_samples
def test_only_the_last_of_fios_interim_reports_counts(read):
    text = Path(SAMPLES, "tools", "fio-read.log").read_text("utf-8")
    report = text[re.search(r"(?m)^.*\(groupid=", text).start() :]
    for log, rates in {text + report: [549e6], text + text: [549e6] * 2}.items():
        assert list(read(log).results[0].samples) == rates
