import pytest
from commands import command
from generating_models import export_folder, generator_file
from saved_models import LARGE, save_embedder
from tiny_models import tiny_model

__all__ = ["command", "generator_file", "tiny_model"]


@pytest.fixture(scope="session")
def embedder_file(tiny_model):
    prompts = {"query": "a film "}
    return export_folder(save_embedder(tiny_model("BertModel", **LARGE), prompts=prompts))
