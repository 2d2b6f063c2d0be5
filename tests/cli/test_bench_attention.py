import json

import pytest

from blockwright.bench.kernels import attention

SMALL = "bench", "attention", "--length", "256", "--heads", "1", "--block", "32", "--rounds", "1"


@pytest.mark.slow
def test_every_case_reports_its_figures_beside_its_peers(command):
    status, out, _ = command(*SMALL, "--json")
    results = json.loads(out)["results"]
    assert status == 0
    assert [result["name"].rpartition("/")[2] for result in results] == [
        *["ours", "dense causal SDPA", "FlexAttention"],
        *["ours", "dense causal SDPA"] * 3,
        *["ours", "dense SDPA"] * 2,
        *["ours"] * 2,
        *["ours", "its forward pass"] * 2,
        *["ours", "at 512 tokens"] * 2,
    ]
    errors = [result["facts"]["error"] for result in results if result["facts"].get("error")]
    assert (len(errors), max(errors) < 1e-5) == (6, True)


def test_the_table(command):
    status, out, _ = command(*SMALL, "--case", "sparse", "--no-flex", "--dtype", "bfloat16")
    assert status == 0
    assert "Sparse, 41% of the blocks: both passes" in out
    assert "Flex" not in out


def test_the_reference_mask_has_eleven_percent_of_the_blocks():
    assert (
        attention.AttentionSetup(1, 8, 4096, 64, 64, "float32", False, 1).sparse_mask().nnz == 453
    )


def test_a_wrong_result_is_not_timed(command, monkeypatch):
    right = attention.attention
    monkeypatch.setattr(
        attention, "attention", lambda *args, **options: right(*args, **options) * 1.01
    )
    status, _, err = command(*SMALL, "--case", "causal")
    assert status == 1
    assert "is off by" in err


def test_a_wrong_peer_is_not_taken_for_a_missing_one(command, monkeypatch):
    monkeypatch.setattr(attention.torch, "compile", lambda *_, **__: lambda q, *_, **__: q)
    status, _, err = command(*SMALL, "--case", "sparse")
    assert status == 1
    assert "is off by" in err


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--block", "8", "from 16 to 128"),
        ("--head-dim", "300", "from 1 to 256"),
        ("--dtype", "int8", "must be one of"),
        ("--case", "all", "must be one of"),
        ("--length", "1000000", "the limit is"),
    ],
)
def test_bad_options(command, option, value, message):
    status, out, err = command("bench", "attention", option, value)
    assert (status, out) == (2, "")
    assert message in err
