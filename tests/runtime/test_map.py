import itertools

import numpy as np
import pytest
import torch
from programs import exported
from torch import nn

from blockwright.runtime import LayerError


class TokenClassifier(nn.Module):
    def __init__(self, is_masked=True):
        super().__init__()
        self.words, self.is_masked = nn.Embedding(50, 4), is_masked

    def forward(self, input_ids, attention_mask):
        hidden = self.words(input_ids)
        return {
            "tokens": hidden,
            "total": (hidden * (attention_mask[..., None] | (not self.is_masked))).sum(1),
        }


def item(length):
    return {"input_ids": np.arange(length) % 50, "attention_mask": np.ones(length, np.int64)}


def export_token_classifier(folder, **options):
    return exported(folder, TokenClassifier(**options), *[torch.ones(2, 5, dtype=torch.long)] * 2)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return export_token_classifier(tmp_path_factory.mktemp("tokens"))


def assert_as_alone(program, items, results):
    for inputs, found in zip(items, results, strict=True):
        for name, wanted in program(*(array[None] for array in inputs.values())).items():
            np.testing.assert_allclose(found[name], wanted[0], atol=1e-5, strict=True)


def test_items_are_grouped_by_length_and_come_back_in_order_without_padding(program, monkeypatch):
    monkeypatch.setattr(
        program._requests, "unpadded_runner", None
    )  # as if its layers needed the padding
    items, shapes, submit = [item(n) for n in [3, 60, 4, 61] * 50], [], program._requests.start
    monkeypatch.setattr(
        program._requests,
        "start",
        lambda arrays, **more: shapes.append(arrays[0].shape) or submit(arrays, **more),
    )
    assert_as_alone(program, items, list(program.map(items, batch_size=8)))
    assert len(shapes) < 30
    assert max(rows for rows, _ in shapes) == 8
    assert sum(rows * length for rows, length in shapes) < 1.02 * 50 * 128


def test_a_model_that_sees_padding_gets_none(tmp_path):
    program, items = (
        export_token_classifier(tmp_path, is_masked=False),
        [item(n) for n in (3, 4, 3, 5)],
    )
    assert_as_alone(program, items, list(program.map(items)))


def test_nor_does_one_whose_padding_shows_only_beside_few_tokens(tmp_path):
    class Pooler(TokenClassifier):
        def forward(self, input_ids, attention_mask):
            return {"most": (self.words(input_ids) * attention_mask[..., None]).amax(1)}

    torch.manual_seed(0)
    example = [torch.tensor(array)[None] for array in item(40).values()]
    program, items = exported(tmp_path, Pooler(), *example), [item(1), item(4)]
    assert_as_alone(program, items, list(program.map(items)))


def test_an_endless_stream_is_read_only_a_little_ahead(program):
    read = itertools.count()
    results = program.map((item(1 + n % 9) for n in read), batch_size=2)
    assert [len(outputs["tokens"]) for outputs in itertools.islice(results, 3)] == [1, 2, 3]
    assert next(read) <= 2 * 16 * 2


@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_dataloader_gives_items_or_batches(program, batch_size):
    data = [tuple(item(6).values())] * 7
    results = program.map(torch.utils.data.DataLoader(data, batch_size=batch_size))
    wanted = [(3, 4), (3, 4), (1, 4)] if batch_size else [(4,)] * 7
    assert [outputs["total"].shape for outputs in results] == wanted


def breaking():
    yield from (item(3), item(3))
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("items", "kind", "message"),
    [
        (
            lambda: [item(3), item(3), item(3) | {"input_ids": [1, 50, 1]}, item(3)],
            LayerError,
            "in item 3",
        ),
        (
            lambda: [item(3), item(3), {"input_ids": [1]}],
            TypeError,
            "item 3: attention_mask is missing",
        ),
        (lambda: [item(3), item(3), [torch.ones(3)] * 3], TypeError, "3 inputs were given"),
        (breaking, OSError, "the disk is gone"),
    ],
)
def test_the_results_before_a_bad_item_come_first(program, items, kind, message):
    results = program.map(items())
    assert_as_alone(program, [item(3)] * 2, [next(results), next(results)])
    with pytest.raises(kind, match=message):
        next(results)


def test_a_result_does_not_depend_on_the_batch_that_map_chose(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 200), nn.ReLU(), nn.Linear(200, 40))
    program, rows = exported(tmp_path, model, torch.randn(2, 300)), torch.randn(45, 300).numpy()
    alone, *batched = (
        np.stack([result["output_0"] for result in program.map(rows, batch_size=size)])
        for size in (1, 3, 32)
    )
    for found in batched:
        np.testing.assert_array_equal(found, alone)
