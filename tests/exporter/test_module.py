"""A program as a module. `assert_agrees` also runs one for every exported test model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from programs import assembled, exported

import blockwright as bw
from blockwright.exporter import in_torch
from blockwright.program import operators
from blockwright.runtime import LayerError

STORED = Path(__file__).parents[1] / "program/version_1.bwx"
IDS, IMAGE = torch.arange(18).reshape(2, 9) % 10, torch.linspace(-1, 2, 36).reshape(2, 2, 3, 3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
def test_it_matches_the_runtime_in_the_modules_dtype(dtype, tolerance):
    found = bw.to_module(STORED).to(dtype)(IDS, image=IMAGE)
    assert (found["joined"].dtype, found["place"].dtype) == (dtype, torch.int64)
    for name, wanted in bw.runtime.load(STORED)(IDS, IMAGE).items():
        np.testing.assert_allclose(found[name].double(), wanted, atol=tolerance)


def test_errors_are_the_runtimes():
    module = bw.to_module(STORED)
    with pytest.raises(LayerError, match="'words' failed: index 10 is out of range for 10"):
        module(IDS + 1, IMAGE)
    with pytest.raises(ValueError, match=r"needs 2 dimensions; the program takes \(ids"):
        module(IDS[0], IMAGE)
    with pytest.raises(ValueError, match="cannot be replayed"):
        bw.to_module(STORED, cuda_graphs=True)
    dividing = assembled(["%x: int64[]"], ["%y = floor_div(int64(7), %x)"], ["%y"])
    assert bw.to_module(dividing)(-2)["y"] == -4
    with pytest.raises(LayerError, match="divided by zero"):
        bw.to_module(dividing)(0)


def test_attentions_statistics_are_never_made_up():
    lines = ["%y, %s = attention(%q, %q, %q, _, _, scale=1.0)"]
    program = assembled(["%q: float32[1, 1, 2, 4]"], lines, ["%y", "%s"])
    q = np.linspace(0, 1, 8, dtype=np.float32).reshape(1, 1, 2, 4)
    np.testing.assert_allclose(bw.to_module(program)(q)["s"], program(q)["s"], atol=1e-6)


def test_half_leaves_constants_that_are_not_weights_whole(tmp_path):
    class Rotary(torch.nn.Module):
        def forward(self, places):
            return (places[:, None] * torch.tensor([0.1, 0.3])).cos()

    places = torch.tensor([1, 30_000])
    found = bw.to_module(exported(tmp_path, Rotary(), places)).half()(places)["output_0"]
    torch.testing.assert_close(found, Rotary()(places).half())


def test_an_operator_without_a_pytorch_version_is_refused_by_name(monkeypatch):
    only_in_entries = {operators.StorePages, operators.PagedAttention}
    assert set(in_torch._BY_OPERATOR) == set(operators.BY_NAME.values()) - only_in_entries
    monkeypatch.delitem(in_torch._BY_OPERATOR, operators.CumSum)
    with pytest.raises(ValueError, match="the operator 'cumsum' has no PyTorch version"):
        bw.to_module(assembled(["%x: float32[3]"], ["%y = cumsum(%x)"], ["%y"]))
