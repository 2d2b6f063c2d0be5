import copy
import logging
import os
import re
import sys
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from programs import Lambda, assert_agrees, exported, operators
from torch import nn
from torch.export import Dim

import blockwright as bw
from blockwright.core.errors import CheckFailedError
from blockwright.exporter.exporting import export_model
from blockwright.exporter.translation import RULES
from blockwright.finishing.agreement import label_agreement, lowest_cosine
from blockwright.finishing.precision import Precision
from blockwright.finishing.writing import ModelMetadata
from blockwright.program.known_tasks import known_tasks


def test_unsupported_operators_are_all_listed_with_their_lines(tmp_path):
    def model(x):
        ordered = x.kthvalue(2, 0, keepdim=True).values
        spectrum = torch.fft.rfft(ordered).abs()
        return spectrum, torch.lgamma(x), x[x > 0]

    (tmp_path / "model.bwx").write_text("kept")
    with pytest.raises(ValueError, match="cannot be exported") as caught:
        exported(tmp_path, model, torch.randn(3, 8))
    for name, line in (
        ("kthvalue", "x.kthvalue"),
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
        (nn.ReLU(), {"storage": "int2"}, "storage must be one of"),
        (nn.ReLU(), {"dynamic_shapes": {"y": None}}, "names 'y'"),
    ],
)
def test_refusals(model, options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        bw.export(model, (torch.ones(3),), tmp_path / "model.bwx", **options)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("where", lambda x: x[torch.where(x > 0)] + 1),
        ("nonzero", lambda x: x.nonzero(as_tuple=True)[1] + 1),
        ("_unique2", lambda x: x.unique().sum()),
        ("masked_select", lambda x: x.masked_select(x > 0).mean()),
    ],
)
def test_a_size_that_depends_on_the_data_is_blamed_on_its_operator(name, model, tmp_path):
    with pytest.raises(ValueError, match="cannot be exported") as caught:
        exported(tmp_path, model, torch.randn(3, 4))
    (problem,) = str(caught.value).splitlines()[1:]
    line = f"{__file__}:{model.__code__.co_firstlineno}:"
    assert problem.startswith(f"  aten.{name} (a size depends on the data), at {line}")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, "depends on a tensor's values"),
        (lambda x: x if torch.equal(x, x.abs()) else -x, "depends on a tensor's values"),
        (lambda x: x * len(x[x > 0]), "depends on a tensor's values"),
        (lambda x: torch.tensor(np.tanh(x.numpy())), "numpy"),
    ],
)
def test_an_untraceable_model_gives_the_cause_and_its_line(model, cause, tmp_path, capsys):
    with pytest.raises(ValueError, match=f"cannot trace the model: .*{cause}") as caught:
        exported(tmp_path, model, torch.randn(3, 4))
    (place,) = str(caught.value).splitlines()[1:]
    assert place.startswith(f"  at {__file__}:{model.__code__.co_firstlineno}: (lambda x:")
    assert len("".join(traceback.format_exception(caught.value)).splitlines()) < 40
    assert caught.value.__context__ is not None
    assert capsys.readouterr().err == ""


def test_a_failed_trace_prints_nothing_and_a_good_one_hides_nothing(tmp_path, capsys, monkeypatch):
    def model(x, branches):
        if torch.compiler.is_exporting():
            print("traced", file=sys.stderr)
        return -x if branches and x.sum() > 0 else x + 1

    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(sys.stderr)])
    with pytest.raises(ValueError, match="cannot trace") as caught:
        exported(tmp_path, lambda x: model(x, True), torch.ones(3))
    assert capsys.readouterr().err == ""
    assert re.match("(?s)traced.*def forward", caught.value.__context__.__notes__[-1])
    exported(tmp_path, lambda x: model(x, False), torch.ones(3))
    assert capsys.readouterr().err == "traced\n"


class Stateful(nn.Module):
    """It keeps state in every way, and cannot be copied."""

    def __init__(self, ending):
        super().__init__()
        self.ending, self.lock = ending, threading.Lock()
        self.table = nn.Embedding.from_pretrained(torch.full((4, 3), 2.0), max_norm=1)
        self.gain = nn.Parameter(torch.ones(3))
        for name in ("calls", "total"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("gaps", torch.tensor(torch.nan).expand(3), persistent=False)
        self.plain, self.rows, self.history = torch.zeros(2), 0, {"inputs": []}

    def forward(self, x):
        self.calls += 1
        self.total = self.total + x.sum()
        self.plain.add_(1)
        self.rows += x.shape[0]
        self.history["inputs"].append(x)
        self.last = x
        y = self.table(x.long()) * self.gain
        self.gain.data = self.gain.data * 2
        return self.ending(y)


def interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (lambda y: y, ValueError),
        (lambda y: y if y.sum() > 0 else -y, ValueError),
        (lambda y: y.view(7), RuntimeError),
        (interrupt, KeyboardInterrupt),
    ],
)
def test_a_failed_export_leaves_the_model_as_it_was(ending, error, tmp_path):
    model = Stateful(ending)
    tensors, names = model.state_dict(keep_vars=True), list(vars(model))
    values, address = copy.deepcopy(model.state_dict()), model.gain.data_ptr()
    with pytest.raises(error):
        bw.export(model, (torch.ones(3),), tmp_path / "model.bwx")
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
    assert all(tensors[name] is now for name, now in model.state_dict(keep_vars=True).items())
    assert (model.plain.tolist(), model.rows, model.history) == ([0, 0], 0, {"inputs": []})
    assert (list(vars(model)), model.training, model.gain.data_ptr()) == (names, True, address)


def test_so_does_one_that_succeeds(tmp_path):
    class Merging(nn.Linear):
        """As LoRA's layers do, it changes its weight with its mode."""

        def train(self, mode=True):
            self.weight.data += self.training - mode
            return super().train(mode)

        def forward(self, x):
            self.sizes.append(x.shape[0])
            return super().forward(x)

    model, x = Merging(4, 2), torch.randn(3, 4)
    model.sizes, weight = [], model.weight.detach().clone()
    bw.export(model, x, tmp_path / "model.bwx")
    assert (model.sizes, model.training, model.weight.equal(weight)) == ([], True, True)
    assert_agrees(bw.runtime.load(tmp_path / "model.bwx"), model.eval(), x)


def test_a_lazy_model_keeps_the_weights_that_were_exported(tmp_path):
    model = nn.Sequential(nn.LazyLinear(2))
    bw.export(model, torch.randn(3, 4), tmp_path / "model.bwx")
    assert_agrees(bw.runtime.load(tmp_path / "model.bwx"), model, torch.randn(5, 4))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("weight", [2.0, 1.0001], ids=["written", "refused"])
def test_no_file_is_renamed_or_deleted_while_it_is_mapped(weight, tmp_path, monkeypatch):
    model, mapped = nn.Sequential(nn.Linear(8, 4, bias=False), Lambda(lambda y: 1 / (y - 1))), []
    nn.init.constant_(model[0].weight, weight)
    for name in ("replace", "unlink"):

        def watched(path, *args, call=getattr(os, name), **kwargs):  # noqa: B008
            mapped.append(str(tmp_path) in Path("/proc/self/maps").read_text())
            return call(path, *args, **kwargs)

        monkeypatch.setattr(os, name, watched)
    if weight == 2:
        bw.export(model, torch.eye(8), tmp_path / "model.bwx", storage="float16")
    else:
        with pytest.raises(CheckFailedError, match="no longer finite"):
            bw.export(model, torch.eye(8), tmp_path / "model.bwx", storage="float16")
    assert set(mapped) == {False}


@pytest.mark.parametrize("options", [{"activations": "int8"}, {"storage": "bfloat16"}], ids=str)
def test_the_report_says_how_well_the_narrow_file_agrees(options, tmp_path):
    model, x = nn.Linear(32, 16), torch.randn(200, 32)
    model.weight.data = model.weight.data[:1] + model.weight.data / 50  # so that labels are close
    model.bias.data.zero_()
    report = bw.export(model, x, tmp_path / "model.bwx", **options)
    stored = torch.tensor(bw.runtime.load(tmp_path / "model.bwx")(x)["output_0"]).double()
    wanted = model(x).detach().double()
    cosine = torch.cosine_similarity(stored, wanted).mean().item()
    assert 1 - report.cosine == pytest.approx(1 - cosine, rel=1e-3)
    assert report.label_agreement == (stored.argmax(1) == wanted.argmax(1)).double().mean() < 1


def test_what_a_cosine_leaves_out():
    wanted = np.float32([[3, 4, -np.inf], [0, 0, 0], [0, 2, -3e38]])
    actual = np.float32([[4, 3, -np.inf], [0, 0, 0], [0, 5, -3e38]])
    unusable = [(x, x) for x in (np.ones((3, 1)), np.ones(()), np.ones((0, 3)), np.arange(3))]
    assert lowest_cosine(unusable) is None
    outputs = [(wanted, wanted), (actual, wanted), *unusable]
    assert lowest_cosine(outputs) == pytest.approx((24 / 25 + 1) / 2)


@pytest.mark.parametrize(
    ("task", "share"),
    [
        *((task, 0.75) for task in ("label", "tokens", "next_token", "other")),
        ("labels", 0.5),
        ("embedding", None),
        ("score", None),
    ],
)
def test_each_task_has_its_own_labels(task, share):
    wanted = np.float32([[[2, 1], [2, 1]], [[2, 1], [2, 1]]])
    actual = np.float32([[[2, 1], [1, 2]], [[2, -1], [-1, -2]]])
    assert label_agreement(known_tasks()[task], actual, wanted) == share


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


@pytest.mark.parametrize("batch", [1, 3])
def test_a_disposable_model_gives_up_its_weights_and_writes_the_same_file(batch, tmp_path):
    class Reuses(nn.Module):
        def __init__(self):
            super().__init__()
            self.twice, self.mixed = (nn.Parameter(torch.randn(8, 8)) for _ in range(2))

        def forward(self, x):
            return (x @ self.twice).tanh() @ self.twice, x @ self.mixed, self.mixed * x[:1]

    model, x = Reuses(), torch.randn(batch, 8)
    settings = None, Precision.parse(None, None, "float32"), ModelMetadata()
    export_model(model, x, tmp_path / "kept.bwx", *settings)
    export_model(model, x, tmp_path / "spent.bwx", *settings, is_disposable=True)
    assert (tmp_path / "spent.bwx").read_bytes() == (tmp_path / "kept.bwx").read_bytes()
    assert [parameter.numel() for parameter in model.parameters()] == [0, 0]
