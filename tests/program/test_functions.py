"""Each generated function against its reference, on several targets, with special values."""

import numpy as np
import pytest
from programs import assembled

from blockwright.cpu.common.backend import this_machine
from blockwright.jit import target
from blockwright.program.operators.elementwise import FUNCTIONS
from blockwright.runtime import LayerError, engine

SPECIAL = [0, -0.0, 1, -1, 0.5, -1.5, 2.5, 3, 1e-40, 1e-8, -1e-5, 88.7, 89, -100, 2**23 + 1, 1e9]
REALS = np.r_[SPECIAL, np.inf, -np.inf, np.nan, np.random.default_rng(0).normal(0, 4, 30)]
INTEGERS = np.r_[0, 1, -1, 7, -7, 2**31 - 1, -(2**31), np.arange(-20, 20, 3)]


@pytest.fixture(params=["avx512", "avx2", "generic"], autouse=True)
def _isa(request, monkeypatch):
    chosen = target.for_this_cpu(request.param)
    monkeypatch.setattr(engine, "this_machine", lambda n: this_machine(n)._replace(target=chosen))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_functions_match_their_references(dtype):
    rules = {n: rule for n, rule in FUNCTIONS.items() if dtype in rule.dtypes and rule.operands < 3}
    rules = {
        n: rule for n, rule in rules.items() if dtype == "int32" or n[:4] not in ("to_i", "to_u")
    }
    lines = [
        f"%{name} = {name}({', '.join(['%a', '%b'][: rule.operands])})"
        for name, rule in rules.items()
    ]
    program = assembled(
        [f"%a: {dtype}[n]", f"%b: {dtype}[n]"], lines, [f"%{n}" for n in rules], sizes="n"
    )
    values = (REALS if dtype == "float32" else INTEGERS).astype(dtype)
    a, b = (
        grid.ravel() for grid in np.meshgrid(values, values if dtype == "float32" else values[1:])
    )
    wanted = program.interpret(a, b)
    for name, found in program(a, b).items():
        # These grow from x times something that underflows or cancels, as PyTorch's do.
        floor = 1e-7 if "gelu" in name or name == "silu" else 1e-44
        np.testing.assert_allclose(
            found, wanted[name], rtol=5e-7 * (dtype == "float32"), atol=floor, err_msg=name
        )


def test_reductions_at_the_seams():
    names = "sum", "mean", "max", "min"
    lines = [f"%{name} = {name}(%x)" for name in names]
    program = assembled(["%x: float32[3, n]"], lines, [f"%{name}" for name in names], sizes="n")
    for length in (1, 7, 8, 31, 32, 33, 100_000):
        x = np.random.default_rng(length).normal(5, 1, (3, length)).astype(np.float32)
        x[1, -1], x[2, 0] = np.nan, -np.inf
        for name, found in program(x).items():
            np.testing.assert_allclose(found[:, 0], getattr(x.astype(float), name)(1), rtol=3e-7)


def test_dividing_by_zero_is_an_error_and_not_a_crash():
    program = assembled(
        ["%a: int64[n]"],
        ['%q = floor_div(int64(-9223372036854775808), %a) in "it"'],
        ["%q"],
        sizes="n",
    )
    assert program([-1, 2])["q"].tolist() == [-(2**63), -(2**62)]
    for run in (program, program.interpret):
        with pytest.raises(LayerError, match="'it' failed: an integer was divided by zero"):
            run([1] * 40 + [0])
