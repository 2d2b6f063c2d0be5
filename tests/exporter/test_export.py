import pytest
import torch
from programs import Lambda, assert_agrees, exported, operators
from torch import nn
from torch.export import Dim

import blockwright as bw
from blockwright.core.errors import CheckFailedError
from blockwright.exporter.translation import RULES


def test_unsupported_operators_are_all_listed_with_their_lines(tmp_path):
    def model(x):
        ordered = x.sort().values
        spectrum = torch.fft.rfft(ordered).abs()
        return spectrum, torch.lgamma(x), x[x > 0]

    (tmp_path / "model.bwx").write_text("kept")
    with pytest.raises(ValueError, match="cannot be exported") as caught:
        exported(tmp_path, model, torch.randn(3, 8))
    for name, line in (
        ("sort", "x.sort()"),
        ("fft", "fft.rfft"),
        ("lgamma", "lgamma(x)"),
        ("index", "x[x > 0]"),
    ):
        assert any(
            name in problem.split(", at")[0] and line in problem and "test_export.py:" in problem
            for problem in str(caught.value).splitlines()
        )
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]


def test_a_wrong_translation_is_caught_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "aten.cos", lambda t, x: t.apply("sin", x))
    with pytest.raises(CheckFailedError, match="output_0 is off by"):
        exported(tmp_path, lambda x: x.cos(), torch.randn(3))
    assert not list(tmp_path.iterdir())


def test_a_branch_on_a_size_is_remembered(tmp_path):
    def model(x):
        return x + ((x.shape[0] > 1 and 1) or 5) + (1 if x.shape[1] % 2 else 2)

    program = exported(tmp_path, model, torch.zeros(3, 4))
    assert_agrees(program, model, torch.zeros(2, 10))
    with pytest.raises(ValueError, match="batch is 1, which is out of range"):
        program(torch.zeros(1, 4))
    with pytest.raises(ValueError, match="was exported for"):
        program(torch.zeros(2, 5))


def test_names_structure_and_named_sizes(tmp_path):
    class Model(nn.Module):
        def forward(self, pair, scale, *, extra):
            return {"sum": pair[0] * scale + extra["shift"], "parts": (pair[1][::2], None)}

    rows = Dim("rows", max=9)
    shapes = {"pair": [{0: rows}, {0: 2 * rows}], "extra": None}
    given = {"kwargs": {"extra": {"shift": torch.ones(())}}, "dynamic_shapes": shapes}
    program = exported(tmp_path, Model(), (torch.ones(3), torch.ones(6)), 2, **given)
    assert repr(program) == (
        "Program(pair_0: float32[rows], pair_1: float32[2 * rows], extra_shift: float32[]) "
        "-> (sum: float32[rows], parts_0: float32[rows]), where rows is from 1 to 9"
    )
    assert program([1, 2], [1, 2, 3, 4], 0.5)["sum"].tolist() == [2.5, 4.5]


def test_constants_fold_and_dead_code_goes(tmp_path):
    table = torch.randn(8, 8)
    program = exported(
        tmp_path, lambda x: [x.sort(), x * (table @ table).sum(0).exp()][1], torch.ones(2, 8)
    )
    assert operators(program) == ["mul"]


def test_a_model_that_mixes_its_rows_is_not_batched(tmp_path):
    program = exported(tmp_path, lambda x: x - x.mean(0), torch.randn(3, 4))
    assert [outputs["output_0"].any() for outputs in program.map(torch.randn(5, 4))] == [False] * 5


def test_nor_is_one_that_does_so_only_for_some_values(tmp_path):
    program = exported(tmp_path, lambda x: x * (x.amax() < 100), torch.randn(3, 4))
    assert next(program.map(torch.tensor([[1.0] * 4, [200] * 4])))["output_0"].all()


def test_a_half_precision_model_is_left_as_it_is(tmp_path):
    model = nn.Linear(8, 4).bfloat16()
    program = exported(tmp_path, model, torch.ones(2, 8).bfloat16(), storage="bfloat16")
    assert model.weight.dtype == torch.bfloat16
    assert_agrees(program, model, torch.randn(3, 8))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Counting(), {}, "keeps nothing between requests"),
        (Lambda(lambda x: x if x.sum() > 0 else -x), {}, "cannot trace"),
        (Lambda(lambda x: x.double().sum()), {}, "computes in float64"),
        (Lambda(lambda x: 3), {}, "must return tensors"),
        (nn.ReLU(), {"storage": "int4"}, "storage must be one of"),
        (nn.ReLU(), {"dynamic_shapes": {"y": None}}, "names 'y'"),
    ],
)
def test_refusals(model, options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        bw.export(model, (torch.ones(3),), tmp_path / "model.bwx", **options)


def test_a_branch_for_a_single_token_is_not_missed(tmp_path):
    def model(x):
        return x * 2 if x.shape[0] == 1 and x.shape[1] == 1 else x + 0

    program = exported(tmp_path, model, torch.ones(3, 4))
    assert_agrees(program, model, torch.ones(1, 2))
    with pytest.raises(ValueError, match="out of range"):
        program(torch.ones(1, 1))


def test_a_program_takes_its_example(tmp_path):
    program = exported(tmp_path, lambda x: x.sum(1, keepdim=True).squeeze(), torch.ones(1, 4))
    assert program(torch.ones(1, 4))["output_0"].tolist() == 4


def test_pytorchs_encoder_with_a_padding_mask(tmp_path):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 5, 16)
    given = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    found = exported(tmp_path, model, x, kwargs=given)(x, **given)["output_0"]
    torch.testing.assert_close(torch.tensor(found), model(x, **given))
    assert torch.backends.mha.get_fastpath_enabled()
