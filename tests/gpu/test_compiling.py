"""The default kernels, compiled for real cards with no GPU."""

import json

import processes
import pytest

pytestmark = pytest.mark.slow

CARDS = "sm_80", "sm_90", "sm_100", "gfx942"
KERNELS = [
    *(
        (kind, block)
        for kind in ("forward", "input-grad", "sampled")
        for block in ((64, 64), (16, 1))
    ),
    *((kind, (64, 64)) for kind in ("gemm", "attention", "attention-grad")),
]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Each kernel in bf16 for each card, and in the other dtypes for one card in turn."""
    cases = [(card, "bfloat16", *own) for card in CARDS for own in KERNELS]
    cases += [
        (CARDS[(i + j) % 4], dtype, *own)
        for j, dtype in enumerate(("float16", "tfloat32", "float32"))
        for i, own in enumerate(KERNELS)
    ]
    code = """
        import json
        from blockwright.bench.gpu_inspection import Request, inspect
        from blockwright.tuning.gpu import CARDS
        print(json.dumps([
            [(card, dtype, kind, block), inspect(Request(kind, CARDS[card], dtype, block)).summary]
            for card, dtype, kind, block in {}
        ]))
    """
    cache = tmp_path_factory.mktemp("triton")
    started = [
        processes.start(code.format(cases[i::2]), TRITON_INTERPRET=0, TRITON_CACHE_DIR=cache)
        for i in (0, 1)
    ]
    return [found for own in started for found in json.loads(processes.finish(own, timeout=900)[0])]


@pytest.mark.parametrize("card", CARDS)
def test_kernels_use_the_matrix_units_fit_and_do_not_spill(compiled, card):
    own = [(case, summary) for case, summary in compiled if case[0] == card]
    assert len(own) > len(KERNELS)
    for case, summary in own:
        for kernel in summary["kernels"]:
            # NVIDIA has no matrix unit for exact fp32.
            has_units = kernel["name"] != "add_parts" and (case[1] != "float32" or card == "gfx942")
            assert (kernel["matrix_instructions"] > 0) == has_units, case
            assert kernel["shared_bytes"] <= summary["most_shared_bytes"], case
            assert card == "gfx942" or kernel["spilled_bytes"] == 0, case


def test_the_command_shows_it(tmp_path):
    code = """
        import sys
        from blockwright.cli import main
        sys.argv = "blockwright inspect kernel forward --target sm_90 --activation gelu".split()
        main()
    """
    out, _ = processes.run(code, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    assert all(
        own in out
        for own in (
            "forward, for sm_90",
            "Matrix instructions",
            "of 227 KiB",
            "Spills               0 B",
        )
    )
