"""A model on the hub is read at one commit, and a failure to fetch a file is never its absence."""

import json
import shutil

import numpy as np
import pytest
from mock_hub import GATED, UNREACHABLE, MockHub
from saved_models import LARGE, edit_json, save_embedder
from sentence_transformers import SentenceTransformer

import blockwright as bw
from blockwright.workflows.demo import read_sentences

NAME, TEXT = "org/model", "a fine film"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="module")
def running_hub(home):
    yield (hub := MockHub(home))
    hub.close()


@pytest.fixture(scope="module")
def embedders(tiny_model):
    return [save_embedder(tiny_model("BertModel", **LARGE), pooling=p) for p in ("cls", "max")]


@pytest.fixture
def hub(running_hub, home, embedders):
    """With an empty cache."""
    shutil.rmtree(home / "hub", ignore_errors=True)
    running_hub.failures, running_hub.requests = {}, []
    running_hub.push(embedders[0])
    return running_hub


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.bwx"


def assert_exports(hub, file, folder, *options):
    status, _, err = hub.command("export", NAME, "-o", file, *options)
    assert status == 0, err
    wanted = SentenceTransformer(str(folder), device="cpu").encode([TEXT])
    np.testing.assert_allclose(bw.runtime.load(file)([TEXT])["embedding"], wanted, atol=2e-4)


def refusal(hub, file, *options):
    status, _, err = hub.command("export", NAME, "-o", file, *options)
    assert (status, file.exists()) == (2, False), err
    return err


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "/config.json",
        "modules.json",
        "1_Pooling/config.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "tokenizer.json",
        "model.safetensors",
    ],
)
def test_a_failure_at_the_hub_stops_the_export(hub, file, name):
    hub.failures[name] = 503
    assert "status 503" in refusal(hub, file)


def test_out_of_reach_a_partial_cache_is_refused_and_a_whole_one_used(hub, file, embedders):
    hub.failures = {"1_Pooling/config.json": 503}
    refusal(hub, file)
    hub.failures = {"": UNREACHABLE}
    assert "1_Pooling/config.json failed: the hub is out of reach" in refusal(hub, file)
    for hub.failures in ({}, {"": UNREACHABLE}):
        assert_exports(hub, file, embedders[0])


def test_the_hubs_reasons_are_passed_on(hub, file):
    assert "no such --revision" in refusal(hub, file, "--revision", "v9")
    assert "neither a folder nor a model" in hub.command("export", "org/other", "-o", file)[2]
    hub.failures["model.safetensors"] = 403
    assert f"gated ({GATED})" in refusal(hub, file)
    hub.failures[""] = 403
    assert "hf auth login" in refusal(hub, file)


def test_a_revision_is_exported_and_its_commit_recorded(hub, file, embedders):
    commit = hub.push(embedders[1], "v2")
    assert_exports(hub, file, embedders[1], "--revision", "v2")
    unpinned = {path for path in hub.requests if commit not in path}
    assert unpinned == {f"/{NAME}/resolve/v2/config.json"}
    assert commit in hub.command("inspect", file)[1]


def test_pruning_goes_on_only_at_the_same_commit(hub, embedders, tmp_path):
    (data := tmp_path / "data.txt").write_text("\n".join(read_sentences("calibration.txt")[:20]))
    arguments = "prune", NAME, "--data", data, "-o", tmp_path / "pruned", "--json"
    first = hub.branches["main"]
    assert json.loads(hub.command(*arguments)[1])["commit"] == first
    hub.push(embedders[1])
    status, _, err = hub.command(*arguments)
    assert (status, f"add --revision {first}" in err) == (2, True)
    assert hub.command(*arguments, "--revision", first)[0] == 0


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation_internal"])
def test_a_config_cannot_ask_for_kernels(hub, file, embedders, tmp_path, key):
    folder = shutil.copytree(embedders[0], tmp_path / "model")
    edit_json(folder / "config.json", **{key: "stranger/kernels"})
    hub.push(folder)
    assert_exports(hub, file, embedders[0])
    assert not [path for path in hub.requests if "stranger" in path]
