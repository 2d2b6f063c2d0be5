"""The benchmarks of `bench gemm`, `linear` and `attention`, in their short forms for the suite."""

from collections.abc import Iterator

from blockwright.bench import gpu_timing
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.kernels import (
    attention,
    gemm,
    gemm_sweeps,
    gpu_report,
    linear,
    linear_report,
)
from blockwright.bench.results import Finding


def measure_gemm(job: BenchmarkJob) -> Iterator[Finding]:
    yield from gemm_sweeps.run(job)
    if job["full"] and job.device == "cpu":
        for measurement in gemm.measure(gemm.choose_cases((), (), full=False), job["rounds"]):
            yield from measurement.as_results()


def measure_linear(job: BenchmarkJob) -> Iterator[Finding]:
    is_cpu = job.device == "cpu"
    blocks, layers, rows = (
        ([(16, 1)], [(768, 3072)], [128]) if is_cpu else ([(64, 64)], [(8192, 8192)], [4096])
    )
    if is_cpu and job["full"]:
        blocks, rows = [(16, 1), (32, 32)], [1, 16, 128, 512]
    grid = linear.LinearGrid(
        [(outs, ins) for outs, ins in job["blocks"] or blocks],
        [(ins, outs) for ins, outs in job["layers"] or layers],
        job["densities"],
        job["rows"] or rows,
    )
    if is_cpu:
        for case in linear.measure(grid, rounds=job["rounds"], with_peers=job["peers"]):
            yield from linear_report.as_results(case)
        yield from linear_report.report_missing_peers() if job["peers"] else ()
        return
    from blockwright.bench.kernels import gpu_benchmarks

    like = gpu_timing.empty_on_gpu(job.device)
    for measurements in gpu_benchmarks.measure_linear(grid, like, job["rounds"]):
        yield from gpu_report.as_findings("linear", like, measurements)


def measure_attention(job: BenchmarkJob) -> Iterator[Finding]:
    is_cpu = job.device == "cpu"
    block, dtype = (64, "float32") if is_cpu else (128, "bfloat16")
    cases = ["sparse", "causal", "decode"] if job["full"] else ["sparse"]
    for length in job["lengths"] or [2048 if is_cpu and not job["full"] else 4096]:
        sizes = 1, job["heads"], length, job["head_dim"], block
        setup = attention.AttentionSetup(*sizes, dtype, job["flex"], job["rounds"])
        if is_cpu:
            for measurements in attention.measure(attention.choose_cases(cases, setup), setup):
                yield from attention.as_findings(setup, measurements)
            continue
        from blockwright.bench.kernels import gpu_benchmarks

        like = gpu_timing.empty_on_gpu(job.device)
        for measurements in gpu_benchmarks.measure_attention(setup, like.device):
            yield from gpu_report.as_findings("attention", like, measurements)
