"""The default kernels, compiled for real GPUs with no GPU, and what their code must show."""

import json

import processes
import pytest

pytestmark = pytest.mark.slow

PRODUCTS = "forward", "input-grad", "sampled"
KERNELS = *PRODUCTS, "gemm", "attention", "attention-grad"
OTHER_ISAS = "sm_80", "sm_100", "gfx942"


def case(kernel, isa="sm_90", dtype="bfloat16", **options):
    return {"kernel": kernel, "isa": isa, "dtype": dtype, **options}


WIDE_PRODUCTS = [
    *(
        case(kernel, **options)
        for kernel in PRODUCTS
        for options in (
            {"block": [128, 128]},
            {},
            {"gated": True},
            {"features": 2056},
            {"features": 2057, "rows": 1001},
        )
    ),
    case("forward", dtype="float16", activation="gelu"),
    case("forward", block=[16, 1]),
    case("gemm"),
]
FEW_ROWS = [
    case("forward", rows=1, block=[128, 128]),
    case("gemm", shape=[1, 4096, 4096, "NT"]),
    case("attention", rows=1, head_dim=128),
]
ATTENTION = [
    case(kernel, block=[side, side], head_dim=head_dim, rows=4001)
    for kernel in ("attention", "attention-grad")
    for side in (64, 128)
    for head_dim in (64, 128)
]
ELSEWHERE = [
    *(case(kernel, isa) for isa in OTHER_ISAS for kernel in KERNELS),
    *(case("input-grad", isa, block=[16, 1], rows=8) for isa in (*OTHER_ISAS, "sm_90")),
    *(
        case(kernel, (*OTHER_ISAS, "sm_90")[(i + j) % 4], dtype)
        for j, dtype in enumerate(("tfloat32", "float32"))
        for i, kernel in enumerate(KERNELS)
    ),
]
CASES = WIDE_PRODUCTS + FEW_ROWS + ATTENTION + ELSEWHERE


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda c: "-".join(map(str, c.values())))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """A function from a case to its summary."""
    code = """
        import json
        from blockwright.bench.kernels.gpu_inspection import GpuKernelRequest, inspect_gpu_kernel
        from blockwright.gpu.common.tiles import KNOWN_GPUS
        for case in {}:
            case["block"] = tuple(case.get("block", (64, 64)))
            request = GpuKernelRequest(gpu=KNOWN_GPUS[case.pop("isa")], **case)
            print(json.dumps(inspect_gpu_kernel(request).summary))
    """
    cache = tmp_path_factory.mktemp("triton")
    started = [
        processes.start(code.format(CASES[i::2]), TRITON_INTERPRET=0, TRITON_CACHE_DIR=cache)
        for i in (0, 1)
    ]
    halves = [processes.finish(child, timeout=900)[0].splitlines() for child in started]
    return lambda case: json.loads(halves[CASES.index(case) % 2][CASES.index(case) // 2])


def main_loops(summary):
    """Each kernel's first. In attention that is the one for full blocks."""
    return [k["loops"][0] for k in summary["kernels"] if k["name"] != "prepare_statistics"]


@each(CASES)
def test_kernels_use_the_matrix_units_fit_and_do_not_spill(compiled, case):
    summary = compiled(case)
    assert summary["kernels"]
    for kernel in summary["kernels"]:
        # NVIDIA has no matrix unit for exact fp32.
        has_units = case["dtype"] != "float32" or case["isa"] == "gfx942"
        assert (kernel["matrix_instructions"] > 0) == has_units
        assert kernel["shared_bytes"] <= summary["most_shared_bytes"]
        assert case["isa"] == "gfx942" or kernel["spilled_bytes"] == 0


@each(WIDE_PRODUCTS + FEW_ROWS + ATTENTION)
def test_loads_are_wide_and_pipelined_and_wide_tiles_use_wgmma(compiled, case):
    loops = main_loops(compiled(case))
    assert len(loops) == 1 + (case["kernel"] == "attention-grad")
    for loop in loops:
        assert loop["pipelined_loads"] >= 2  # for both operands
        assert loop["narrow_loads"] == 0
        assert (loop["warpgroup_products"] > 0) == (case not in FEW_ROWS)


@each(ATTENTION)
def test_a_step_in_a_full_block_of_attention_is_short(compiled, case):
    assert max(loop["instructions"] for loop in main_loops(compiled(case))) <= 450


@each([case for case in WIDE_PRODUCTS if case["kernel"] != "sampled"])
def test_two_programs_with_short_loops_fit_on_a_processor(compiled, case):
    """One then works while the other starts or ends, which is what a persistent kernel gains."""
    (kernel,) = compiled(case)["kernels"]
    assert 2 * (kernel["shared_bytes"] + 1024) <= 228 << 10
    assert 2 * kernel["registers"] * 32 * kernel["tile"]["warps"] <= 64 << 10


def test_the_command_shows_it(tmp_path):
    code = """
        import sys
        from blockwright.cli import main
        sys.argv = "blockwright inspect kernel forward --target sm_90 --activation gelu".split()
        main()
    """
    out, _ = processes.run(code, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    shown = "forward, for sm_90", "of 227 KiB", "Spills               0 B", "0 loads of 2 bytes"
    assert all(text in out for text in shown)


def test_grouped_products_and_biased_attention_compile_and_fit(tmp_path):
    code = """
        import torch
        from blockwright import masks, patterns
        from blockwright.gpu.common import launch
        from blockwright.gpu.common.tiles import KNOWN_GPUS
        from blockwright.gpu.compiling import compile_launch
        from blockwright.gpu.sparse import grouped
        from blockwright.ops.attention import on_gpu
        from blockwright.ops.attention.on_cpu import AttentionOptions, BiasGradients

        def new(*shape, dtype=torch.bfloat16):
            return torch.empty(shape, dtype=dtype, device="meta")

        gpu, x, offsets = KNOWN_GPUS["sm_90"], new(4096, 512), new(9, dtype=torch.int64)
        q, lse, mask = new(2, 8, 512, 64), new(2, 8, 512, dtype=torch.float32), masks.causal(512)
        with launch.record_launches(gpu) as launches:
            for layout in None, patterns.random((8 * 512, 512), 64, 0.2, seed=0):
                weight = new(8, 512, 512) if layout is None else new(layout.nnz, 64, 64).mT
                grouped.multiply(x, weight, offsets, layout, 512, False)
                grouped.sample(x, x, offsets, layout)
            for bias in new(8, 257), new(1, 8, mask.blocks_per_head, 64, 64):
                options = AttentionOptions(None, new(8), None, None, None, 0.0, 0, 0, bias)
                on_gpu.forward(q, q, q, mask, options)
                on_gpu.backward((q, lse, q, lse), q, q, q, mask, options, BiasGradients(True, True))
        for kernel in (compile_launch(recorded, gpu) for recorded in launches):
            assert kernel.matrix_instructions and kernel.shared_bytes <= gpu.shared_bytes
            print(kernel.name)
    """
    out, _ = processes.run(code, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    assert {"grouped_forward", "grouped_sampled", "bias_gradients"} <= set(out.split())
