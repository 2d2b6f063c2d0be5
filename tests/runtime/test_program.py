import asyncio
import json
import time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait

import numpy as np
import processes
import pytest
from programs import COUNT_DOWN, assembled

import blockwright as bw
from blockwright.runtime import LayerError, engine

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
LOOKUP = [
    '%rows = gather(@table, %ids, _) in "words"',
    "%total = sum(%rows)",
    "%twice = add(%x, %x)",
]


def lookup(threads=None):
    inputs = ["%ids: int64[n]", "%x: float32[m]"]
    return assembled(
        inputs, LOOKUP, ["%total", "%twice"], tensors={"table": TABLE}, sizes="nm", threads=threads
    )


def test_inputs_by_position_or_name_and_outputs_in_new_arrays():
    program, x = lookup(), np.float32([1, 2, 3, 4])[::2]
    first = program(np.int32([3]), x=x)
    second = program(x=[5], ids=[0, 1])
    assert [output.tolist() for output in first.values()] == [[[30]], [2, 6]]
    assert [output.tolist() for output in second.values()] == [[[3], [12]], [10]]
    same = assembled(["%x: float32[2]"], ["%y = reshape(%x, shape=[2])"], ["%x", "%y"])(
        x := x.copy()
    )
    assert not any(np.shares_memory(output, x) for output in same.values())
    assert not np.shares_memory(*same.values())


@pytest.mark.parametrize(
    ("given", "named", "kind", "message"),
    [
        (([1],), {}, TypeError, "x is missing"),
        (([1], [1], [1]), {}, TypeError, "3 inputs were given"),
        (([1],), {"y": [1]}, TypeError, "no input called 'y'"),
        (([[1]], [1]), {}, ValueError, "needs 1 dimensions"),
        ((np.ones(1), [1]), {}, TypeError, "ids has dtype float64"),
        (([1.5], [1]), {}, ValueError, "1.5, which is no int64"),
        (([1], np.ones(1)), {}, TypeError, "x has dtype float64"),
        (([], [1]), {}, ValueError, "n is 0"),
        (([1, [2]], [1]), {}, ValueError, "differ in length"),
        (("text",), {}, TypeError, "no tokenizer"),
    ],
)
def test_wrong_inputs_show_the_signature(given, named, kind, message):
    with pytest.raises(kind, match=rf"{message}.*\(ids: int64\[n\], x: float32\[m\]\)"):
        lookup()(*given, **named)


def test_a_failure_reaches_only_what_depends_on_it_even_in_a_later_request():
    program = lookup()
    for bad in (4, -1, 2**62):
        with pytest.raises(LayerError, match=f"'words' failed: index {bad} is out of range for 4"):
            program([0, bad], [1])
    first = program.submit([9], [1])
    assert first["twice"].result().tolist() == [2]
    assert first["total"].exception() is first.exception()
    assert first.exception().layer == "words"
    failed = Future()
    second = program.submit(failed, first["twice"])
    failed.set_exception(KeyError("upstream"))
    assert second["twice"].result().tolist() == [4]
    assert isinstance(second["total"].exception(), KeyError)
    assert program([1], [1])["total"].tolist() == [[12]]
    assert program.counters[:3] == (6, 5, 0)


def test_a_failure_in_a_loop_ends_it():
    lines = [*COUNT_DOWN[:6], '%less = gather(@next, %i, _) in "next"', "return %less"]
    program = assembled(["%n: int64[]"], lines, ["%left"], tensors={"next": np.array([0, 0, 1, 7])})
    assert program(2)["left"] == 0
    with pytest.raises(LayerError, match="'next' failed: index 7"):
        program(3)


def test_futures_chain_without_holding_a_thread_and_can_be_awaited():
    program, start = (
        assembled(["%x: int64[]"], ["%y = add(%x, int64(1))"], ["%y"], threads=1),
        Future(),
    )
    future = start
    for _ in range(2000):
        future = program.submit(future)
    reused = np.array(5)
    other = program.submit(reused)
    reused += 100

    async def both():
        start.set_result(0)
        return await future["y"], await other

    assert asyncio.run(both()) == (2000, {"y": 6})


def test_running_and_waiting_requests_can_be_cancelled():
    program = assembled(["%n: int64[]"], COUNT_DOWN, ["%left"], threads=1)
    assert program(1000)["left"] == 0
    endless, waiting, after = map(program.submit, (-1, -1, 3))
    while program._requests.state.engine._spare.value:
        time.sleep(0.001)
    assert waiting.cancel()
    assert endless["left"].cancel()  # its only output
    assert after.result(timeout=60)["left"] == 0
    assert not wait([endless, waiting, endless["left"]], timeout=60).not_done
    with pytest.raises(CancelledError):
        endless.result()
    assert program.counters[:3] == (4, 0, 2)


def test_a_timeout_stops_a_request():
    program = assembled(["%n: int64[]"], COUNT_DOWN, ["%left"], threads=1)
    with pytest.raises(TimeoutError, match=r"0\.05 s"):
        program(-1, timeout=0.05)
    assert isinstance(program.submit(n=-1, timeout=0)["left"].exception(60), TimeoutError)
    assert program(3, timeout=60)["left"] == program(3, timeout=None)["left"] == 0
    with pytest.raises(ValueError, match="timeout must be"):
        program(3, timeout=-1)
    assert assembled(["%timeout: int64[]"], [], ["%timeout"])(timeout=7) == {"timeout": 7}


def test_a_callback_may_call_the_program():
    program, start, found = (
        assembled(["%n: int64[]"], COUNT_DOWN, ["%left"], threads=1),
        Future(),
        Future(),
    )
    program.submit(start).add_done_callback(lambda done: found.set_result(program(done)))
    start.set_result(2)
    assert found.result(timeout=60) == {"left": 0}


def test_many_threads_share_a_program_and_its_budget(monkeypatch):
    program, running, run = lookup(threads=2), [], engine.StepTable.run

    def watched(table):
        running.append(2 - program._requests.state.engine._spare.value)
        run(table)

    def request(size):
        x = np.arange(size * 997, dtype=np.float32)
        return np.array_equal(program([size % 4], x)["twice"], 2 * x)

    monkeypatch.setattr(engine.StepTable, "run", watched)
    monkeypatch.setattr(engine, "PLANS_KEPT", 8)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(request, [*range(1, 100)] * 4))
    assert set(running) <= {1, 2}
    assert program._requests.state.engine.plans == 8


def branches(length, threads):
    lines = ["%a0 = neg(%x)", "%b0 = abs(%x)"]
    lines += [f"%{branch}{i + 1} = tanh(%{branch}{i})" for i in range(length) for branch in "ab"]
    lines.append(f"%y = sub(%a{length}, %b{length})")
    return assembled(["%x: float32[n]"], lines, ["%y"], sizes="n", threads=threads)


@pytest.mark.parametrize(
    ("length", "threads", "streams"), [(60, 2, {0, 1}), (2, 2, {0}), (60, 1, {0})]
)
def test_branches_run_side_by_side_only_where_that_pays(length, threads, streams):
    program, x = branches(length, threads), np.linspace(-2, 2, 9000, dtype=np.float32)
    assert {kernel.stream for kernel in program.profile(x).kernels} == streams
    for _ in range(20):
        np.testing.assert_allclose(program(x)["y"], program.interpret(x)["y"], atol=1e-5)


def test_buffers_share_the_arena():
    program = branches(60, 1)
    assert (
        program._requests.state.engine.plan(program._definition, ((1024,),)).arena_bytes == 3 * 4096
    )


def test_profiles_and_the_interpreters_trace(tmp_path):
    program = lookup()
    profile = program.profile([1], [1])
    assert "gather words" in profile.table(by_layer=True)
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["cat"] for event in events] == ["gather", "sum", "add"]
    assert all(event["dur"] >= 0 and event["ts"] >= 0 for event in events)
    assert program.intermediates([1], [1])[0][2].tolist() == [[3, 4, 5]]


def test_it_needs_only_the_base_install_and_survives_a_fork(tmp_path):
    lookup().save(tmp_path / "p.bwx")
    processes.run(f"""
        import os, sys
        sys.modules.update(dict.fromkeys(["torch", "transformers", "tokenizers", "ml_dtypes"]))
        import blockwright as bw
        program, x = bw.runtime.load({str(tmp_path / "p.bwx")!r}), [1.0] * 100_000
        assert program.submit([1], x).result()["twice"].sum() == 200_000
        if os.fork() == 0:
            os._exit(int(program.submit([1], x).result()["twice"].sum() != 200_000))
        assert os.wait()[1] == 0
    """)


def test_threads_must_be_a_count():
    with pytest.raises(ValueError, match="threads must be from 1"):
        bw.runtime.assemble(*lookup().disassemble(), threads=0)
