import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    with torch.compiler.config.patch(dynamic_sources=""):
        yield
    torch.compiler.reset()
