import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parallel_models import assert_same_state, mesh, network, parallel, step
from torch import nn

import blockwright as bw
from blockwright import distributed
from blockwright.distributed import load_checkpoint, save_checkpoint

pytestmark = pytest.mark.slow


def train(folder, strategy, until, optimizer_name="AdamW", seed=0, fault=None):
    """From the last checkpoint, if there is one. Split models are not pruned."""
    model = network(seed)
    wrapped = parallel(model, strategy)
    optimizer = getattr(bw.optim, optimizer_name)(model.parameters(), 3e-3)
    extra = load_checkpoint(wrapped, folder, optimizers=[optimizer]) or {"step": 0}
    for number in range(extra["step"], until):
        step(wrapped, optimizer, number, strategy)
        if number == 1:
            bw.set_layout(
                model[1], bw.patterns.random((50, 100), 8, 0.4, seed=0), optimizers=[optimizer]
            )
        if fault and (number, dist.get_rank()) == (fault[1], 1):
            die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
            dcp.FileSystemWriter.write_data = die if fault[0] == "saving" else die()
        if number % 2:
            save_checkpoint(wrapped, folder, optimizers=[optimizer], extra={"step": number + 1})
    return model, extra["step"]


def resume(folder, strategy, until, *options):
    return train(folder, strategy, until, *options)[1]


def test_a_run_moves_between_world_sizes_and_strategies(pools, tmp_path):
    wanted, _ = train(tmp_path / "alone", "alone", 14)
    legs = (2, "fsdp"), (3, "split"), (2, "split"), (3, "fsdp by layer"), (2, "ddp"), (3, "fsdp")
    for leg, (size, strategy) in enumerate(legs):
        starts = pools[size](resume, tmp_path / "run", strategy, 2 * leg + 2, "AdamW", leg)
        assert starts == (2 * leg,) * size
    model, start = train(tmp_path / "run", "alone", 14, seed=9)
    assert start == 12
    assert_same_state(model, wanted)
    assert sorted(os.listdir(tmp_path / "run")) == ["blockwright-6", "blockwright-7"]


def test_factored_state_moves_too(pools, tmp_path):
    wanted, _ = train(tmp_path / "alone", "alone", 6, "Adafactor")
    pools[3](resume, tmp_path / "run", "fsdp", 2, "Adafactor")
    pools[2](resume, tmp_path / "run", "fsdp", 4, "Adafactor", 1)
    assert_same_state(train(tmp_path / "run", "alone", 6, "Adafactor")[0], wanted)


@pytest.mark.parametrize(
    ("size", "strategy", "phase"), [(2, "ddp", "training"), (3, "fsdp", "saving")]
)
def test_when_a_rank_is_killed_the_others_fail_and_a_restart_goes_on(
    pools, tmp_path, size, strategy, phase
):
    outcomes = pools[size].outcomes(resume, tmp_path / "run", strategy, 8, "AdamW", 0, (phase, 5))
    errors = [error for _, error in outcomes]
    assert errors.pop(1) == "it died"
    assert all("Error" in error for error in errors), errors
    assert pools[size](resume, tmp_path / "run", strategy, 8) == (4,) * size
    model = network(3)
    assert load_checkpoint(model, tmp_path / "run") == {"step": 8}
    assert_same_state(model, train(tmp_path / "alone", "alone", 8)[0])


def attention(seed):
    torch.manual_seed(seed)
    layer = bw.nn.Attention(48, 6, bw.masks.causal(20), alibi=True)
    return bw.sparsify(layer, 0.5, block=8, include=["q_proj", "out_proj"])


def prunes_local_heads(folder):
    split = distributed.HeadParallel(attention(0), mesh())
    part = split.q_proj.local
    bw.set_layout(part, bw.patterns.random(part.layout.shape, 8, 0.3, seed=dist.get_rank()))
    save_checkpoint(split, folder, extra={"rank": dist.get_rank()})
    reloaded = distributed.HeadParallel(attention(1), mesh())
    assert load_checkpoint(reloaded, folder) == {"rank": dist.get_rank()}
    assert reloaded.heads == split.heads
    return split(torch.linspace(-1, 1, 960).view(1, 20, 48)).tolist()


def loads_heads(folder):
    split = distributed.HeadParallel(attention(2), mesh())
    assert load_checkpoint(split, folder) == {"rank": 0}
    return split(torch.linspace(-1, 1, 960).view(1, 20, 48)).tolist()


def test_split_heads_load_anywhere_even_into_a_dense_model(pools, tmp_path):
    wanted = torch.tensor(pools[3](prunes_local_heads, tmp_path)[0])
    torch.testing.assert_close(torch.tensor(pools[2](loads_heads, tmp_path)[1]), wanted)
    dense = bw.nn.Attention(48, 6, bw.masks.causal(20), alibi=True)
    load_checkpoint(dense, tmp_path)
    torch.testing.assert_close(dense(torch.linspace(-1, 1, 960).view(1, 20, 48)), wanted)


def saves_other_layouts(folder):
    with pytest.raises(ValueError, match="layer '0' differs"):
        save_checkpoint(network(dist.get_rank()), folder)


def test_what_does_not_fit_is_refused_and_nothing_changes(pools, tmp_path):
    pools[2](saves_other_layouts, tmp_path)
    train(tmp_path, "alone", 2)
    model = network(1)
    with pytest.raises(bw.FormatError, match=r"\['AdamW'\], but \['SGD'\]"):
        load_checkpoint(model, tmp_path, optimizers=[torch.optim.SGD(model.parameters())])
    wider = network(1)
    wider[2] = nn.Linear(50, 5)
    with pytest.raises(bw.FormatError, match=r"'2.\w+' has shape"):
        load_checkpoint(wider, tmp_path)
    with pytest.raises(bw.FormatError, match="never finished"):
        load_checkpoint(model, tmp_path / "blockwright-9")
    with pytest.raises(TypeError, match="only tensors"):
        save_checkpoint(model, tmp_path, extra={"model": nn.ReLU()})
    (file,) = tmp_path.glob("*/*.distcp")
    file.write_bytes(file.read_bytes()[:-2000])
    with pytest.raises(bw.FormatError, match="blockwright-1"):
        load_checkpoint(model, tmp_path)
    (tmp_path / "blockwright-1/.metadata").write_bytes(b"nonsense")
    with pytest.raises(bw.FormatError, match="damaged"):
        load_checkpoint(model, tmp_path)
    assert_same_state(model, network(1), 0)


def test_only_its_own_folders_are_deleted(tmp_path):
    theirs = [tmp_path / name / "notes.txt" for name in ("checkpoint-1", "blockwright-1")]
    for file in theirs:
        file.parent.mkdir()
        file.touch()
    paths = [save_checkpoint(network(), tmp_path, keep=1) for _ in range(2)]
    assert [path.exists() for path in (*theirs, *paths)] == [True, True, False, True]
