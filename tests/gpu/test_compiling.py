"""The default kernels, compiled for real GPUs with no GPU."""

import json

import processes
import pytest

pytestmark = pytest.mark.slow

ISAS = "sm_80", "sm_90", "sm_100", "gfx942"
KERNELS = [
    *(
        (name, block)
        for name in ("forward", "input-grad", "sampled")
        for block in ((64, 64), (16, 1))
    ),
    *((name, (64, 64)) for name in ("gemm", "attention", "attention-grad")),
]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Each kernel in bf16 for each GPU, and in the other dtypes for one GPU in turn."""
    cases = [(isa, "bfloat16", *kernel) for isa in ISAS for kernel in KERNELS]
    cases += [
        (ISAS[(i + j) % 4], dtype, *kernel)
        for j, dtype in enumerate(("float16", "tfloat32", "float32"))
        for i, kernel in enumerate(KERNELS)
    ]
    code = """
        import json
        from blockwright.bench.kernels.gpu_inspection import GpuKernelRequest, inspect_gpu_kernel
        from blockwright.gpu.common.tiles import KNOWN_GPUS
        print(json.dumps([
            [
                (isa, dtype, name, block),
                inspect_gpu_kernel(GpuKernelRequest(name, KNOWN_GPUS[isa], dtype, block)).summary,
            ]
            for isa, dtype, name, block in {}
        ]))
    """
    cache = tmp_path_factory.mktemp("triton")
    started = [
        processes.start(code.format(cases[i::2]), TRITON_INTERPRET=0, TRITON_CACHE_DIR=cache)
        for i in (0, 1)
    ]
    return [row for child in started for row in json.loads(processes.finish(child, timeout=900)[0])]


@pytest.mark.parametrize("isa", ISAS)
def test_kernels_use_the_matrix_units_fit_and_do_not_spill(compiled, isa):
    for_isa = [(case, summary) for case, summary in compiled if case[0] == isa]
    assert len(for_isa) > len(KERNELS)
    for case, summary in for_isa:
        for kernel in summary["kernels"]:
            # NVIDIA has no matrix unit for exact fp32.
            has_units = kernel["name"] != "add_parts" and (case[1] != "float32" or isa == "gfx942")
            assert (kernel["matrix_instructions"] > 0) == has_units, case
            assert kernel["shared_bytes"] <= summary["most_shared_bytes"], case
            assert isa == "gfx942" or kernel["spilled_bytes"] == 0, case


def test_the_command_shows_it(tmp_path):
    code = """
        import sys
        from blockwright.cli import main
        sys.argv = "blockwright inspect kernel forward --target sm_90 --activation gelu".split()
        main()
    """
    out, _ = processes.run(code, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    assert all(
        text in out
        for text in (
            "forward, for sm_90",
            "Matrix instructions",
            "of 227 KiB",
            "Spills               0 B",
        )
    )
