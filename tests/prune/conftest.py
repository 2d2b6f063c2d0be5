import pytest
import torch
from commands import command

__all__ = ["command"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
