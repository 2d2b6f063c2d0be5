"""The machine search and its process. No test depends on how long anything takes."""

import json
import sys
from dataclasses import replace

import processes
import pytest

import blockwright as bw
from blockwright.bench import sampling
from blockwright.bench.kernels import tuning
from blockwright.cpu import machine_search, tuned
from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.probes import ports
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit import listing, target
from blockwright.jit.scalars import f32
from blockwright.tuning import background, search, store
from blockwright.tuning.choice import RULE, Choice
from blockwright.tuning.kinds import KINDS

start = background.start_once.__wrapped__


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty store, in which searches may start."""
    monkeypatch.setattr(store, "path", lambda _: tmp_path / "tuning.json")
    monkeypatch.setattr(background, "_POLL_SECONDS", 0.01)
    monkeypatch.delenv("BLOCKWRIGHT_AUTOTUNE")
    monkeypatch.setattr(background, "start_once", lambda: None)
    yield tmp_path
    store.winners.cache_clear()
    store.machine_winners.cache_clear()


def store_every_kind(choice=RULE):
    for kind in KINDS:
        store.save_machine_winner(target.current(), kind, choice)


@pytest.mark.parametrize(
    ("cpu", "broadcasts", "core"),
    [
        ("generic", 2.0, "folding"),
        ("generic", 1.0, "prefetching"),
        ("znver4", 1.4, "folding"),
        ("znver4", 1.0, "pairing"),
        ("znver5", 1.4, "pairing"),
    ],
)
def test_clear_ports_overrule_the_name(monkeypatch, cpu, broadcasts, core):
    named = replace(target.BASELINES["avx512"], cpu=cpu)
    monkeypatch.setattr(ports, "broadcasts_per_fma", lambda *_: broadcasts)
    assert ports.find_core(this_machine(1)._replace(target=named), None) == core
    found = named.with_core(core)
    assert found.folds_broadcasts == (core == "folding") != found.waits_for_loads
    assert found.is_xeon_like == (core == "prefetching")


def test_the_probe_keeps_every_broadcast():
    assembly = listing.assembly(ports.BroadcastKernel(24), target.BASELINES["avx512"])
    assert assembly.count("vbroadcastss") == 24


def test_shared_caches_are_divided(tmp_path, monkeypatch):
    """On 32 cores of two threads each."""
    for level, size, cpus in ((1, "32K", "0,32"), (2, "1024K", "0,32"), (3, "32M", "0-63")):
        (index := tmp_path / f"cpu0/cache/index{level}").mkdir(parents=True)
        files = {"level": level, "type": "Unified", "size": size, "shared_cpu_list": cpus}
        for name, text in files.items():
            (index / name).write_text(f"{text}\n")
    (tmp_path / "online").write_text("0-63\n")
    monkeypatch.setattr(target, "_CPUS", tmp_path)
    monkeypatch.setattr(target, "_data_cache", target._data_cache.__wrapped__)
    sharing = target.threads_sharing.__wrapped__
    assert [sharing(2, threads) for threads in (1, 32, 33, 500)] == [1, 1, 2, 2]
    assert [target.reachable_l3_bytes(threads) >> 20 for threads in (1, 16, 64)] == [8, 16, 32]
    monkeypatch.setattr(target, "_CPUS", tmp_path / "absent")
    assert (sharing(2, 8), target.reachable_l3_bytes(1)) == (1, 32 << 20)


def test_a_gain_that_does_not_repeat_is_dropped(monkeypatch):
    class Trial:
        def build(self, choice):
            return choice, None

        def is_right(self, run):
            return True

    first = Choice(core="pairing")
    for last, winner in ((1.0, first), (1.2, first._replace(tile="other"))):
        gains = iter([1.2, 1.2, last])
        monkeypatch.setattr(search, "_race", lambda *_, gains=gains: (1.0, next(gains)))
        found = search.search(Trial(), start=first, variants={"tile": ["other"]}, confirmations=2)
        assert found.winner == winner


def test_launches_follow_the_machine_unless_their_class_has_a_winner(folder):
    call, machine = SparseCall(bw.patterns.dense((32, 9), (16, 1)), f32, 40, 9, 32), this_machine()
    store.save_machine_winner(machine.target, "thin forward", Choice(prefetch="off"))
    assert not tuned.forward(call, None, machine).kernel.tile.prefetch
    store.save(machine.target, tuned.sparse_case("forward", call, machine).shape_class, RULE)
    assert tuned.forward(call, None, machine).kernel.tile.prefetch


@pytest.mark.filterwarnings("error")
def test_an_unusable_result_is_redone_without_a_warning(folder, monkeypatch):
    store_every_kind()
    assert background.state() == "done"
    store.save_machine_winner(target.current(), "weight gradient", Choice(blocking="larger"))
    assert "weight gradient" not in store.machine_winners(target.current())
    store.machine_path(target.current()).write_text("{")
    assert background.state() == "not started"
    store_every_kind()
    monkeypatch.setattr(store, "LLVM_VERSION", "99")
    assert background.state() == "not started"


def test_a_search_that_keeps_failing_is_given_up(folder, monkeypatch):
    monkeypatch.setattr(background, "_PROGRAM", "raise SystemExit(1)")
    sampling.measure({"nothing": lambda: None}, rounds=1, timer=lambda *_: 1.0)
    assert background.state() == "failed"
    assert background._attempts_path().read_bytes() == b"..."


@pytest.mark.parametrize("obstacle", ["off", "running", "done", "frozen", "embedded", "no folder"])
def test_no_search_starts(folder, monkeypatch, obstacle):
    monkeypatch.setattr(background, "_spawn", lambda lock: pytest.fail("it started"))
    if obstacle == "running":
        with background.excluded():
            start()
            assert background.state() == "running"
        return
    if obstacle == "off":
        monkeypatch.setenv("BLOCKWRIGHT_AUTOTUNE", "0")
    elif obstacle == "done":
        store_every_kind()
    elif obstacle == "frozen":
        monkeypatch.setattr(sys, "frozen", True, raising=False)
    elif obstacle == "embedded":
        monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
    else:
        (folder / "file").touch()
        monkeypatch.setattr(store, "path", lambda _: folder / "file" / "tuning.json")
    start()
    background.finish()


def test_a_forked_child_does_not_keep_the_lock(tmp_path):
    code = """
        import os
        from blockwright.tuning import background

        (started, starts), (ended, ends) = os.pipe(), os.pipe()
        with background.excluded():
            if not os.fork():
                os.close(ends), os.write(starts, b"."), os.read(ended, 1), os._exit(0)
            os.read(started, 1)
            print(background.state())
        print(background.state())
    """
    assert processes.run(code, BLOCKWRIGHT_CACHE_DIR=tmp_path)[0] == "running\noff\n"


@pytest.mark.slow
def test_the_command_searches_every_kind_and_doctor_shows_it(folder, monkeypatch, command):
    monkeypatch.setattr(machine_search, "_LAYERS", [(40, 64, 64)])
    monkeypatch.setattr(machine_search, "_GEMMS", [(40, 64, 64, "NT")])
    monkeypatch.setattr(machine_search, "_thread_turn", lambda *_: 1.0)
    monkeypatch.setattr(ports, "broadcasts_per_fma", lambda *_: 1.4)
    for kind in KINDS:
        monkeypatch.setitem(KINDS, kind, {"prefetch": ["off"]} if kind == "thin forward" else {})
    monkeypatch.setattr(tuning, "make_cases", lambda *_, **__: [])
    status, out, _ = command("tune", "--json")
    assert status == 0
    assert [result["shape_class"] for result in json.loads(out)] == [f"any {k}" for k in KINDS]
    assert "done; thin forward: " in command("doctor")[1]


@pytest.mark.slow
def test_a_first_call_starts_a_search_that_outlives_it_unnoticed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BLOCKWRIGHT_CACHE_DIR", "cache")
    monkeypatch.delenv("BLOCKWRIGHT_AUTOTUNE")
    store_every_kind()
    file = store.machine_path(target.current())
    stored = json.loads(file.read_text())
    del stored["winners"]["thin integer"]
    file.write_text(json.dumps(stored))
    store.machine_winners.cache_clear()
    code = """
        import os, signal, sys, threading
        import numpy as np
        import blockwright as bw
        from blockwright.tuning import background

        # The search may import none of these, and must wait at this gate until the test opens it.
        for name in ("numpy", "signal", "torch", "blockwright"):
            with open(f"{name}.py", "w") as trap:
                trap.write("raise SystemExit(1)")
        os.mkfifo("gate")
        gate = f"open({os.path.abspath('gate')!r}).read(); assert 'torch' not in sys.modules"
        last = "machine_search.complete()"
        background._PROGRAM = background._PROGRAM.replace(last, f"{gate}; {last}")
        sys.path[0] = os.getcwd()
        sys.path_importer_cache[os.getcwd()] = None
        assert bw.matmul(np.ones(5, "f"), np.ones(5, "f")) == 5
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()
        try:
            print("it has a child", os.waitpid(-1, os.WNOHANG))
        except ChildProcessError:
            pass
    """
    assert processes.run(code, PYTHONWARNINGS="error") == ("", "")
    assert background.state() == "running"
    (tmp_path / "gate").write_text("")
    with background.excluded():
        assert background.state() == "done"
    assert not background._attempts_path().exists()
