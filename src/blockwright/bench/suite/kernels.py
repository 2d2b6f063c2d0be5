"""The benchmarks of our kernels, as jobs of the suite."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch

from blockwright.bench import gpu_timing
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.kernels import attention as attention_cases
from blockwright.bench.kernels import attention_report, gemm_report, gemm_sweeps, linear_report
from blockwright.bench.kernels import gemm as gemm_cases
from blockwright.bench.kernels import linear as linear_cases
from blockwright.bench.results import Finding, Problem


def _example(job: BenchmarkJob) -> torch.Tensor:
    return torch.empty(0, device=gpu_timing.require_device(job.device), dtype=torch.bfloat16)


def gemm(job: BenchmarkJob) -> Iterator[Finding]:
    yield from gemm_sweeps.run(job)
    if job["full"] and job.device == "cpu":
        for own in gemm_cases.measure(gemm_cases.plan((), (), full=False), rounds=job["rounds"]):
            yield from gemm_report.findings([own])


def linear(job: BenchmarkJob) -> Iterator[Finding]:
    is_cpu = job.device == "cpu"
    blocks, layers, rows = (
        ([(16, 1)], [(768, 3072)], [128]) if is_cpu else ([(64, 64)], [(8192, 8192)], [4096])
    )
    if is_cpu and job["full"]:
        blocks, rows = [(16, 1), (32, 32)], [1, 16, 128, 512]
    grid = linear_cases.Grid(
        [(r, c) for r, c in job["blocks"] or blocks],
        [(ins, outs) for ins, outs in job["layers"] or layers],
        job["densities"],
        job["rows"] or rows,
    )
    if is_cpu:
        for cell in linear_cases.measure(grid, rounds=job["rounds"], with_peers=job["peers"]):
            yield from linear_report.cell_results(cell)
        yield from linear_report.missing_peers() if job["peers"] else ()
        return
    from blockwright.bench.kernels import gpu_benchmarks, gpu_report

    like = _example(job)
    for step in gpu_benchmarks.linear(grid, like.device, like.dtype, job["rounds"]):
        yield from gpu_report.findings("linear", like, step)


def attention(job: BenchmarkJob) -> Iterator[Finding]:
    is_cpu = job.device == "cpu"
    for length in job["lengths"] or [2048 if is_cpu and not job["full"] else 4096]:
        sizes = 1, job["heads"], length, job["head_dim"], 64 if is_cpu else 128
        dtype = "float32" if is_cpu else "bfloat16"
        setup = attention_cases.Setup(*sizes, dtype, job["flex"], job["rounds"])
        cases = ["sparse", "causal", "decode"] if job["full"] else ["sparse"]
        if is_cpu:
            for case in attention_cases.plan(cases, setup):
                yield from attention_report.findings(setup, attention_cases.CASES[case](setup))
            continue
        from blockwright.bench.kernels import gpu_benchmarks, gpu_report

        like = _example(job)
        for step in gpu_benchmarks.attention(setup, like.device):
            yield from gpu_report.findings("attention", like, step)


def model(job: BenchmarkJob) -> Iterator[Finding]:
    from blockwright.bench.models.builtin import Suite, as_results

    suite = Suite(Path(job.scratch), job["rounds"], 1000, job.device)
    if job.device != "cpu":
        rows = suite.as_module(32, torch.float16)
        yield from as_results(list(rows), job.device)
        return
    for case in job["cases"]:
        if case in ("distilbert", "resnet", "start") and not all(
            map(find_spec, ("onnx", "onnxruntime"))
        ):
            reason, remedy = "ONNX Runtime is not installed", "install the [peers] extra"
            yield Problem(f"model/{case}", "skipped", reason, remedy)
        else:
            yield from as_results(list(getattr(suite, case)()))
