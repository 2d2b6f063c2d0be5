import copy
import pickle

import pytest
import torch
import transformers as hf
from attention_reference import assert_all_close

import blockwright as bw

SMALL = {
    "vocab_size": 99,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
    "initializer_range": 0.2,
}
LLAMA = SMALL | {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16}
MAKERS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(**SMALL, scale_attn_by_inverse_layer_idx=True)
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL, intermediate_size=32)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)),
    "gemma2": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(**LLAMA, sliding_window=9, attn_logit_softcapping=1.0)
    ),
}
DECODERS = ["gpt2", "llama", "gemma2"]
# It depends on where a sequence starts, and is not causal.
MASK = bw.masks.longformer(80, 5, global_tokens=[0, 7], block=16)


def make_model(name):
    torch.manual_seed(0)
    model = MAKERS[name]().eval()
    model.set_attn_implementation("eager")
    return model


def tokens(*shape):
    return torch.randint(2, 99, shape)


def close(got, expected):
    # Two layers of fp32, with weights ten times the usual size.
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama"])
def test_logits_and_gradients_are_those_of_the_dense_mask(name):
    dense, ids = make_model(name).double(), tokens(2, 50)
    sparse = bw.set_attention(copy.deepcopy(dense), MASK)
    dense.set_attn_implementation("sdpa")
    allowed = torch.tensor(MASK.to_dense())[..., :50, :50]
    results = []
    for model, given in (dense, allowed if name == "bert" else allowed.tril()), (sparse, None):
        logits = model(ids, attention_mask=given).logits
        logits.square().mean().backward()
        results.append([logits, *(p.grad for p in model.parameters())])
    assert_all_close(*results, torch.float32)  # Llama normalises in fp32


@pytest.mark.parametrize("name", MAKERS)
def test_with_no_mask_the_model_is_unchanged(name):
    model, ids, padding = make_model(name), tokens(3, 40), torch.ones(3, 40, dtype=torch.long)
    padding[0, :7] = padding[1, 30:] = padding[2, 5] = 0
    expected = model(ids, attention_mask=padding).logits
    got = bw.set_attention(model)(ids, attention_mask=padding).logits
    close(got[padding > 0], expected[padding > 0])


@pytest.mark.parametrize("name", MAKERS)
def test_padded_and_packed_sequences_get_what_they_would_alone(name):
    model, a, b = bw.set_attention(make_model(name), MASK), tokens(1, 70), tokens(1, 23)
    alone = [model(ids).logits[0] for ids in (a, b)]
    positions = torch.cat([torch.arange(70), torch.arange(23)])[None]
    for options in {}, {"attention_mask": torch.ones(1, 93)}:
        packed = model(torch.cat([a, b], 1), position_ids=positions, **options).logits[0]
        close(packed, torch.cat(alone))
    ids = torch.zeros(4, 70, dtype=torch.long)
    ids[0], ids[1, 47:], ids[2, :23] = a, b, b
    positions = ((ids > 0).cumsum(1) - 1).clamp(min=0)
    padded = model(ids, attention_mask=ids > 0, position_ids=positions).logits
    close(padded[ids > 0], torch.cat([*alone, alone[1]]))
    padded.sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize(
    ("model_type", "first"),
    [("distilbert", 0), ("modernbert", 0), ("persimmon", 0), ("roberta", 1)],
)
def test_packing_holds_however_a_model_treats_its_positions(model_type, first):
    """The first three keep position_ids from their attention, and the last counts from 1."""
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, **SMALL, intermediate_size=32, hidden_dim=32)
    model = bw.set_attention(bw.set_attention(hf.AutoModel.from_config(config).eval()), MASK)
    parts = tokens(1, 30), tokens(1, 1), tokens(1, 23)
    alone = torch.cat([model(ids)[0] for ids in parts], 1)
    ids = torch.cat(parts, 1)
    positions = torch.cat([torch.arange(part.shape[1]) for part in parts])[None] + first
    for variant in model, copy.deepcopy(model):
        close(variant(ids, position_ids=positions)[0], alone)


def test_positions_that_only_rise_through_their_first_start_nothing():
    model, ids = bw.set_attention(make_model("bert"), MASK), tokens(1, 30)
    positions = torch.cat([torch.arange(5, 15), torch.arange(20)])[None]
    close(model(ids, position_ids=positions).logits[:, 10:], model(ids[:, 10:]).logits)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("cache", [None, "static"])
def test_generate_gives_the_logits_of_whole_passes(name, cache):
    model, ids = bw.set_attention(make_model(name), [MASK, bw.masks.fixed(80, 8)]), tokens(2, 20)
    ids[1, :6] = 0
    with torch.no_grad():
        out = model.generate(
            ids,
            attention_mask=ids > 0,
            max_new_tokens=25,
            suppress_tokens=[0],
            cache_implementation=cache,
            output_logits=True,
            return_dict_in_generate=True,
        )
        for row, start in enumerate((0, 6)):
            whole = model(out.sequences[row : row + 1, start:-1]).logits[0, -25:]
            close(torch.stack(out.logits)[:, row], whole)


def test_beams_training_copies_and_the_way_back():
    model, ids = make_model("gpt2"), tokens(2, 30)
    dense = model(ids).logits
    sparse = bw.set_attention(model, MASK)(ids).logits
    assert not torch.allclose(sparse, dense, atol=0.01)
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, sparse)
    beams = [model.generate(ids, num_beams=3, max_new_tokens=5, use_cache=c) for c in (True, False)]
    assert torch.equal(*beams)
    grads = []
    for _ in range(2):
        torch.manual_seed(0)
        loss = model.train()(ids, labels=ids, use_cache=False).loss
        model.zero_grad()
        loss.backward()
        grads.append([p.grad for p in model.parameters()])
        model.gradient_checkpointing_enable()
    assert_all_close(*grads, torch.float32)
    model.eval().set_attn_implementation("eager")
    assert torch.equal(model(ids).logits, dense)


def test_what_cannot_be_honoured_is_refused():
    model, ids = bw.set_attention(make_model("llama"), MASK), tokens(1, 30)
    with pytest.raises(ValueError, match="cannot honour output_attentions"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match="cannot honour a ready-made 4-D"):
        model(ids, attention_mask=torch.zeros(1, 1, 30, 30))
    with pytest.raises(ValueError, match="81 tokens, but the attention mask covers 80"):
        model(tokens(1, 81))
    with pytest.raises(ValueError, match="has 3 heads, but the model has 2"):
        bw.set_attention(model, bw.masks.bigbird(64, heads=3))
    with pytest.raises(ValueError, match="cannot honour this model's or_masks mask"):
        hf.masking_utils.create_causal_mask(
            model.config, torch.ones(1, 5, 1), None, None, or_mask_function=lambda b, h, q, k: k < 2
        )
    with pytest.raises(ValueError, match="reads its dense mask"):
        bw.set_attention(hf.DogeModel(hf.DogeConfig(**LLAMA)))(ids)
    with pytest.raises(ValueError, match="cross-attention"):
        bw.set_attention(hf.GPT2Model(hf.GPT2Config(**SMALL, add_cross_attention=True)))
    with pytest.raises(ValueError, match="computes attention itself"):
        bw.set_attention(hf.BloomModel(hf.BloomConfig(**SMALL)))
    with pytest.raises(TypeError, match="transformers model, got Linear"):
        bw.set_attention(torch.nn.Linear(1, 1), MASK)


def make_t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    bias = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
    config = hf.T5Config(vocab_size=99, decoder_start_token_id=0, **sizes, **bias)
    model = hf.T5ForConditionalGeneration(config).eval()
    for stack in model.encoder, model.decoder:
        stack.block[0].layer[0].SelfAttention.relative_attention_bias.weight.data.normal_()
    return model


def test_t5_keeps_its_logits_gradients_and_generation(monkeypatch):
    dense, ids, labels = make_t5(), tokens(2, 45), tokens(2, 30)
    padding = (torch.arange(45) < torch.tensor([[45], [20]])).long()
    ours, results, calls = bw.set_attention(copy.deepcopy(dense)), [], []
    monkeypatch.setattr(
        "blockwright.nn.hf.attention.attention",
        lambda *given, **options: calls.append(1) or bw.attention(*given, **options),
    )
    for model in ours, dense:
        output = model(ids, padding, labels=labels)
        output.loss.backward()
        written = model.generate(
            ids,
            attention_mask=padding,
            max_new_tokens=20,
            output_logits=True,
            return_dict_in_generate=True,
        )
        results.append([output.logits, *written.logits, *(p.grad for p in model.parameters())])
    close(*results)
    assert len(calls) >= 6


def test_t5s_encoder_takes_a_mask():
    dense, ids = make_t5(), tokens(2, 50)
    ours, allowed = bw.set_attention(copy.deepcopy(dense), MASK), torch.tensor(MASK.to_dense())
    hidden = torch.zeros(2, 1, 50, 50).masked_fill(~allowed[..., :50, :50], -1e9)
    close(ours.encoder(ids)[0], dense.encoder(ids, attention_mask=hidden)[0])
