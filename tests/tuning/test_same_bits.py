"""Whatever the machine search stores, every result keeps the bits that the rule gave it."""

from dataclasses import replace

import numpy as np
import numpy_products
import pytest

import blockwright as bw
from blockwright.cpu import tuned
from blockwright.cpu.common import blocking
from blockwright.cpu.common.backend import NUMPY, this_machine
from blockwright.cpu.dense import tiles as dense_tiles
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.cpu.trials import DenseTrial, IntegerTrial, SameBitsTrial, normal
from blockwright.jit import target
from blockwright.jit.scalars import f32, q8
from blockwright.tuning import store
from blockwright.tuning.choice import RULE, Choice
from blockwright.tuning.kinds import KINDS

# Whose rules to follow, in instructions that run here.
CPUS = [
    ("avx512", "znver4"),
    pytest.param(("avx512", "skylake-avx512"), marks=pytest.mark.slow),
    *(pytest.param((isa, ""), marks=pytest.mark.slow) for isa in ("avx2", "neon", "generic")),
]
ROWS = 1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 64, 65, 80, 97, 130, 300


@pytest.fixture(params=CPUS, ids="-".join)
def machine(request, monkeypatch):
    isa, cpu = request.param
    build = target.for_this_cpu(isa)
    if cpu and not (build.is_x86 and target.host().isa == isa):
        pytest.skip("these rules are for AVX-512")
    # Small products then have several panels, spans, steps, parts and threads.
    for rules in (blocking, dense_tiles):
        monkeypatch.setattr(
            rules,
            "cache_bytes_per_thread",
            lambda *asked: (1 << 16) // target.threads_sharing(*asked),
        )
    monkeypatch.setattr(blocking, "PRODUCTS_PER_THREAD", 1)
    monkeypatch.setattr(dense_tiles, "_LEAST_DEPTH_STEP", 32)
    monkeypatch.setattr(dense_tiles, "_LEAST_SPLIT_DEPTH", 64)
    return this_machine()._replace(target=replace(build, cpu=cpu or build.cpu))


def winners(kind, cpu):
    """Two choices that between them take every value of every knob, and both other cores."""
    variants = KINDS[kind] | {"core": [c for c in KINDS[kind]["core"] if c != cpu.named_core]}
    first = Choice(**{knob: values[0] for knob, values in variants.items()})
    return first, Choice(**{knob: values[1] for knob, values in variants.items() if values[1:]})


@pytest.fixture
def check(machine, monkeypatch):
    def check(kind, compute):
        found = []
        for stored in ({}, *({kind: winner} for winner in winners(kind, machine.target))):
            monkeypatch.setattr(store, "machine_winners", lambda _, stored=stored: stored)
            found.append(compute().tobytes())
        assert len(set(found)) == 1

    return check


def layers(block, machine, row_counts=ROWS):
    rng = np.random.default_rng(0)
    for rows in row_counts:
        outs, ins = (step * int(rng.integers(1, 500 // step)) for step in block)
        layout = bw.patterns.random((outs, ins), block, rng.choice([0.1, 0.5, 1]), seed=rows)
        values = normal((layout.nnz, *block[::-1]), f32, 0).mT
        x, dy = normal((rows, ins), f32, 1), normal((rows, outs), f32, 2)
        yield layout, values, x, dy, machine._replace(threads=int(rng.integers(1, 4)))


@pytest.mark.parametrize(
    ("kind", "block"),
    [("thin forward", (16, 1)), ("thin forward", (4, 2)), ("square forward", (32, 32))],
)
def test_forward(machine, check, kind, block):
    for layout, values, x, dy, on in layers(block, machine):
        arguments = x, values, layout, dy[0]
        check(kind, lambda a=arguments, on=on: numpy_products.linear(*a, machine=on))


def test_a_row_stays_independent_of_its_batch(machine, monkeypatch):
    ((layout, values, x, dy, on),) = layers((16, 1), machine, [130])

    def first_row(rows):
        call = SparseCall(layout, f32, rows, *layout.shape[::-1], batch_invariant=True)
        tuned.forward(call, None, on).run(x.ctypes.data, values.ctypes.data, dy.ctypes.data)
        return dy[0].tobytes()

    wanted = first_row(130)
    for winner in winners("thin forward", machine.target):
        monkeypatch.setattr(store, "machine_winners", lambda _, w=winner: {"thin forward": w})
        assert {first_row(rows) for rows in (1, 4, 5, 17, 130)} == {wanted}


def test_both_gradients(machine, check):
    for layout, values, x, dy, on in layers((16, 1), machine):
        for kind, product, operands in (
            ("input gradient", numpy_products.transposed_linear, (dy, values, layout)),
            ("weight gradient", numpy_products.sampled_matmul, (dy.T, x.T, layout)),
        ):
            check(kind, lambda f=product, operands=operands, on=on: f(*operands, machine=on))


def test_dense(machine, check):
    rng = np.random.default_rng(0)
    for m in (*ROWS, *rng.integers(2, 256, 30).tolist()):
        n, k, threads = map(int, rng.integers(1, (600, 600, 5)))
        a, b, c = normal((m, k), f32, 0), normal((n, k), f32, 1).T, np.empty((m, n), "f")

        def multiply(arrays=(a, b, c), threads=threads):
            launch = tuned.dense(*map(NUMPY.view, arrays), machine._replace(threads=threads))
            launch.run(*(array.ctypes.data for array in arrays))
            return arrays[2]

        check("small dense", multiply)


def test_integers(machine, check):
    for layout, _, x, _, on in layers((32, 8), machine, (5, 130)):
        call = SparseCall(layout, f32, *x.shape, layout.shape[0], storage=q8)

        def multiply(call=call, on=on):
            trial = IntegerTrial(call, tuned.integer_machine(call, on))
            trial.build(RULE)[1]()
            return trial.result

        check("square integer", multiply)


def test_the_search_would_notice_another_order():
    machine = this_machine(1)
    product = DenseTrial(f32, 64, 40, 3000, "NT", machine, draw=normal)
    trial = SameBitsTrial([product], machine.target)
    assert trial.is_right(trial.build(Choice(blocking="smaller"))[1])
    assert not trial.is_right(product.build(Choice(blocking="smaller"))[1])
    assert not trial.is_right(lambda: None)
