"""What a call does on the host: compiling, uploading and launching, through a stand-in driver."""

import textwrap
from pathlib import Path

import processes
import pytest

pytestmark = pytest.mark.slow

START = f"""
import gc, sys, weakref
sys.path.append({str(Path(__file__).parents[1])!r})
import pytest, stand_in_driver, torch
import blockwright as bw
driver = stand_in_driver.install()
ones = torch.empty(0, dtype=torch.bfloat16).new_ones
counts = lambda: (driver.count("modules"), driver.uploads, driver.count("launches"))
torch.set_grad_enabled(False)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    caches = {"TRITON_CACHE_DIR": tmp_path_factory.mktemp("triton"), "BLOCKWRIGHT_AUTOTUNE": 0}
    return lambda code, **more: processes.run(START + textwrap.dedent(code), **caches | more)[0]


def test_decoding_compiles_and_uploads_only_in_its_first_step(run):
    run("""
        q, cache, mask = ones(1, 8, 1, 64), ones(1, 2, 2000, 64), bw.masks.causal(2000)
        for growing in (False, True):
            for step in range(2000):
                keys = ones(1, 2, step + 1, 64) if growing else cache[:, :, : step + 1]
                bw.attention(q, keys, keys, mask, q_offset=step)
                assert counts() == (1, 1, 2000 * growing + step + 1), (step, counts())
        assert driver.count("programs") == 8 * 7  # each head's keys are split
        bw.attention(ones(8 * 64 + 1)[1:].view(q.shape), keys, keys, mask, q_offset=1999)
        bw.attention(q, keys, keys, mask, q_offset=1999, key_mask=ones(2000).bool())
        bw.attention(q.half(), keys.half(), keys.half(), mask, q_offset=1999)
        assert driver.count("modules") == 4  # none of those is taken for the first
    """)


def test_a_masks_tables_are_shared_and_a_graph_keeps_them(run):
    run("""
        from blockwright.gpu.common.tables import tables_of
        q = ones(1, 1, 1, 64)
        attend = lambda length: bw.attention(q, q, q, bw.masks.causal(length), q_offset=0)
        for length in (500, 500, 501, 500, 501):
            attend(length)
        assert driver.uploads == 2
        captured, plain = (weakref.ref(tables_of(bw.masks.causal(n), q.device)) for n in (500, 501))
        driver.is_capturing = True
        attend(500)
        with pytest.raises(RuntimeError, match="make the same call once before the capture"):
            attend(502)
        driver.is_capturing = False
        for length in range(1, 100):
            attend(length)
        gc.collect()
        assert captured() is not None and plain() is None
        before = driver.uploads
        for length in range(600, 700):  # one that is in use is never the one to go
            attend(99), attend(length)
        assert driver.uploads == before + 100
    """)


def test_a_layer_is_one_launch_and_streams_and_graphs_have_their_own_counters(run):
    run("""
        from blockwright.gpu.common import splitting
        layout = bw.patterns.random((128, 8192), 64, 0.5, seed=0)
        layer = bw.nn.Linear(8192, 128, layout, dtype=torch.bfloat16)
        for call, rows in enumerate((1, 1, 2, 3, 7, 8, 16), 1):
            layer(ones(rows, 8192))
            assert counts()[::2] == (1, call)
        assert driver.count("programs") > 8 * 2  # its sums are split
        layer(ones(16 * 8192 + 1)[1:].view(16, 8192))  # alike, but for its alignment
        assert driver.count("modules") == 2

        taken = []
        for driver.stream, driver.is_capturing in ((0, 0), (0, 0), (1, 0), (1, 1), (1, 1)):
            taken.append(splitting.zeroed_counters(5, layer.values.device))
        addresses = [counters.data_ptr() for counters in taken]
        assert addresses[0] == addresses[1] and len(set(addresses)) == 4
        assert not any(counters.any() or counters.data_ptr() % 16 for counters in taken)
    """)


def test_first_use_tunes_by_device_time_and_a_later_process_remembers(run, tmp_path):
    code = """
        from blockwright.gpu import tuned
        from blockwright.gpu.common import timing
        turns = []

        def fewer_programs_are_faster(call, seconds):
            call()
            turns.append(1)
            return driver.count("programs")

        timing.device_turn = fewer_programs_are_faster
        tuned.GpuTrial.is_right = lambda self, call: call() is not None  # nothing is computed
        layout = bw.patterns.random((64, 64), 64, 1, seed=0)
        for rows in (1024, 1000):
            before = len(turns)
            bw.linear(ones(rows, 64), ones(1, 64, 64), layout)
            print(driver.count("programs"), len(turns) > before)
    """
    settings = {"BLOCKWRIGHT_CACHE_DIR": tmp_path, "BLOCKWRIGHT_AUTOTUNE": ""}
    assert run(code, BLOCKWRIGHT_CACHE_DIR=tmp_path).split() == ["8", "False", "8", "False"]
    assert run(code, **settings).split() == ["4", "True", "4", "False"]
    assert run(code, **settings).split() == ["4", "False", "4", "False"]
    then_deterministic = """
        torch.use_deterministic_algorithms(True)
        bw.linear(ones(rows, 64), ones(1, 64, 64), layout)
        print(driver.count("programs"))
    """
    assert run(code + then_deterministic, **settings).split()[-1] == "8"


def test_a_winner_is_not_shared_across_the_break_even_of_thin_blocks(run):
    run("""
        from blockwright.gpu import tuned
        layouts = (bw.patterns.random((512, 512), (16, 1), share, seed=0) for share in (0.07, 0.1))
        assert len({tuned.sparse_class("forward", ones(1), layout, 256) for layout in layouts}) == 2
    """)


def test_the_separate_steps_and_their_gradients_compile_and_launch(run):
    run("""
        torch.set_grad_enabled(True)
        q, mask = ones(1, 2, 200, 64).requires_grad_(), bw.masks.causal(200)
        weights = bw.attention_softmax(bw.attention_scores(q, q, mask), mask)
        bw.attention_values(weights, q, mask).backward(q)
        assert counts() == (5, 2, 8), counts()
    """)
