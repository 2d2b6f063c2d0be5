"""Many callers' items in shared batches. The test decides when each batch runs."""

from concurrent.futures import Future

import numpy as np
import pytest
from programs import exported
from torch import nn, tensor

import blockwright as bw
from blockwright.runtime.batch_queue import BatchQueue
from blockwright.runtime.engine import Engine


class HeldQueue:
    def __init__(self, program, threads=1, batch_size=4):
        self.mapper, self.batches, self._gates = program._make_mapper(batch_size), [], []
        self.mapper._submit = lambda arrays, **options: program.submit(self._hold(*arrays))
        self.queue = BatchQueue(self.mapper, Engine(threads))

    def _hold(self, ids):
        self.batches.append(ids.ravel().tolist())
        self._gates.append((gate := Future(), ids))
        return gate

    def submit(self, *ids):
        return self.queue.submit([self.mapper.prepare_item(np.array([one])) for one in ids])

    def run(self, *requests):
        while not all(request.done() for request in requests):
            if self._gates:
                gate, ids = self._gates.pop(0)
                gate.set_result(ids)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    layer = nn.Embedding(50, 3)
    return layer, exported(tmp_path_factory.mktemp("table"), layer, tensor([[1], [2]]))


def test_an_idle_queue_starts_at_once_and_a_short_request_passes_a_long_one(table):
    held = HeldQueue(table[1])
    long = held.submit(*range(10, 22))
    assert held.batches == [[10, 11, 12, 13]]
    short, left, other = held.submit(1), held.submit(2), held.submit(3, 4)
    assert left.cancel()
    held.run(long, short, other)
    assert held.batches[1:] == [[14, 15, 1, 16], [3, 17, 18, 19], [4, 20, 21]]
    found = [next(iter(outputs.values()))[0] for outputs in long.result()]
    np.testing.assert_array_equal(found, table[0].weight[10:22].detach())


def test_requests_of_one_size_do_not_all_end_together(table):
    held = HeldQueue(table[1])
    held.run(held.submit(0), *(held.submit(*[number] * 8) for number in range(1, 7)))
    last_batches = {one: number for number, batch in enumerate(held.batches) for one in batch}
    assert last_batches[1] <= 4
    assert len(set(last_batches.values())) >= 6


def test_a_second_batch_starts_when_half_of_it_has_come_or_the_first_ends(table):
    held = HeldQueue(table[1], threads=2, batch_size=6)
    requests = [held.submit(one) for one in (1, 2, 3)]
    assert held.batches == [[1]]
    requests += [held.submit(4), held.submit(5)]
    assert held.batches == [[1], [2, 3, 4]]
    held.run(*requests)
    assert held.batches[2:] == [[5]]


def test_a_bad_item_fails_only_its_own_request(table):
    held = HeldQueue(table[1])
    first, good, bad = held.submit(1), held.submit(2, 3), held.submit(4, 99)
    held.run(first, good, bad)
    assert held.batches[1] == [2, 3, 4, 99]
    assert len(good.result()) == 2
    with pytest.raises(bw.runtime.LayerError, match="in item 2"):
        bad.result()
