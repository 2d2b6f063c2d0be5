"""A program outlives a Ctrl-C at any bytecode, and a fork at any line of another thread."""

import itertools
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import processes
import pytest
from programs import COUNT_DOWN, assembled
from runtime.test_program import lookup

from blockwright.runtime import engine, futures
from blockwright.runtime.workers import WorkerPool

WATCHED = tuple(
    map(
        str,
        (Path(engine.__file__).parent, threading.__file__, sys.modules[Future.__module__].__file__),
    )
)
PATIENCE = 30


def interrupt_each_bytecode(call, files=WATCHED):
    """Calls it again and again, each time with a Ctrl-C one bytecode later, and then yields."""
    for position in itertools.count():
        passed = itertools.count()

        def trace(frame, event, _, position=position, passed=passed):
            if not frame.f_code.co_filename.startswith(files):
                return None
            frame.f_trace_opcodes = True
            if event == "opcode" and next(passed) == position:
                raise KeyboardInterrupt
            return trace

        kept, earlier = None, sys.gettrace()
        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt as error:
            kept = error  # with its frames, as an interactive session keeps them
        finally:
            sys.settrace(earlier)
        if next(passed) <= position:
            assert kept is None
            assert position > 20
            return
        yield kept


def on_another_thread(call):
    """Which could not take a re-entrant lock that this one has left held."""
    results = []
    thread = threading.Thread(target=lambda: results.append(call()), daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert results, "it hangs"
    return results[0]


def assert_still_works(program):
    outputs = on_another_thread(lambda: program([3, 1], [4]))
    assert [output.tolist() for output in outputs.values()] == [[[30], [12]], [8]]
    assert program._requests.state.engine._spare.value == program.threads


def test_a_call():
    program = lookup(threads=1)
    assert_still_works(program)
    for _ in interrupt_each_bytecode(lambda: (program([0, 2], [1]), program.counters)):
        assert_still_works(program)


def test_a_call_that_makes_a_plan_and_drops_another(monkeypatch):
    monkeypatch.setattr(engine, "PLANS_KEPT", 1)
    program = lookup(threads=1)
    assert_still_works(program)
    for _ in interrupt_each_bytecode(lambda: program([0], [1, 2]), engine.__file__):
        assert_still_works(program)


def test_a_running_request_keeps_its_slot_and_its_workspace(monkeypatch):
    program = assembled(["%n: int64[]"], COUNT_DOWN, ["%left"], threads=1)
    assert program(3)["left"] == 0
    shared, entered, run = program._requests.state.engine, [], engine.StepTable.run
    plan, is_running = shared.plan(program._definition, ((),)), threading.Event()

    def watched(table):
        entered.append(table)
        is_running.set()
        run(table)

    class GivesUp(engine.SimpleQueue):
        def get(self, timeout):
            raise TimeoutError

    def wait_for_the_slot():
        with pytest.raises(TimeoutError):
            shared.run(plan, [np.array(3)])

    monkeypatch.setattr(engine.StepTable, "run", watched)
    monkeypatch.setattr(shared, "_wake_ups", GivesUp())
    endless = program.submit(-1)
    try:
        assert is_running.wait(PATIENCE)
        for _ in interrupt_each_bytecode(wait_for_the_slot, engine.__file__):
            assert (len(entered), shared._idle, shared._spare.value) == (1, [], 0)
    finally:
        monkeypatch.undo()
        endless.cancel()
    assert on_another_thread(lambda: program(3))["left"] == 0


def test_a_late_cancellation_does_not_stop_the_next_request(monkeypatch):
    program, cancellation = lookup(threads=1), engine.Cancellation()
    run, late = engine.StepTable.run, []

    def cancelled_as_it_ends(table):
        run(table)
        cancellation.is_set = True  # and its thread is held up before it stops the table
        late.append(table.cancel)

    monkeypatch.setattr(engine.StepTable, "run", cancelled_as_it_ends)
    with pytest.raises(engine.CancelledError):
        program._requests.run(program._definition, [[0, 2], [1]], cancellation)
    monkeypatch.setattr(engine.StepTable, "run", lambda table: (late[0](), run(table)))
    assert_still_works(program)


@pytest.mark.parametrize("method", ["result", "exception", "cancel", "done", "add_done_callback"])
def test_a_future_can_still_be_finished(method):
    current = [futures.ProgramFuture(["y"])]

    def call():
        arguments = {"result": [0], "exception": [0], "add_done_callback": [id]}.get(method, [])
        try:
            getattr(current[0], method)(*arguments)
        except TimeoutError:
            return

    for _ in interrupt_each_bytecode(call):
        future = current[0]
        assert future.cancelled() == future._cancellation.is_set == future["y"].cancelled()
        assert on_another_thread(lambda future=future: future._finish([1]) or future.done())
        current[0] = futures.ProgramFuture(["y"])


def test_handing_over_a_job():
    pools = [WorkerPool(1)]
    for _ in interrupt_each_bytecode(lambda: pools[0].submit(lambda: None)):
        done = threading.Event()
        on_another_thread(lambda done=done: pools[0].submit(done.set))
        assert done.wait(PATIENCE)
        assert pools[0].unfinished <= {done.set}
        pools[0] = WorkerPool(1)


def test_the_interpreter_waits_for_jobs_and_a_forked_child_does_not():
    out, _ = processes.run("""
        import os, sys, threading, time
        from blockwright.runtime import workers
        pool = workers.WorkerPool(1)
        pool.submit(lambda: (workers._exiting.wait(), pool.submit(lambda: print("chained"))))
        pool.submit(sys.exit)
        pool.submit(lambda: print("queued"))
        if os.fork() == 0:
            sys.exit()
        assert os.wait()[1] == 0
    """)
    assert out.split() == ["chained", "queued"]


def test_a_first_request_imports_nothing_since_a_child_would_inherit_the_imports_lock(tmp_path):
    lookup().save(tmp_path / "p.bwx")
    out, _ = processes.run(f"""
        import sys
        import blockwright as bw
        program, before = bw.runtime.load({str(tmp_path / "p.bwx")!r}), set(sys.modules)
        program.submit([1], [1]).result(), program.counters
        print(*sys.modules.keys() - before)
    """)
    assert out.split() == []


FORK_IN_EACH_FUNCTION = """
    import os, queue, signal, sys, threading
    import blockwright as bw
    from blockwright.jit import kernel

    program = bw.runtime.load({path!r}, threads=2)
    program([1], [1]), program([1, 2], [1] * 5)
    package, seen = os.path.dirname(bw.__file__), set()
    paused, resumed = queue.SimpleQueue(), queue.SimpleQueue()

    def pause(frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(package) or kernel._loading._is_owned():
            return None  # a fork waits for a kernel that is being loaded
        place = code, frame.f_lineno * code.co_filename.endswith(("engine.py", "counters.py"))
        if place not in seen:
            seen.add(place)
            paused.put(f"{{code.co_filename}}:{{frame.f_lineno}}")
            resumed.get()
        return pause

    def request():
        sys.settrace(pause)
        try:
            program([1, 2, 3], [1, 2])
        finally:
            paused.put(None)

    threading.Thread(target=request, daemon=True).start()
    while place := paused.get():
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(int(program([1, 2], [1] * 5)["twice"].sum() != 10))
        assert os.wait()[1] == 0, place
        resumed.put(None)
    print(len(seen))
"""


def test_a_child_that_is_forked_while_a_plan_is_made(tmp_path):
    lookup().save(tmp_path / "p.bwx")
    out, _ = processes.run(FORK_IN_EACH_FUNCTION.format(path=str(tmp_path / "p.bwx")))
    assert int(out) > 100
