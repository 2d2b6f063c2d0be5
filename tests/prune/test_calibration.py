import copy
import weakref

import pytest
import torch
import transformers
from prune.helpers import matrix, mlp, notes, sparse_layers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import blockwright as bw
from blockwright.prune import calibration, refit
from blockwright.prune.statistics import InputStatistics


def correlated(rows, features, dtype=torch.float32):
    mixing = torch.randn(features // 4, features, dtype=dtype)
    noise = 0.3 * torch.randn(rows, features, dtype=dtype)
    return torch.randn(rows, features // 4, dtype=dtype) @ mixing + noise + 3


def assert_same_layers(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.parametrize("features", [5, 384, 401])
def test_statistics_match_float64_despite_a_large_mean(features):
    x = torch.randn(300, features) + 100
    statistics = InputStatistics(features, torch.float32, x.device)
    for part in x.split([1, 0, 99, 200]):
        statistics.add(part)
    exact = x.double()
    torch.testing.assert_close(statistics.mean, exact.mean(0).float())
    covariance, raw = exact.T.cov(correction=0), exact.T @ exact / len(x)
    torch.testing.assert_close(statistics.second_moment(centred=True), covariance.float())
    torch.testing.assert_close(statistics.second_moment(centred=False), raw.float())


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("block", [(16, 1), (1, 1), (7, 5)])
def test_without_damping_the_refit_is_the_least_squares_solution(block, bias, monkeypatch):
    monkeypatch.setattr(refit, "_DAMPING", 0)
    monkeypatch.setattr(refit, "_SCARCITY", 0)
    layer = nn.Linear(24, 37, bias=bias, dtype=torch.float64)
    x = correlated(200, 24, torch.float64)
    targets = layer(x).detach()
    bw.sparsify(layer, 0.5, block=block, calibration=x.split(64), method="least_squares")
    kept = layer.layout.unpack(torch.ones_like(layer.values)).bool()
    outputs = layer(x).detach()
    for row in range(37):
        inputs = torch.cat([x[:, kept[row]], x.new_ones(200, int(bias))], dim=1)
        best = inputs @ torch.linalg.pinv(inputs) @ targets[:, row]
        torch.testing.assert_close(outputs[:, row], best)


def test_the_refit_beats_magnitude_on_unseen_inputs():
    dense = nn.Linear(64, 48)
    seen, unseen = correlated(1024, 64).split(512)
    errors = [
        (bw.sparsify(copy.deepcopy(dense), 0.5, calibration=data)(unseen) - dense(unseen)).norm()
        for data in (None, [seen])
    ]
    assert errors[1] < errors[0] / 5


@pytest.mark.parametrize(("sparsity", "counts"), [(0.5, [5, 5, 5]), (0.45, [5, 6, 5])])
def test_block_rows_keep_equally_many_blocks_and_the_strongest_gets_any_extra(sparsity, counts):
    layer = nn.Linear(10, 48)
    layer.weight.data[16:32] *= 100
    bw.sparsify(layer, sparsity, calibration=[torch.randn(64, 10)], method="least_squares")
    assert layer.layout.to_mask().sum(axis=1).tolist() == counts


def test_scores_follow_the_inputs_that_vary():
    layer = nn.Linear(8, 16)
    layer.weight.data[:, :4] *= 10
    x = torch.randn(256, 8) * torch.tensor([1e-2] * 4 + [1.0] * 4) + 50
    assert list(bw.sparsify(layer, 0.5, calibration=[x]).layout.block_cols) == [4, 5, 6, 7]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(64, 32),
        lambda: torch.full((64, 32), 0.1),
        lambda: torch.randn(1, 32),
        lambda: torch.randn(3, 32),
        lambda: torch.randn(64, 1).expand(64, 32),
        lambda: torch.randn(64, 32) * (torch.arange(32) < 4),
        lambda: torch.randn(64, 32) * 1e-25,
    ],
    ids=["zeros", "constant", "one row", "few rows", "duplicates", "dead", "tiny"],
)
def test_singular_statistics_give_modest_weights_that_fit(make, bias):
    dense, x = nn.Linear(32, 32, bias=bias), make()
    layer = bw.sparsify(copy.deepcopy(dense), 0.5, calibration=[x])
    assert layer.layout.density == 0.5
    assert matrix(layer).norm() < 2 * dense.weight.norm()
    unfitted = bw.nn.Linear.from_dense(dense, layer.layout)
    assert (layer(x) - dense(x)).norm() <= (unfitted(x) - dense(x)).norm()


@pytest.mark.parametrize("method", ["least_squares", "second_order"])
def test_inputs_that_were_quiet_in_calibration_get_no_huge_weights(method):
    dense, seen = nn.Linear(64, 32), correlated(256, 64) - 3
    seen[:, ::4] *= 1e-3  # every block has some, so some are kept
    sparse = bw.sparsify(copy.deepcopy(dense), 0.5, block=16, calibration=[seen], method=method)
    assert sparse.values.abs().max() < 10 * dense.weight.abs().max()


def test_quiet_inputs_go_first_however_large_their_weights():
    dense, seen = nn.Linear(64, 16), torch.randn(64, 64)
    dense.weight.data[:, :32], dense.weight.data[:, 32:] = 1, torch.logspace(0, -2, 32)
    seen[:, :32] *= 1e-4
    sparse = bw.sparsify(dense, 0.5, calibration=[seen])
    assert sparse.layout.block_cols.tolist() == list(range(32, 64))


def test_the_units_of_the_inputs_hardly_change_the_refit():
    dense, (seen, unseen) = nn.Linear(64, 48), correlated(1024, 64).split(512)
    errors = []
    for units in (torch.ones(64), torch.logspace(-1, 1, 64)):
        layer = copy.deepcopy(dense)
        layer.weight.data /= units
        bw.sparsify(layer, 0.5, calibration=[seen * units], method="least_squares")
        errors.append((layer(unseen * units) - dense(unseen)).norm())
    assert errors[1] < 1.05 * errors[0]


@pytest.mark.parametrize("method", ["least_squares", "second_order"])
@pytest.mark.parametrize("scale", [2**-8, 2**8])
def test_the_scale_of_all_inputs_does_not_change_the_refit(method, scale):
    dense, (seen, unseen) = nn.Linear(64, 48), correlated(1024, 64).split(512)
    scaled = copy.deepcopy(dense)
    scaled.weight.data /= scale
    expected = bw.sparsify(dense, 0.5, calibration=[seen], method=method)
    actual = bw.sparsify(scaled, 0.5, calibration=[seen * scale], method=method)
    torch.testing.assert_close(actual(unseen * scale), expected(unseen))


def test_a_failed_factorisation_keeps_the_dense_weights(monkeypatch):
    monkeypatch.setattr(refit, "_DAMPING", -2)
    monkeypatch.setattr(refit, "_SCARCITY", -1000)
    dense = nn.Linear(8, 16)
    layer = bw.sparsify(copy.deepcopy(dense), 0.5, calibration=[torch.randn(64, 8)])
    assert torch.equal(layer.values, layer.layout.pack(dense.weight))


def test_rows_that_are_not_finite_are_left_out():
    dense, x = nn.Linear(16, 16), torch.randn(64, 16)
    spoiled = torch.cat([x, x[:2]])
    spoiled[-1, 3], spoiled[-2, 5] = torch.nan, -torch.inf
    layer = bw.sparsify(copy.deepcopy(dense), 0.5, calibration=[spoiled])
    assert_same_layers(layer, bw.sparsify(dense, 0.5, calibration=[x]))
    assert notes(layer)[""] == "refitted on 64 rows, without 2 that were not finite"


FORMS = {
    "tuples": lambda x: [(part,) for part in x.split(16)],
    "dicts": lambda x: [{"input": part} for part in x.split(16)],
    "encodings": lambda x: [transformers.BatchEncoding({"input": part}) for part in x.split(16)],
    "generator": lambda x: (part for part in x.split(16)),
    "loader": lambda x: DataLoader(TensorDataset(x), batch_size=16),
}


@pytest.mark.parametrize(
    ("method", "budget"), [(None, 1), ("least_squares", 2**30), ("least_squares", 1)]
)
@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_the_batches_and_the_memory_budget_change_nothing(
    form, method, budget, monkeypatch
):
    model, x = mlp(16, 32, 32, 2), torch.randn(64, 16)
    expected = bw.sparsify(copy.deepcopy(model), 0.5, calibration=x.split(16), method=method)
    monkeypatch.setattr(calibration, "STATISTICS_BYTES", budget)
    assert_same_layers(bw.sparsify(model, 0.5, calibration=FORMS[form](x), method=method), expected)


def test_statistics_stay_within_the_budget(monkeypatch):
    alive, counts = weakref.WeakSet(), []

    class Counted(InputStatistics):
        def add(self, rows):
            alive.add(self)
            counts.append(len(alive))
            super().add(rows)

    monkeypatch.setattr(calibration, "InputStatistics", Counted)
    monkeypatch.setattr(calibration, "STATISTICS_BYTES", 2 * 16 * 16 * 4)
    model = bw.sparsify(
        mlp(*[16] * 8), 0.5, calibration=[torch.randn(8, 16)], method="least_squares"
    )
    assert len(sparse_layers(model)) == 6
    assert max(counts) == 2


def test_a_generators_batches_are_not_kept():
    given = []

    def batches():
        for _ in range(6):
            assert sum(batch() is not None for batch in given) <= 1
            given.append(weakref.ref(x := torch.randn(8, 16)))
            yield x

    model = bw.sparsify(mlp(16, 16, 2), 0.5, calibration=batches(), method="least_squares")
    assert notes(model)["0"].endswith("48 rows")


def test_calibration_runs_in_eval_mode():
    model = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(), mlp(16, 16, 2))
    x = torch.randn(64, 16) + 5
    expected = bw.sparsify(copy.deepcopy(model).eval(), 0.5, calibration=[x])
    assert_same_layers(bw.sparsify(model, 0.5, calibration=[x]), expected)


def test_layers_that_are_never_called_stay_dense():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused, self.read, self.twice = (nn.Linear(16, 16) for _ in range(3))
            self.norm = nn.LayerNorm(16)

        def forward(self, x):
            return self.norm(self.twice(input=self.twice(x @ self.read.weight)))

    assert notes(bw.sparsify(Model(), 0.5, calibration=[torch.randn(8, 16)])) == {
        "unused": "not reached by the calibration batches",
        "read": "not reached by the calibration batches",
        "twice": "refitted on 16 rows",
    }


def real_tokens(*lengths):
    return torch.arange(6) < torch.tensor(lengths)[:, None]


@pytest.mark.parametrize("positional", [False, True])
@pytest.mark.parametrize("method", ["least_squares", "second_order"])
def test_padding_does_not_affect_the_refit(positional, method):
    config = transformers.DistilBertConfig(
        vocab_size=64, dim=16, n_layers=1, n_heads=2, hidden_dim=32
    )
    model = transformers.DistilBertModel(config).double()
    lengths = [6, 2, 4, 3]
    ids, mask = torch.randint(64, (4, 6)), real_tokens(*lengths).long()
    unpadded = [row[None, :length] for row, length in zip(ids, lengths, strict=True)]
    expected = bw.sparsify(copy.deepcopy(model), 0.5, calibration=unpadded, method=method)
    # The second-order method draws its random probes batch by batch, so it needs the same batches.
    rows = 1 if method == "second_order" else len(ids)
    pairs = zip(ids.split(rows), mask.split(rows), strict=True)
    batches = [
        pair if positional else {"input_ids": pair[0], "attention_mask": pair[1]} for pair in pairs
    ]
    assert_same_layers(bw.sparsify(model, 0.5, calibration=batches, method=method), expected)


def assert_rows(model, source, target, cross):
    """Cross-attention's keys and values read the source; the rest of a decoder, the target."""
    for name in sparse_layers(model):
        reads_source = name.startswith("encoder") or name.endswith(cross)
        assert notes(model)[name] == f"refitted on {source if reads_source else target} rows", name


@pytest.mark.parametrize("target_mask", [None, real_tokens(1, 4).long()])
def test_each_side_of_t5_uses_its_own_mask(target_mask):
    config = transformers.T5Config(
        vocab_size=32, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    model, ids = transformers.T5Model(config), torch.randint(32, (2, 6))
    batch = {
        "input_ids": ids,
        "attention_mask": real_tokens(6, 2).long(),
        "decoder_input_ids": ids,
        "decoder_attention_mask": target_mask,
    }
    bw.sparsify(model, 0.5, calibration=[batch])
    assert_rows(
        model, 8, 12 if target_mask is None else 5, ("EncDecAttention.k", "EncDecAttention.v")
    )


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("batch_first", [False, True])
def test_torch_padding_masks_are_followed_in_either_axis_order(batch_first):
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=batch_first).double()
    # A square batch, whose shape cannot tell the axes apart.
    real_source, real_target = real_tokens(6, 2, 1, 1, 3, 2), real_tokens(1, 1, 4, 6, 2, 2)
    source, target = torch.randn(2, 6, 6, 16, dtype=torch.float64)

    def refitted(padding):
        inputs = [
            x.masked_fill(~real[..., None], padding).transpose(0, int(not batch_first))
            for x, real in ((source, real_source), (target, real_target))
        ]
        batch = {
            "src": inputs[0],
            "tgt": inputs[1],
            "src_key_padding_mask": ~real_source,
            "memory_key_padding_mask": ~real_source,
            "tgt_key_padding_mask": torch.where(real_target, 0, -torch.inf).double(),
        }
        return bw.sparsify(copy.deepcopy(model), 0.5, calibration=[batch])

    assert_same_layers(refitted(0), refitted(9))
    assert_rows(refitted(0), 15, 16, ("multihead_attn.k_proj", "multihead_attn.v_proj"))
