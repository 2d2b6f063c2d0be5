from types import SimpleNamespace

import pytest
import torch

import blockwright as bw


@pytest.fixture
def case():
    """A small ragged layer in float64, with NaN in its padding and a closed gate."""
    torch.manual_seed(0)
    layout = bw.patterns.random((10, 7), (4, 3), 0.8, seed=0)
    inside = layout.pack(torch.ones(layout.shape)).bool()
    gate = torch.randn(layout.nnz, dtype=torch.float64)
    gate[1] = 0
    values = layout.pack(torch.randn(layout.shape, dtype=torch.float64))
    return SimpleNamespace(
        layout=layout,
        inside=inside,
        x=torch.randn(2, 3, 7, dtype=torch.float64, requires_grad=True),
        values=values.clone().requires_grad_(),
        padded_with_nan=values.masked_fill(~inside, torch.nan).requires_grad_(),
        bias=torch.randn(10, dtype=torch.float64, requires_grad=True),
        gate=gate.requires_grad_(),
    )


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()
