"""The search, its checks and its store. Races are decided by made-up clocks, never by real ones."""

import json
from itertools import product

import numpy as np
import numpy_products
import pytest

import blockwright as bw
from blockwright.bench.kernels import tuning
from blockwright.core.errors import WrongResultError
from blockwright.cpu import tuned
from blockwright.cpu.catalog import KernelRequest
from blockwright.cpu.common.backend import NUMPY, this_machine
from blockwright.cpu.dense import matmul
from blockwright.cpu.dense.launch import dense_kernel
from blockwright.cpu.sparse.launch import SparseCall, forward_kernel
from blockwright.jit import target
from blockwright.jit.kernel import build
from blockwright.jit.scalars import bf16, f32, q8
from blockwright.tuning import background, search, store
from blockwright.tuning.choice import RULE, SETTINGS, Choice


def clear_caches():
    store.winners.cache_clear()
    matmul._launch.cache_clear()


@pytest.fixture(autouse=True)
def store_file(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "path", lambda _: tmp_path / "tuning.json")
    monkeypatch.setattr(background, "start_once", lambda: None)
    clear_caches()
    yield tmp_path / "tuning.json"
    clear_caches()


class FakeTrial:
    def __init__(self, monkeypatch, seconds, wrong=lambda choice: False):
        self.wrong = wrong
        monkeypatch.setattr(
            search, "_race", lambda a, b, *_: (seconds(a()), seconds(a()) / seconds(b()))
        )

    def build(self, choice):
        return choice, lambda: choice

    def is_right(self, run):
        return not self.wrong(run())


def test_the_search_keeps_real_gains_and_drops_wrong_results(monkeypatch):
    def seconds(choice):
        gains = {
            "tile": ("other", 0.5),
            "blocking": ("larger", 0.8),
            "unroll": ("more", 0.99),
            "threads": ("half", 0.1),
        }
        return np.prod(
            [gain for knob, (value, gain) in gains.items() if getattr(choice, knob) == value]
        )

    result = search.search(FakeTrial(monkeypatch, seconds, lambda choice: choice.threads == "half"))
    assert result.winner == Choice(tile="other", blocking="larger")
    assert result.rule_seconds / result.seconds == pytest.approx(2.5)
    assert result.wrong == (result.winner._replace(threads="half"),)
    with pytest.raises(WrongResultError):
        search.search(FakeTrial(monkeypatch, seconds, lambda choice: True))


def cases():
    machine, layout = this_machine(2), bw.patterns.random((200, 301), (16, 2), 0.4, seed=0)
    call = SparseCall(layout, f32, 70, 301, 200)
    return [
        tuned.dense_case(f32, 70, 200, 301, "NN", machine),
        tuned.dense_case(bf16, 1, 200, 301, "NT", machine),
        tuned.streamed_case(q8, 70, 35, 1301, machine),
        *(tuned.sparse_case(name, call, machine) for name in tuned.SPARSE_PRODUCTS),
        tuned.sparse_case("forward", call._replace(rows=1, storage=q8), machine),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("case", cases(), ids=lambda case: case.shape_class)
def test_every_candidate_is_right_and_a_wrong_one_would_be_caught(case):
    result = case.tune(rounds=1)
    assert result.candidates >= 4
    assert result.wrong == ()

    trial = case.make_trial()
    _, run = trial.build(RULE)

    def off_by_one(place):
        run()
        trial.result.flat[place] += 1

    assert not trial.is_right(lambda: off_by_one(0))
    trial._first = None
    assert trial.is_right(run)
    assert not trial.is_right(lambda: off_by_one(trial.result.size // 2))
    assert not trial.is_right(lambda: None)


@pytest.mark.parametrize("isa", target.BASELINES)
def test_every_tile_on_offer_fits_the_registers(isa):
    cpu = target.BASELINES[isa]
    gemm_spec, sparse_spec = (
        KernelRequest("gemm", cpu).kernel().spec,
        KernelRequest("forward", cpu).kernel().spec,
    )
    for tile, unroll in product(SETTINGS["tile"], SETTINGS["unroll"]):
        choice = Choice(tile, unroll)
        kernels = [dense_kernel(gemm_spec, cols, cpu, choice) for cols in (1, 35, 64)]
        for kernel in kernels + [
            forward_kernel(cpu, sparse_spec, None, rows, choice) for rows in (1, 2, 64)
        ]:
            assert build(kernel, cpu).registers_needed <= cpu.registers, kernel


def test_without_the_setting_nothing_is_timed_or_stored(store_file, monkeypatch):
    monkeypatch.delenv("BLOCKWRIGHT_AUTOTUNE")
    monkeypatch.setattr(tuned, "search", None)
    assert bw.matmul(np.ones((40, 9), "f"), np.ones((9, 40), "f")).sum() == 14400
    assert not store_file.exists()


def test_the_setting_tunes_each_class_once_and_later_calls_follow_the_store(
    store_file, monkeypatch
):
    winner, searches = Choice(prefetch="off"), []
    result = search.SearchResult(winner, 1.0, 2.0, 2, ())
    monkeypatch.setattr(tuned, "search", lambda trial, rounds: searches.append(trial) or result)
    monkeypatch.setenv("BLOCKWRIGHT_AUTOTUNE", "1")
    layout = bw.patterns.dense((32, 9), (16, 1))
    for rows in (40, 50):
        x = np.ones((rows, 9), "f")
        assert (bw.matmul(x, x.T) == 9).all()
        assert (numpy_products.linear(x, np.ones((18, 16, 1), "f"), layout) == 9).all()
    assert len(searches) == len(json.loads(store_file.read_text())["winners"]) == 2

    monkeypatch.delenv("BLOCKWRIGHT_AUTOTUNE")
    store.winners.cache_clear()
    views = map(NUMPY.view, (x, x.T, np.ones((50, 50), "f")))
    assert not tuned.dense(*views, this_machine()).kernel.tile.prefetch
    assert not tuned.forward(
        SparseCall(layout, f32, 33, 9, 32), "relu", this_machine()
    ).kernel.tile.prefetch
    assert tuned.forward(
        SparseCall(layout, f32, 99, 9, 32), None, this_machine()
    ).kernel.tile.prefetch


@pytest.mark.parametrize("storage", ["float32", "int8"])
@pytest.mark.parametrize(("rows", "outs"), [(4, 20), (64, 20), (64, 200)])
def test_a_packed_weight_follows_what_the_command_tunes(monkeypatch, rows, outs, storage):
    result = search.SearchResult(Choice(tile="other", packing="all"), 1.0, 2.0, 2, ())
    monkeypatch.setattr(tuned, "search", lambda trial, rounds: result)
    monkeypatch.setenv("BLOCKWRIGHT_AUTOTUNE", "1")
    layer = bw.PackedLinear(np.full((outs, 30), 127), np.ones(outs), storage=storage)
    assert (layer(np.ones((rows, 30), "f")) == 30 * 127 + 1).all()
    options = {"block": (16, 1), "density": 1, "dtype": "float32", "threads": None}
    (case,) = tuning.make_cases([], [], [(rows, 30, outs)], storage=storage, **options)
    assert list(store.winners(target.current())) == [case.shape_class]


def test_a_store_that_cannot_be_written_costs_only_a_warning(store_file, monkeypatch):
    store_file.mkdir()
    monkeypatch.setenv("BLOCKWRIGHT_AUTOTUNE", "1")
    with pytest.warns(UserWarning, match="ignoring the tuning store|only for this process"):
        assert bw.matmul(np.ones(5, "f"), np.ones(5, "f")) == 5


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[:60], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: text.replace('"off"', "99"), "damaged"),
        (lambda text: text.replace('"prefetch"', '"speed"'), "damaged"),
        (lambda text: text.replace('"kernels": "', '"kernels": "0'), "stale"),
        (lambda text: text.replace('"cpu": "', '"cpu": "Other '), "stale"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "stale"),
    ],
)
def test_a_stale_or_damaged_store_is_ignored_with_a_warning(store_file, damage, reason):
    cpu = target.current()
    store.save(cpu, "old", Choice(prefetch="off"))
    store_file.write_text(damage(store_file.read_text()))
    store.winners.cache_clear()
    with pytest.warns(UserWarning, match=f"ignoring the tuning store .* {reason}"):
        assert store.winners(cpu) == {}
    store.save(cpu, "new", RULE)
    store.winners.cache_clear()
    assert store.winners(cpu) == {"new": RULE}
