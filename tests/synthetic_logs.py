"""Synthetic logs, written from each tool's published layout. None is a measurement."""

import json

SIZES = [2**power for power in (10, 15, 20, 25, 30)]


def seconds_for(size, slowdown=1.0):
    return slowdown * (8e-6 + size / 50e9)


def nccl(
    slowdown=1.0,
    sizes=SIZES,
    wrong=0,
    host="node-a",
    unit=1e9,
    *,
    test="all_reduce",
    factors=(1, 1.5),
    groups=1,
):
    """Four ranks in each group. `factors` give algbw and busbw from size / time."""
    lines = [
        f"# Collective test starting: {test}_perf",
        "# nThread 1 nGpus 1 minBytes 8 maxBytes 8589934592 step: 2(factor) agg iters: 1 graph: 0",
        *(
            f"#  Rank  {r} Group  {r % groups} Pid 7 on {host} device  {r} [0x07] GPU"
            for r in range(4 * groups)
        ),
        "#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong",
        "#   (B)  (elements)   (us)  (GB/s)  (GB/s)   (us)  (GB/s)  (GB/s)",
    ]
    redop, shares = ("sum", 1) if test.startswith("all_reduce") else ("none", 4)
    for size in sizes:
        time = seconds_for(size, slowdown)
        algorithm, bus = (factor * size / time / unit for factor in factors)
        half = f"{time * 1e6:9.2f} {algorithm:7.2f} {bus:7.2f} {wrong:6}"
        lines.append(f"{size:12} {size // 4 // shares:12}   float   {redop}   -1 {half} {half}")
    return "\n".join([*lines, f"# Out of bounds values : {wrong}", "# Avg bus bandwidth : 9.5\n"])


def rocshmem_command(name):
    """The first line of a log that rocSHMEM's driver wrote."""
    return f"# mpirun -n 2 -mca pml ucx ./tests -a 2 -localbuftype heap >> logs/{name}.log\n"


def rocshmem(layout, slowdown=1.0, groups=4):
    """Layouts run from 0, the oldest, to 4. The older ones give the time of one message."""
    label = "GiB/s" if layout == 4 else "GB/s"
    names = [
        [],
        ["# Size (B)"],
        ["# Size (B)", "# of timed Msgs"],
        *[["# Volume (B)", "Msg Size (B)", "# of timed Msgs"]] * 2,
    ][layout]
    rest = "Latency (us)", f"Bandwidth ({label})", "Msg Rate (Msg/s)"
    header = "".join(f"{cell:<15}" for cell in names) + "".join(f"{cell:>20}" for cell in rest)
    title = (
        "### Creating Test:\tPut\tB=ipc PE=2 W=4 Z=64 ###"
        if layout == 4
        else "### Creating Test: Put ###"
    )
    lines = [title, header] if layout else [title]
    for size in SIZES:
        time = seconds_for(size, slowdown)
        first = [[], [size], [size, 10], *[[groups * size, size, 10]] * 2][layout]
        figures = 1e6 * time * (groups if layout > 2 else 1), size / time / 2**30, 1 / time
        if not layout:
            lines += [f"##### Message Size {size} #####", header.replace("Latency", "Latency AVG")]
        lines.append(
            "".join(f"{cell:<15}" for cell in first) + "".join(f"{cell:20.2f}" for cell in figures)
        )
    return "\n".join(lines) + "\n"


def _stream_rows(row, names):
    rates = zip(names, (2, 2, 3, 3, 2), strict=False)
    return [row(name, 1e11, arrays * 2**28 / 1e11) for name, arrays in rates]


def stream(verdict="Solution Validates: avg error less than 1e-13"):
    rows = _stream_rows(
        lambda name, rate, t: (
            f"{name + ':':12}{rate / 1e6:12.1f}{1.1 * t:13.6f}{t:13.6f}{2 * t:13.6f}"
        ),
        ["Copy", "Scale", "Add", "Triad"],
    )
    head = ["STREAM version $Revision: 5.10 $", f"Array size = {2**25} (elements), Offset = 0"]
    header = "Function    Best Rate MB/s  Avg time     Min time     Max time"
    return "\n".join([*head, "Number of Threads counted = 8", header, *rows, verdict, ""])


def babelstream(label="MBytes/sec", unit=1e6):
    rows = _stream_rows(
        lambda name, rate, t: (
            f"{name:12}{rate / unit:<12.3f}{t:<12.5f}{2 * t:<12.5f}{1.1 * t:<12.5f}"
        ),
        ["Copy", "Mul", "Add", "Triad", "Dot"],
    )
    head = ["BabelStream", "Version: 4.0", "Implementation: HIP", "Array size: 268.4 MB (=0.3 GB)"]
    return "\n".join([*head, f"Function    {label}  Min (sec)   Max         Average", *rows, ""])


def nvbandwidth():
    return """nvbandwidth Version: v0.7
Running device_to_device_bidirectional_memcpy_read_ce.
memcpy CE GPU(row) <-> GPU(column) Read1 bandwidth (GB/s)
           0         1
 0       N/A    100.25
 1    101.50       N/A

SUM device_to_device_bidirectional_memcpy_read_ce_read1 201.75

memcpy CE GPU(row) <-> GPU(column) Total bandwidth (GB/s)
           0         1
 0       N/A    200.50
 1    203.00       N/A

SUM device_to_device_bidirectional_memcpy_read_ce_total 403.50

Running one_to_all_write_ce.
Waived:
Running host_device_latency_sm.
memory latency SM CPU(row) <-> GPU(column) (ns)
           0         1
 0    700.00    710.00

SUM host_device_latency_sm 1410.00
"""


def nvbandwidth_multinode():
    return """nvbandwidth Version: v0.8
Process  0 (tray-1): device 0: GPU (00000008:01:00)
Process 10 (tray-2): device 0: GPU (00000008:01:00)

Running multinode_device_to_device_all_to_one_write_sm.
memcpy SM All Gpus -> GPU(column) total bandwidth (GB/s)
           0         1
 0    700.00    710.00

SUM multinode_device_to_device_all_to_one_write_sm 1410.00

Running multinode_bisect_write_ce.
Bisect benchmarking, simultaneous write CE BW
               0
 2->10    390.00
10-> 2    395.50

SUM multinode_bisect_write_ce 785.50
COEFFICIENT_OF_VARIATION multinode_bisect_write_ce 0.01
"""


def fio():
    side = {"io_bytes": 4096_000, "bw": 4000, "iops": 1000, "runtime": 1000}
    side["lat_ns"], side["clat_ns"] = {"mean": 5000.0}, {"percentile": {"99.000000": 9000}}
    job = {"jobname": "a", "groupid": 0, "error": 0, "job options": {"bs": "4k"}, "read": side}
    return json.dumps({"fio version": "fio-3.1", "jobs": [job, job]}, indent=2) + "\n"


def gbench(name="BM_Copy/8", times=(2.0, 2.1, 1.9)):
    runs = [
        {"name": name, "run_type": "iteration", "real_time": t, "time_unit": "us"} for t in times
    ]
    mean = {"name": f"{name}_mean", "run_name": name, "run_type": "aggregate", "real_time": 99}
    entries = [*runs, mean | {"aggregate_name": "mean"}]
    return json.dumps({"context": {"host_name": "box"}, "benchmarks": entries}, indent=2) + "\n"


def multichase():
    settings = "nr_threads = 1\npage_size = 4096 bytes\ntotal_memory = 1073741824 (1024.0 MiB)\n"
    settings += "stride = 512\ntlb_locality = 262144\nchase = simple\n"
    settings += "samples (one column per thread, one row per sample):\n"
    return (
        settings + "".join(f" {t}  avg={t}\n" for t in ("101.5", "97.125", "98.500")) + "97.125\n"
    )


def flash_attention():
    row = "{} fwd: {:.2f} TFLOPs/s, bwd: {:.2f} TFLOPs/s, fwd + bwd: {:.2f} TFLOPs/s\n"
    return "".join(
        f"### causal={causal}, headdim=128, batch_size=2, seqlen=8192 ###\n"
        + row.format("Flash2", 360 - 40 * causal, 300, 315.25 - 20 * causal)
        + row.format("Pytorch", 120, 150, 140.5)
        for causal in (False, True)
    )


def osu():
    lines = ["# OSU MPI-CUDA Bandwidth Test v7.4", "# Datatype: MPI_CHAR."]
    lines += ["# Size      Bandwidth (MB/s)", *(f"{n:<10}{n / 3.2:20.2f}" for n in SIZES[:3]), ""]
    lines += ["# OSU MPI Allreduce Latency Test v7.4"]
    lines += ["# Size       Avg Latency(us)   Min Latency(us)   Max Latency(us)  Iterations"]
    lines += [f"{n:<10}{n + 2.25:20.2f}{1:18.2f}{99:18.2f}{1000:12}" for n in (4, 8)]
    return "\n".join([*lines, "# OSU MPI Barrier Latency Test", "# Avg Latency(us)", "  13.57\n"])


def hipblaslt():
    """With a search among two algorithms."""
    header = "[{}]:transA,transB,batch_count,m,n,k,a_type,d_type,hipblaslt-Gflops,us\n"
    tried = [
        header.format(n)
        + f"    T,N,1,8192,8192,8192,f8_fnuz_r,f16_r,{2 * 8192**3 / us / 1e3:g},{us}\n"
        for n, us in enumerate((1000.5, 1250.5))
    ]
    start = "hipBLASLt version: 1000\nIs supported 2 / Total solutions: 2\n"
    return "".join([start, *tried, "Winner: \n", tried[0]])


NEWER = {
    "multichase": multichase(),
    "multichase-table": " CPU   NODE0   NODE1\n   0   101.5   188.2\n  64   187.9    99.8\n",
    "flash-attention": flash_attention(),
    "osu": osu(),
    "hipblaslt": hipblaslt(),
    "transferbench": """TransferBench v1.62.00
Test 1:
 Executor: GPU 00 |   96.000 GB/s |    2.000 ms |    192000000 bytes | 98.526  GB/s (sum)
     Transfer 00  |   48.000 GB/s |    2.000 ms |     96000000 bytes | G0 -> G000:004 -> G1
     Transfer 01  |   50.526 GB/s |    1.900 ms |     96000000 bytes | G0 -> G000:004 -> G2
 Aggregate (CPU)  |   80.000 GB/s |    2.400 ms |    192000000 bytes | Overhead: 0.400 ms
""",
    "vllm": """============ Serving Benchmark Result ============
Successful requests:                     100
Total input tokens:                      12800
Request throughput (req/s):              10.00
Output token throughput (tok/s):         1280.00
Peak output token throughput (tok/s):    9999.00
Total Token throughput (tok/s):          2560.00
---------------Time to First Token----------------
Mean TTFT (ms):                          70.25
Median TTFT (ms):                        60.25
Median TPOT (ms):                        7.50
==================================================
Throughput: 3.50 requests/s, 1792.25 tokens/s
Avg latency: 1.25 seconds
""",
}
"""Any of these can be cut between two lines and still be a log."""

ALL = {
    "nccl": nccl(),
    **{f"rocshmem-{layout}": rocshmem(layout) for layout in range(5)},
    "stream": stream(),
    "babelstream": babelstream(),
    "nvbandwidth": nvbandwidth(),
    "nvbandwidth-multinode": nvbandwidth_multinode(),
    "fio": fio(),
    "gbench": gbench(),
}
