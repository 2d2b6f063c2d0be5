import json

import isolation
import pytest
import torch

import blockwright as bw
from blockwright.workflows.demo import read_sentences
from blockwright.workflows.prune import PruneSettings, run_prune


@pytest.mark.slow
def test_prune_shares_its_work_among_ranks(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = tiny_model("BertForSequenceClassification", initializer_range=0.3)
    (data := tmp_path / "data.txt").write_text("\n".join(read_sentences("calibration.txt")))

    def launched(output, *options):
        launcher = (
            "-m",
            "torch.distributed.run",
            "--nproc-per-node",
            2,
            "--master-addr",
            "127.0.0.1",
        )
        command = "-m", "blockwright", "prune", model, "--data", data, "-o", tmp_path / output
        return json.loads(isolation.run_python(*launcher, *command, "--json", *options))

    result = launched("together", "--sparsity", "0.75")
    wanted = run_prune(
        PruneSettings(str(model), data, 0.75, (16, 1), 12_000), tmp_path / "alone", print
    )
    assert result["calibration_tokens"] == wanted["calibration_tokens"] > 2 * 768
    states = (bw.load(tmp_path / name).state_dict() for name in ("together", "alone"))
    torch.testing.assert_close(*states, rtol=0, atol=1e-3)

    result = launched("recovered", "--sparsity", "0.75", "--recover", "3s", "--max-drop", "0.99")
    assert abs(result["sparsity"] - 0.75) < 0.01
    assert result["recovery"]["steps"] > 0
    assert not (tmp_path / "recovered/unfinished").exists()
