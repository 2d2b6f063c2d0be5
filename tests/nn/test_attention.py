import copy
import pickle

import pytest
import torch
from attention_reference import assert_all_close, dense_attention, results_and_gradients

import blockwright as bw
from blockwright.nn.attention import alibi_slopes


@pytest.fixture
def layer():
    torch.manual_seed(0)
    mask = bw.masks.attention_sinks(200, 30)
    return bw.nn.Attention(64, 4, mask, num_kv_heads=2, alibi=True, softcap=5.0, dropout=0.5).eval()


def reference(layer, x, context, mask, **options):
    layer = copy.deepcopy(layer).double()
    q, k, v = (
        project(source.double()).unflatten(2, (-1, 16)).transpose(1, 2)
        for project, source in ((layer.q_proj, x), (layer.k_proj, context), (layer.v_proj, context))
    )
    slopes = 4.0 ** -torch.arange(1, 5)
    out, _ = dense_attention(q, k, v, mask.to_dense(), alibi_slopes=slopes, softcap=5.0, **options)
    return layer.out_proj(out.transpose(1, 2).flatten(2))


def test_self_and_cross_attention(layer):
    x, context = (torch.randn(2, length, 64, requires_grad=True) for length in (90, 50))
    mask, key_mask = bw.masks.full(90, 50), torch.arange(50) < 40
    got = layer(x), layer(x, context, mask=mask, key_mask=key_mask)
    expected = (
        reference(layer, x, x, layer.mask),
        reference(layer, x, context, mask, key_mask=key_mask),
    )
    assert_all_close(
        results_and_gradients(got, (x, context)),
        results_and_gradients(expected, (x, context)),
        torch.float32,
    )
    assert not torch.equal(layer.train()(x), got[0])


def test_slopes_for_a_count_that_is_no_power_of_two():
    assert alibi_slopes(6) == [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_cache_gives_the_whole_sequence_and_survives_an_error(layer, mode):
    x, cache = torch.randn(2, 90, 64), bw.nn.KeyValueCache()
    with mode():
        steps = [layer(piece, cache=cache) for piece in x[:, :80].split([60, 1, 1, 18], 1)]
        with pytest.raises(ValueError, match="does not fit"):
            layer(torch.randn(2, 150, 64), cache=cache)
        with pytest.raises(ValueError, match="cannot follow"):
            layer(torch.randn(3, 1, 64), cache=cache)
    with torch.no_grad():
        steps.append(layer(x[:, 80:], cache=cache))
        assert_all_close([torch.cat(steps, 1)], [layer(x)], torch.float32)


def test_it_is_pruned_saved_copied_and_exported(layer, tmp_path):
    x, fresh = torch.randn(2, 90, 64), copy.deepcopy(layer)
    bw.sparsify(layer, 0.5, include=["*_proj"])
    assert isinstance(layer.q_proj, bw.nn.Linear)
    bw.save(layer, tmp_path / "layer.safetensors")
    length = torch.export.Dim("length", max=200)
    exported = torch.export.export(layer, (x[:, :20].clone(),), dynamic_shapes=({1: length},))
    loaded = bw.load(tmp_path / "layer.safetensors", model=fresh)
    for other in loaded, pickle.loads(pickle.dumps(layer)), exported.module():
        assert torch.equal(other(x), layer(x))


def test_new_masks_recompile_once(layer):
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled, x = torch.compile(layer, fullgraph=True, backend=counter), torch.randn(2, 90, 64)
    for mask in bw.masks.causal(90), bw.masks.full(200), bw.masks.strided(99, 7), layer.mask:
        layer.mask = mask
        assert_all_close([compiled(x)], [layer(x)], torch.float32)
    assert counter.frame_count <= 2


def test_bad_input_is_named(layer):
    with pytest.raises(ValueError, match="3 heads do not divide"):
        bw.nn.Attention(64, 3)
    with pytest.raises(ValueError, match="softcap must be positive"):
        bw.nn.Attention(64, 4, softcap=-1)
    with pytest.raises(ValueError, match="needs mask="):
        bw.nn.Attention(64, 4)(torch.ones(1, 5, 64))
    with pytest.raises(ValueError, match=r"needs \[batch, length, 64\]"):
        layer(torch.ones(5, 64))
    with pytest.raises(ValueError, match="does not fit"):
        layer(torch.ones(1, 5, 64), mask=bw.masks.causal(6))
